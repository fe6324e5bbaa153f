#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "runtime/driver.h"
#include "runtime/fork_guard.h"
#include "runtime/kernel.h"
#include "runtime/nvrtc.h"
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

// These are read on every call, without a lock.
std::array<std::atomic<const Target*>, kMostGpus> gpus;
std::array<std::atomic<const std::string*>, kMostGpus> refusals;
std::atomic<const Target*> emulated;

std::string findRefusal(int ordinal) {
  const ForkGuard guard;
  try {
    nvrtcOptions(gpuTarget(ordinal).device.architecture);
    return "";
  } catch (const SetupError& error) {
    return error.what();
  }
}

}  // namespace

const Target& gpuTarget(int ordinal) {
  FUSER_CHECK(ordinal >= 0 && ordinal < kMostGpus, "there is no GPU number ", ordinal);
  if (gpus[ordinal] == nullptr) {
    gpus[ordinal] = &intern({Target::Kind::Gpu, ordinal, describeGpu(ordinal)});
  }
  return *gpus[ordinal];
}

const std::string& gpuRefusal(int ordinal) {
  FUSER_CHECK(ordinal >= 0 && ordinal < kMostGpus, "there is no GPU number ", ordinal);
  if (refusals[ordinal] == nullptr) refusals[ordinal] = new std::string(findRefusal(ordinal));
  return *refusals[ordinal];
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
