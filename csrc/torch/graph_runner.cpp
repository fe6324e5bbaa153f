#include "torch/graph_runner.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty_permuted.h>

#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

using Operand = GraphRunner::Operand;
using Stack = GraphRunner::Stack;

c10::IValue evaluate(const Operand& operand, const Stack& slots) {
  if (operand.itemType) {
    c10::impl::GenericList list(operand.itemType);
    list.reserve(operand.items.size());
    for (const Operand& item : operand.items) list.push_back(evaluate(item, slots));
    return list;
  }
  if (operand.slot == GraphRunner::kNoSlot) return operand.constant;
  const c10::IValue& value = slots[operand.slot];
  if (!value.isScalar()) return value;
  if (operand.expected == c10::TypeKind::FloatType) return value.toScalar().toDouble();
  if (operand.expected == c10::TypeKind::TensorType) {
    return at::native::wrapped_scalar_tensor(value.toScalar());
  }
  return value;
}

bool hasOrder(const at::Tensor& tensor, const std::vector<int64_t>& order) {
  if (tensor.dim() != count(order) || tensor.numel() == 0) return true;
  int64_t expected = 1;
  for (auto axis = order.rbegin(); axis != order.rend(); ++axis) {
    if (tensor.size(*axis) > 1 && tensor.stride(*axis) != expected) return false;
    expected *= tensor.size(*axis);
  }
  return true;
}

void store(c10::IValue value, const GraphRunner::Result& result, Stack& slots) {
  if (result.slot == GraphRunner::kNoSlot) return;
  if (value.isTensor() && !value.toTensor().defined()) {
    value = c10::IValue();
  } else if (result.order && value.isTensor() && !hasOrder(value.toTensor(), *result.order)) {
    const at::Tensor& tensor = value.toTensor();
    value = at::empty_permuted(tensor.sizes(), *result.order, tensor.options()).copy_(tensor);
  }
  slots[result.slot] = std::move(value);
}

void markUses(const std::vector<Operand>& operands, int step, std::vector<int>& lastUse) {
  for (const Operand& operand : operands) {
    if (operand.slot != GraphRunner::kNoSlot) lastUse.at(operand.slot) = step;
    markUses(operand.items, step, lastUse);
  }
}

}  // namespace

GraphRunner::GraphRunner(int inputCount, std::vector<Step> steps, std::vector<Operand> outputs)
    : inputCount_(inputCount), steps_(std::move(steps)), outputs_(std::move(outputs)) {
  std::vector<int> lastUse(inputCount, -1);
  for (int index = 0; index < count(steps_); ++index) {
    markUses(steps_[index].operands, index, lastUse);
    for (const Result& result : steps_[index].results) {
      if (result.slot == kNoSlot) continue;
      lastUse.resize(std::max(count(lastUse), result.slot + 1), -1);
      lastUse[result.slot] = index;
    }
  }
  markUses(outputs_, count(steps_), lastUse);
  slotCount_ = count(lastUse);
  freedBefore_.resize(steps_.size() + 2);
  for (int slot = 0; slot < slotCount_; ++slot) freedBefore_[lastUse[slot] + 1].push_back(slot);
}

Stack GraphRunner::run(Stack inputs) const {
  FUSER_CHECK(count(inputs) == inputCount_, "the graph takes ", inputCount_, " inputs, but ",
              inputs.size(), " were given");
  const at::AutoDispatchBelowADInplaceOrView withoutAutograd;
  const c10::impl::ExcludeDispatchKeyGuard withoutAutocast(c10::autocast_dispatch_keyset);
  Stack slots = std::move(inputs);
  slots.resize(slotCount_);
  Stack stack;
  for (int index = 0; index < count(steps_); ++index) {
    const Step& step = steps_[index];
    for (const int slot : freedBefore_[index]) slots[slot] = c10::IValue();
    for (const Operand& operand : step.operands) stack.push_back(evaluate(operand, slots));
    step.call(stack);
    const c10::ArrayRef<c10::IValue> results =
        step.returnsList ? stack.front().toListRef() : c10::ArrayRef<c10::IValue>(stack);
    FUSER_ASSERT(results.size() >= step.results.size(), "step ", index, " gave too few results");
    for (int i = 0; i < count(step.results); ++i) store(results[i], step.results[i], slots);
    stack.clear();
  }
  for (const Operand& output : outputs_) stack.push_back(evaluate(output, slots));
  return stack;
}

}  // namespace fuser
