#include "torch/script/region_op.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/runtime/operator.h>

#include <algorithm>

#include "torch/run.h"
#include "torch/script/autocast.h"

namespace fuser {
namespace {

void runRegion(torch::jit::Stack& stack) {
  constexpr size_t kArguments = 4;
  const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, kArguments);
  std::vector<at::Tensor> tensors = arguments[1].toTensorVector();
  std::vector<at::Scalar> scalars;
  for (const c10::IValue& item : arguments[2].toListRef()) scalars.push_back(item.toScalar());
  const c10::ArrayRef<c10::IValue> overwritten = arguments[3].toListRef();
  if (!overwritten.empty() && at::GradMode::is_enabled() &&
      std::ranges::any_of(tensors, [](const at::Tensor& each) { return each.requires_grad(); })) {
    for (const c10::IValue& position : overwritten) {
      at::Tensor& tensor = tensors.at(position.toInt());
      tensor = tensor.clone();
    }
  }
  const std::string_view text = arguments[0].toStringView();
  const std::shared_ptr<const std::string> withCasts =
      isAutocastOn() ? withAutocast({"fuser::run", text, {}, tensors, scalars}) : nullptr;
  std::vector<at::Tensor> results = dispatchRun(withCasts ? *withCasts : text, tensors, scalars);
  torch::jit::drop(stack, kArguments);
  stack.emplace_back(std::move(results));
}

}  // namespace

// Only TorchScript's interpreter needs it, so the dispatcher does not know it.
void registerRegionOp() {
  torch::jit::registerOperator(torch::jit::Operator(
      "fuser::run.script(str program, Tensor[] tensors, Scalar[] scalars, int[] overwritten) -> "
      "Tensor[]",
      torch::jit::Operation(runRegion), c10::AliasAnalysisKind::FROM_SCHEMA));
}

}  // namespace fuser
