// fuser::associative_scan outside kernels.
#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <torch/library.h>

#include "support/error.h"
#include "torch/interpreter.h"

namespace fuser {
namespace {

// Each step combines every element with the one `distance` before it, and doubles the distance.
std::vector<at::Tensor> associativeScan(at::TensorList inputs, int64_t dim,
                                        std::string_view combine) {
  Program program;
  try {
    program = parseInlineProgram(std::string(combine));
  } catch (const UserError& error) {
    TORCH_CHECK(false, "fuser::associative_scan: in the function, ", error.what());
  }
  TORCH_CHECK(!inputs.empty() && program.tensors.size() == 2 * inputs.size() &&
                  program.scalars.empty() && program.outputs.size() == inputs.size(),
              "fuser::associative_scan: the function must take two tensors for each of the ",
              inputs.size(), " inputs, and give one");
  std::vector<at::Tensor> results;
  for (const at::Tensor& input : inputs) {
    const bool isNarrow = input.is_floating_point() && input.element_size() < 4;
    results.push_back(input.to(isNarrow ? at::kFloat : input.scalar_type(), false, /*copy=*/true,
                               at::MemoryFormat::Contiguous));
  }
  const int64_t length = inputs[0].is_meta() ? 0 : inputs[0].size(dim);
  for (int64_t distance = 1; distance < length; distance *= 2) {
    std::vector<at::Tensor> operands;
    for (const int64_t start : {int64_t{0}, distance}) {
      for (const at::Tensor& result : results)
        operands.push_back(result.narrow(dim, start, length - distance));
    }
    const std::vector<at::Tensor> combined = interpret(program, {}, operands, {});
    for (size_t i = 0; i < results.size(); ++i) {
      const at::Tensor later = combined[i].to(results[i].scalar_type()).expand_as(operands[i]);
      results[i] = at::cat({results[i].narrow(dim, 0, distance), later}, dim);
    }
  }
  for (size_t i = 0; i < results.size(); ++i) results[i] = results[i].to(inputs[i].scalar_type());
  return results;
}

TORCH_LIBRARY_FRAGMENT(fuser, library) {
  library.def("associative_scan(Tensor[] inputs, int dim, str combine) -> Tensor[]");
  library.impl("associative_scan", c10::DispatchKey::CompositeExplicitAutograd, associativeScan);
}

}  // namespace
}  // namespace fuser
