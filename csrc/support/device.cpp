#include "support/device.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <vector>

#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

constexpr int kKiB = 1024;
constexpr int64_t kMiB = int64_t{1} << 20;

// The limits are those of each compute capability. The counts of multiprocessors and the cache
// sizes are those of the GPU named beside it.
std::vector<Device> knownDevices() {
  return {
      {.name = "sm_80",  // A100
       .architecture = 80,
       .multiprocessors = 108,
       .sharedBytesPerBlock = 163 * kKiB,
       .sharedBytesPerMultiprocessor = 164 * kKiB,
       .blocksPerCluster = 1,
       .cacheBytes = 40 * kMiB},
      {.name = "sm_86",  // RTX 3090
       .architecture = 86,
       .multiprocessors = 82,
       .threadsPerMultiprocessor = 1536,
       .sharedBytesPerBlock = 99 * kKiB,
       .sharedBytesPerMultiprocessor = 100 * kKiB,
       .blocksPerCluster = 1,
       .cacheBytes = 6 * kMiB},
      {.name = "sm_89",  // RTX 4090
       .architecture = 89,
       .multiprocessors = 128,
       .threadsPerMultiprocessor = 1536,
       .sharedBytesPerBlock = 99 * kKiB,
       .sharedBytesPerMultiprocessor = 100 * kKiB,
       .blocksPerCluster = 1,
       .cacheBytes = 72 * kMiB},
      {.name = "sm_90"},  // H100
      {.name = "sm_100",  // B200
       .architecture = 100,
       .multiprocessors = 148,
       .cacheBytes = 126 * kMiB},
      {.name = "sm_120",  // RTX 5090
       .architecture = 120,
       .multiprocessors = 170,
       .threadsPerMultiprocessor = 1536,
       .sharedBytesPerBlock = 99 * kKiB,
       .sharedBytesPerMultiprocessor = 100 * kKiB,
       .blocksPerCluster = 8,
       .cacheBytes = 96 * kMiB},
      {.name = "tiny",
       .multiprocessors = 2,
       .threadsPerBlock = 64,
       .threadsPerMultiprocessor = 128,
       .registersPerMultiprocessor = 8192,
       .sharedBytesPerBlock = 8 * kKiB,
       .sharedBytesPerMultiprocessor = 9 * kKiB,
       .blocksPerCluster = 4,
       .cacheBytes = int64_t{16} * kKiB},
  };
}

// 121 for "sm_121".
std::optional<int> architectureNamed(std::string_view name) {
  if (!name.starts_with("sm_")) return std::nullopt;
  int architecture = 0;
  const char* end = name.data() + name.size();
  const auto parsed = std::from_chars(name.data() + sizeof("sm_") - 1, end, architecture);
  const bool isValid = parsed.ptr == end && architecture >= 10 && architecture < 1000;
  return isValid ? std::optional(architecture) : std::nullopt;
}

// The newest that is no newer, or else the oldest.
Device nearestDevice(int architecture) {
  const std::vector<Device> devices = knownDevices();
  Device nearest = devices.front();
  for (const Device& device : devices) {
    if (device.architecture <= architecture && device.architecture > nearest.architecture) {
      nearest = device;
    }
  }
  return nearest;
}

}  // namespace

bool isKnownArchitecture(int architecture) {
  return nearestDevice(architecture).architecture == architecture;
}

Device namedDevice(const std::string& name) {
  if (name == Device{}.name) return {};
  const std::vector<Device> devices = knownDevices();
  for (const Device& device : devices) {
    if (device.name == name) return device;
  }
  if (const std::optional<int> architecture = architectureNamed(name)) {
    Device device = nearestDevice(*architecture);
    printWarningOnce(
        str("there is no description of ", name, ", so that of ", device.name, " is used"));
    device.name = name;
    device.architecture = std::max(*architecture, kOldestArchitecture);
    return device;
  }
  throw UserError(str("there is no device named '", name, "': the names are ",
                      join(devices, ", ", [](const Device& device) { return device.name; })));
}

}  // namespace fuser
