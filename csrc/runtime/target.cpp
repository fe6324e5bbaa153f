#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "runtime/driver.h"
#include "runtime/fork_guard.h"
#include "runtime/kernel.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int kMostGpus = 256;

const Target& intern(Target target) {
  using Key = std::tuple<Target::Kind, int, std::string>;
  static std::mutex mutex;
  static auto* const targets = new std::map<Key, Target>;
  const ForkGuard guard;
  const std::lock_guard lock(mutex);
  Key key{target.kind, target.ordinal, target.device.name};
  return targets->try_emplace(std::move(key), std::move(target)).first->second;
}

// These two are read on every call, without a lock.
std::array<std::atomic<const Target*>, kMostGpus> gpus;
std::atomic<const Target*> emulated;

}  // namespace

const Target& gpuTarget(int ordinal) {
  FUSER_CHECK(ordinal >= 0 && ordinal < kMostGpus, "there is no GPU number ", ordinal);
  if (gpus[ordinal] == nullptr) {
    gpus[ordinal] = &intern({Target::Kind::Gpu, ordinal, describeGpu(ordinal)});
  }
  return *gpus[ordinal];
}

const Target& offlineTarget(const std::string& deviceName) {
  return intern({Target::Kind::Offline, 0, namedDevice(deviceName)});
}

const Target& emulatorTarget() {
  if (emulated == nullptr) setEmulatedDevice(Device{}.name);
  return *emulated;
}

void setEmulatedDevice(const std::string& deviceName) {
  emulated = &intern({Target::Kind::Emulator, 0, namedDevice(deviceName)});
}

}  // namespace fuser
