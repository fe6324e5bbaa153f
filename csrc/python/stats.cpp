// The counters and the settings of the process.
#include "python/bindings.h"
#include "support/options.h"

namespace fuser {
namespace {

void bindStats(py::module_& module) {
  module.def("stats", [] {
    const Stats& now = stats();
    return py::make_tuple(now.launches.load(), now.compiles.load(), now.diskHits.load(),
                          now.fallbacks.load());
  });
  module.def("emulation_enabled", emulationEnabled);
  module.def("strict_enabled", strictEnabled);
}

const Bindings kBindings(bindStats);

}  // namespace
}  // namespace fuser
