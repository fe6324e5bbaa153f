// Compiling a call of a program ahead of time.
#include <torch/csrc/utils/pybind.h>

#include "python/bindings.h"
#include "runtime/list_plan.h"
#include "torch/run.h"
#include "torch/run_each.h"

namespace fuser {
namespace {

using namespace pybind11::literals;
using Literal = std::variant<bool, int64_t, double>;

// Compiles for the offline device if one is named, else for the GPU, else for the emulator. With
// `items`, the call is one of fuser::_run_each.
py::list planCall(const std::string& program, const std::vector<at::Tensor>& written,
                  const std::vector<at::Tensor>& tensors, const std::vector<Literal>& numbers,
                  std::optional<int> gpu, const std::optional<std::string>& offlineDevice,
                  std::optional<int64_t> items) {
  std::vector<at::Scalar> scalars;
  for (const Literal& number : numbers) {
    std::visit([&](auto content) { scalars.emplace_back(content); }, number);
  }
  std::vector<KernelReport> kernels;
  {
    const py::gil_scoped_release released;
    const Target& target = offlineDevice ? offlineTarget(*offlineDevice)
                           : gpu         ? gpuTarget(*gpu)
                                         : emulatorTarget();
    kernels = items ? explainEach(program, written, tensors, scalars, *items, target)
                    : explainCall(program, written, tensors, scalars, target);
  }
  py::list reports;
  for (const KernelReport& kernel : kernels) {
    reports.append(py::dict("name"_a = kernel.name, "scheduler"_a = kernel.scheduler,
                            "statements"_a = kernel.statements, "source"_a = kernel.source,
                            "bytes_moved"_a = kernel.bytesMoved, "registers"_a = kernel.registers,
                            "spill_bytes"_a = kernel.spillBytes, "cuts"_a = kernel.cuts));
  }
  return reports;
}

void bindPlans(py::module_& module) {
  module.def("plan_call", planCall, "program"_a, "written"_a, "tensors"_a, "scalars"_a, "gpu"_a,
             "offline_device"_a, "items"_a = py::none());
  module.attr("LONGEST_LIST_ITEM") = kLongestListItem;
}

const Bindings kBindings(bindPlans);

}  // namespace
}  // namespace fuser
