#include "torch/graph_runner.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <atomic>
#include <mutex>

#include "support/containers.h"
#include "support/error.h"
#include "torch/tensors.h"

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
    value = copyInOrder(value.toTensor(), *result.order, value.toTensor().scalar_type());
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

// Half the calls of a model are views. Of a tensor laid out as in the first run, a view is laid out
// as it was then, and making that directly costs a fraction of a call through the dispatcher.
class GraphRunner::ViewMemo {
 public:
  bool knows(const at::Tensor& base) const {
    return isKnown_.load(std::memory_order_acquire) && base.key_set() == keys_ &&
           base.sizes().equals(baseSizes_) && base.strides().equals(baseStrides_);
  }

  at::Tensor viewOf(const at::Tensor& base) const {
    at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(base.storage()), base.key_set(), base.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes_, strides_,
                                                      base.storage_offset() + offset_);
    return view;
  }

  void learn(const at::Tensor& base, const at::Tensor& view) {
    if (!isPlain(base) || !isPlain(view) || !view.is_alias_of(base)) return;
    std::call_once(learned_, [&] {
      keys_ = base.key_set();
      baseSizes_ = base.sizes().vec();
      baseStrides_ = base.strides().vec();
      sizes_ = view.sizes().vec();
      strides_ = view.strides().vec();
      offset_ = view.storage_offset() - base.storage_offset();
      isKnown_.store(true, std::memory_order_release);
    });
  }

 private:
  std::once_flag learned_;
  std::atomic<bool> isKnown_ = false;
  c10::DispatchKeySet keys_;
  std::vector<int64_t> baseSizes_, baseStrides_, sizes_, strides_;
  int64_t offset_ = 0;
};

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
  lastUsedBy_.resize(steps_.size() + 1);
  for (int slot = 0; slot < slotCount_; ++slot) {
    (lastUse[slot] < 0 ? unusedInputs_ : lastUsedBy_[lastUse[slot]]).push_back(slot);
  }
  for (const Step& step : steps_) {
    memos_.push_back(step.isFixedView ? std::make_shared<ViewMemo>() : nullptr);
  }
}

Stack GraphRunner::run(Stack inputs) const {
  FUSER_CHECK(count(inputs) == inputCount_, "the graph takes ", inputCount_, " inputs, but ",
              inputs.size(), " were given");
  const at::AutoDispatchBelowADInplaceOrView withoutAutograd;
  const c10::impl::ExcludeDispatchKeyGuard withoutAutocast(c10::autocast_dispatch_keyset);
  Stack slots = std::move(inputs);
  slots.resize(slotCount_);
  const auto release = [&](const std::vector<int>& numbers) {
    for (const int slot : numbers) slots[slot] = c10::IValue();
  };
  release(unusedInputs_);
  Stack stack;
  for (int index = 0; index < count(steps_); ++index) {
    const Step& step = steps_[index];
    ViewMemo* memo = memos_[index].get();
    const at::Tensor base = memo ? slots[step.operands[0].slot].toTensor() : at::Tensor();
    if (memo && memo->knows(base)) {
      release(lastUsedBy_[index]);
      slots[step.results[0].slot] = memo->viewOf(base);
      continue;
    }
    for (const Operand& operand : step.operands) stack.push_back(evaluate(operand, slots));
    // The call now holds the last reference to these, and a fused one can reuse those donated.
    release(lastUsedBy_[index]);
    step.call(stack);
    if (memo) memo->learn(base, stack.front().toTensor());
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
