// The counters and settings of the process, and what it finds on the machine.
#include "python/bindings.h"
#include "runtime/disk_cache.h"
#include "runtime/emulator/host_compiler.h"
#include "runtime/fork_guard.h"
#include "runtime/kernel.h"
#include "runtime/nvrtc.h"
#include "support/options.h"
#include "support/text.h"
#include "torch/declined.h"

namespace fuser {
namespace {

void bindProcess(py::module_& module) {
  module.def("stats", [] {
    const Stats& now = stats();
    return py::make_tuple(now.launches.load(), now.compiles.load(), now.diskHits.load(),
                          now.fallbacks.load(), now.declined.load());
  });
  module.def("count_fallback", [] { ++stats().fallbacks; });
  module.def("count_declined", countDeclined);
  module.def("begin_expecting_declined", beginExpectingDeclined);
  module.def("end_expecting_declined", endExpectingDeclined);
  module.def("strict_enabled", strictEnabled);
  module.def("optimization_enabled", optimizationEnabled);
  module.def("emulation_enabled", emulationEnabled);

  module.def("cache_usage", [] {
    const CacheUsage usage = cacheUsage();
    return py::make_tuple(cacheFolder(), usage.entries, usage.bytes, cacheLimitBytes());
  });
  module.def("clear_cache", clearCache);
  module.def("read_cache", [](const std::string& key) -> std::optional<py::bytes> {
    const ForkGuard guard;
    const std::optional<std::string> content = readCache(key);
    return content ? std::optional(py::bytes(*content)) : std::nullopt;
  });
  module.def("write_cache", [](const std::string& key, const std::string& content) {
    const ForkGuard guard;
    writeCache(key, content);
  });
  module.def("export_used_entries", [] {
    const ForkGuard guard;
    py::list entries;
    for (const std::string& entry : exportUsedEntries()) entries.append(py::bytes(entry));
    return entries;
  });
  module.def("import_entry", [](const std::string& entry) {
    const ForkGuard guard;
    return importEntry(entry);
  });
  module.def("describe_nvrtc", [] {
    const NvrtcInfo nvrtc = nvrtcInfo();
    return str(nvrtc.major, ".", nvrtc.minor, ", ", nvrtc.path);
  });
  module.def("describe_gpu", [](int ordinal) {
    const Device& gpu = gpuTarget(ordinal).device;
    return str(gpu.name, ", sm_", gpu.architecture, ", ", gpu.multiprocessors, " multiprocessors");
  });
  // Of the described GPU, else of that one, else of the emulator's. 0 if it lacks wgmma.
  module.def("matmul_clusters", [](const std::string& offlineDevice, std::optional<int> gpu) {
    const Target& target = !offlineDevice.empty() ? offlineTarget(offlineDevice)
                           : gpu                  ? gpuTarget(*gpu)
                                                  : emulatorTarget();
    return target.device.hasWgmma() ? target.device.multiprocessors / 2 : 0;
  });
  module.def("gpu_refusal", gpuRefusal);
  module.def("set_emulated_device", setEmulatedDevice);
  module.def("host_compiler", emulator::hostCompilerPath);
}

const Bindings kBindings(bindProcess);

}  // namespace
}  // namespace fuser
