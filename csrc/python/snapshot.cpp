// A call's plan as text, for benchmarks/snapshot.py. Nothing is compiled, and no cache is used.
#include <array>

#include "program/program.h"
#include "python/bindings.h"
#include "runtime/plan.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

// The dtype's name, sizes, strides, offset in elements, and whether it is on the host.
using Description =
    std::tuple<std::string, std::vector<int64_t>, std::vector<int64_t>, int64_t, bool>;

// Buffers are numbered in order of first use, since proposals that lost leave unused ones behind.
std::string describe(const Plan& plan, const std::vector<int64_t>& values) {
  std::vector<std::string> guards;
  for (const Expr& guard : plan.sizes.guards()) guards.push_back(str("guard ", guard, "\n"));
  for (const auto& [position, value] : plan.sizes.pinnedArguments())
    guards.push_back(str("guard argument ", position, " is ", toString(value), "\n"));
  std::ranges::sort(guards);
  std::string text = join(guards, "");

  std::vector<int> used;
  for (const PlannedKernel& kernel : plan.kernels) {
    const KernelSource& source = kernel.source;
    const int64_t bytes = evaluate(kernel.bytesMoved, plan.sizes, values);
    text += str("\nkernel ", kernel.scheduler, ", of statements [", join(kernel.statements),
                "], moves ", bytes, " bytes\nlaunch ", kernel.blocksX, " x ", kernel.blocksY,
                " blocks of ", source.threadsX, " x ", source.threadsY, " in clusters of ",
                source.clusterBlocks, " with ", source.sharedBytes, " shared bytes\nsizes [",
                join(kernel.sizes), "], arguments [", join(kernel.arguments), "]\n");
    for (const int index : kernel.buffers) {
      appendUnique(used, index);
      const Buffer& buffer = plan.buffers[index];
      const bool isInput = buffer.role == Buffer::Role::Input;
      text += buffer.role == Buffer::Role::Temporary
                  ? str("temporary ", indexOf(used, index))
                  : str(isInput ? "input " : "result ", buffer.position);
      text += str(": ", toString(buffer.type), "[", join(buffer.sizes), "] with strides [",
                  join(buffer.strides), "]");
      if (const auto input = plan.reusable.find(index); input != plan.reusable.end())
        text += str(", may overwrite input ", plan.buffers[input->second].position);
      text += "\n";
    }
    text += source.code;
  }
  return text;
}

std::string describePlan(const std::string& text, const std::vector<Description>& described,
                         const std::vector<Number>& scalars, const std::string& device) {
  const py::gil_scoped_release released;
  const Program program = parseProgram(text);
  FUSER_CHECK(
      described.size() == program.tensors.size() && scalars.size() == program.scalars.size(),
      "the call does not fit the program");
  alignas(kVectorBytes) std::array<char, 2 * kVectorBytes> memory{};  // only to be aligned to
  std::vector<TensorArgument> tensors;
  for (const auto& [name, sizes, strides, offset, onHost] : described) {
    const std::optional<DType> dtype = findDType(name);
    FUSER_CHECK(dtype && sizes.size() == strides.size() && offset >= 0, "a tensor is malformed");
    tensors.push_back({*dtype, sizes, strides,
                       &memory[offset % kVectorBytes * byteSize(*dtype) % kVectorBytes], onHost});
  }
  const Call call{.tensors = tensors, .scalars = scalars, .target = &offlineTarget(device)};
  Signature signature;
  writeSignature(call, signature);
  Plan plan;
  Fusion fusion(plan.sizes);
  const Binding binding(call, signature, declaredDynamic(program, call), fusion);
  translate(program, fusion, binding.tensors, binding.scalars);
  planKernels(fusion, program, call.target->device, plan);
  const std::optional<std::vector<int64_t>> values = binding.solve(signature, plan.sizes);
  FUSER_ASSERT(values, "a plan does not hold for the call that it was made for");
  return describe(plan, *values);
}

void bindSnapshot(py::module_& module) { module.def("describe_plan", describePlan); }

const Bindings kBindings(bindSnapshot);

}  // namespace
}  // namespace fuser
