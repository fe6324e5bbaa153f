#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <mutex>

#include "codegen/prelude.h"
#include "runtime/backend.h"
#include "runtime/emulator/host_compiler.h"
#include "runtime/emulator/machine.h"
#include "runtime/emulator/tensor_cores.h"
#include "runtime/fork_guard.h"
#include "runtime/system.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

constexpr int kMostParameterBytes = 4096;

// The emulator runs one launch at a time.
class EmulatorLock {
 public:
  emulator::WrittenBytes& written() const {  // NOLINT(*-convert-member-functions-to-static)
    static auto* const bytes = new emulator::WrittenBytes;
    return *bytes;
  }

 private:
  static inline std::mutex mutex;
  ForkGuard guard_;
  std::lock_guard<std::mutex> lock_{mutex};
};

using Library = std::unique_ptr<void, int (*)(void*)>;

Library openLibrary(const std::string& binary) {
  // Kernels name no library. This lets them see libm even if only a plug-in has loaded it.
  [[maybe_unused]] static void* const libm = dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
  const TemporaryFolder folder;
  Library library(dlopen(folder.write("kernel.so", binary).c_str(), RTLD_NOW | RTLD_LOCAL),
                  dlclose);
  FUSER_REQUIRE(SetupError, library, "the emulator cannot load a kernel: ", dlerror(),
                ". TMPDIR must name a folder that programs may run from.");
  return library;
}

class EmulatedKernel final : public Kernel {
 public:
  EmulatedKernel(KernelSource source, const std::string& binary, const Target& target)
      : source_(std::move(source)),
        device_(target.device),
        library_(openLibrary(binary)),
        entry_(*static_cast<const EmulatedEntry*>(findSymbol(library_.get(), "fuserKernel"))) {}

  void launch(const Launch& launch) const override {
    std::vector<uint64_t> arguments(launch.arguments.begin(), launch.arguments.end());
    for (const Matrix& matrix : launch.matrices) {
      arguments.resize(arguments.size() + emulator::kTensorMapSlots);
      std::memcpy(&*(arguments.end() - emulator::kTensorMapSlots), &matrix, sizeof(matrix));
    }
    int described = entry_.parameters + count(launch.matrices) * (emulator::kTensorMapSlots - 1);
    for (const auto& [position, slots] : source_.wideParameters) described += slots - 1;
    FUSER_ASSERT(described == entry_.slots && count(arguments) == entry_.slots, source_.name,
                 " takes ", entry_.slots, " slots of arguments, but ", described,
                 " are described and ", arguments.size(), " were given");
    FUSER_ASSERT(entry_.parameterBytes <= kMostParameterBytes, source_.name, " has ",
                 entry_.parameterBytes, " bytes of parameters, past CUDA's limit");
    if (!checkGrid(launch, source_.clusterBlocks)) return;
    ++stats().launches;
    const EmulatorLock lock;
    Launch withMaps = launch;
    withMaps.arguments = arguments;
    emulator::runGrid(source_, entry_, device_, withMaps, lock.written());
  }

  int registers() const override { return 0; }
  int spillBytes() const override { return 0; }

 private:
  KernelSource source_;
  const Device& device_;
  Library library_;
  const EmulatedEntry& entry_;
};

std::string describe(const Target&) {
  return str(emulator::describeHostCompiler(), ' ', kEmulatorPrelude.digest);
}

std::string compile(const KernelSource& source, const Target&) {
  return emulator::compileForHost(source);
}

std::shared_ptr<const Kernel> load(const KernelSource& source, const std::string& binary,
                                   const Target& target) {
  return std::make_shared<EmulatedKernel>(source, binary, target);
}

}  // namespace

const Backend kEmulatorBackend = {describe, compile, load};

void trackUnwritten(const void* data, size_t bytes) {
  if (bytes == 0) return;
  const EmulatorLock lock;
  const auto start = reinterpret_cast<uintptr_t>(data);
  // Whatever was tracked in this memory has been freed.
  lock.written().erase(lock.written().lower_bound(start),
                       lock.written().lower_bound(start + bytes));
  lock.written()[start].assign(bytes, 0);
}

size_t stopTracking(const void* data) {
  const EmulatorLock lock;
  const auto node = lock.written().extract(reinterpret_cast<uintptr_t>(data));
  return node ? std::ranges::count(node.mapped(), 0) : 0;
}

}  // namespace fuser
