// What the schedulers know about a GPU. They never query one.
#pragma once

#include <cstdint>
#include <string>

namespace fuser {

constexpr int kWarpSize = 32;
constexpr int kVectorBytes = 16;
constexpr int kOldestArchitecture = 80;
constexpr int kDependentLaunchArchitecture = 90;

// The defaults describe an H100 SXM.
struct Device {
  std::string name = "H100";
  int architecture = 90;  // sm_90
  int multiprocessors = 132;
  int threadsPerBlock = 1024;
  int threadsPerMultiprocessor = 2048;
  int registersPerMultiprocessor = 65536;
  int sharedBytesPerBlock = 227 * 1024;
  int sharedBytesPerMultiprocessor = 228 * 1024;
  int blocksPerCluster = 16;  // 1 on a GPU without clusters
  int64_t cacheBytes = int64_t{50} << 20;

  // Hopper alone has wgmma. The made-up tiny GPU lacks the shared memory for it.
  bool hasWgmma() const { return architecture == 90 && sharedBytesPerBlock >= 227 * 1024; }
};

// "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120", or "tiny": a made-up GPU so small that
// test-sized tensors take the cluster, persistent and streaming paths. Any other
// architecture, such as "sm_121", gets the nearest of these descriptions and one warning.
Device namedDevice(const std::string& name);

bool isKnownArchitecture(int architecture);

}  // namespace fuser
