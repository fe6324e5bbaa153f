// Compiled kernels, for a GPU or for the emulator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "support/device.h"

namespace fuser {

// Where kernels run.
struct Target {
  enum class Kind : uint8_t {
    Gpu,
    Emulator,
    Offline  // compiled by NVRTC to be inspected, never launched
  };
  Kind kind = Kind::Emulator;
  int ordinal = 0;  // of the GPU
  Device device;
};

// The references stay valid for the life of the process, and equal targets share one address.
const Target& gpuTarget(int ordinal);
const Target& offlineTarget(const std::string& deviceName);
// An H100, unless setEmulatedDevice chose another of namedDevice's.
const Target& emulatorTarget();
void setEmulatedDevice(const std::string& deviceName);

// Why no kernel can run on the GPU: it is too old, or the driver or NVRTC is missing. Empty if they
// can. Only the first call for a GPU costs anything.
const std::string& gpuRefusal(int ordinal);

// All that it takes to compile and launch a kernel, but for the grid and the arguments.
struct KernelSource {
  std::string name;
  std::string code;  // without the device headers, which the compiler puts before it
  int threadsX = 1;
  int threadsY = 1;
  int clusterBlocks = 1;  // along x
  int sharedBytes = 0;    // dynamic
  // Which of the optional device headers it needs, such as "random.cuh". All, if this is not set.
  std::optional<std::set<std::string>> headers;
  std::string architectureSuffix;  // "a" makes sm_90a, whose instructions no later GPU has
  // Programmatic dependent launch: it may start before the kernel ahead of it ends, and must wait
  // for that one itself. Needs sm_90.
  bool isDependent = false;
  // By position, how many 8-byte slots each parameter of more than one takes.
  std::map<int, int> wideParameters;

  // Equal only for equal sources. Both the cache in memory and that on disk use it.
  std::string key() const;
};

// A buffer that a kernel is given. The emulator checks each access against these.
struct MemoryRegion {
  const void* data = nullptr;
  size_t bytes = 0;
  bool writable = false;
  bool isSteady = false;  // no kernel that may still be running writes it
};

// A matrix of 16-bit elements, which a kernel takes as a tensor map and loads in square boxes.
constexpr int kBoxSide = 64;
constexpr int kMostMatrices = 3;
struct Matrix {
  const void* data = nullptr;
  int64_t lines = 0;
  int64_t length = 0;  // of a line, in elements
  int64_t strideBytes = 0;
};

struct Launch {
  int64_t blocksX = 1;  // counts every block of every cluster
  int64_t blocksY = 1;
  // One slot for each parameter, with its value in the low bytes, or several for a wide one.
  std::span<const uint64_t> arguments;
  void* stream = nullptr;
  std::span<const MemoryRegion> regions;  // for the emulator only
  std::span<const Matrix> matrices;       // the last parameters
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  // Counts itself in stats().launches. Safe to call from several threads.
  virtual void launch(const Launch& launch) const = 0;
  // Both are 0 in the emulator.
  virtual int registers() const = 0;
  virtual int spillBytes() const = 0;
};

// Looks in memory, then on disk, and compiles the rest in parallel, equal sources once.
std::vector<std::shared_ptr<const Kernel>> compileKernels(std::span<const KernelSource> sources,
                                                          const Target& target);

// Tells the emulator that new memory holds nothing yet, so that reading it is an error, and that it
// is no longer ours. The second returns how many of its bytes were never written.
void trackUnwritten(const void* data, size_t bytes);
size_t stopTracking(const void* data);

}  // namespace fuser
