#include "scheduler/tools/schedule_builder.h"

#include <climits>

#include "scheduler/tools/inlining.h"
#include "scheduler/tools/loop_domains.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {

Id* Reference::merge(AxisSet axes) {
  Domain ids;
  for (const int axis : members(axes)) ids.push_back(tensor_.logical[axis]);
  return merge(ids);
}

Id* Reference::merge(const Domain& ids) {
  Id* merged = nullptr;
  for (Id* id : ids) {
    if (id == nullptr || id->isBroadcast()) continue;
    merged = merged == nullptr ? id : derive({.kind = TransformKind::Merge}, {merged, id})[0];
  }
  return merged;
}

std::pair<Id*, Id*> Reference::split(Id* id, int64_t factor, std::optional<int64_t> outer) {
  if (id == nullptr) return {};
  TransformSpec spec{.kind = TransformKind::Split, .factor = factor};
  if (outer && ceilDiv(id->extent, factor) != *outer) spec.rest = *outer;
  if (factor == 1 && !spec.rest) return {id, nullptr};
  if (id->extent == factor && !spec.rest) return {nullptr, id};
  const Domain parts = derive(spec, {id});
  return {parts[0], parts[1]};
}

std::pair<Id*, Id*> Reference::splitVectors(Domain axes, int64_t vector, bool withinRows) {
  if (!withinRows) return split(merge(axes), vector);
  Id* element = nullptr;
  std::tie(axes.back(), element) = split(axes.back(), vector);
  return {merge(axes), element};
}

void Reference::order(const std::vector<Axis>& axes) {
  Domain loop;
  for (const auto& [id, parallel] : axes) {
    if (id == nullptr) continue;
    id->parallel = parallel;
    loop.push_back(id);
  }
  tensor_.setLoopDomain(std::move(loop));
}

void Reference::applyTo(const std::vector<Tensor*>& tensors) const {
  scheduleLoopDomainsLike(tensors, tensor_.loop);
  parallelizeLike(tensors, tensor_.loop);
}

int Reference::position(const Id* id) const { return indexOf(tensor_.loop, id); }

void Reference::mark(const std::vector<Tensor*>& tensors, const Id* id, Parallel parallel) const {
  if (id == nullptr) return;
  for (Tensor* tensor : tensors) {
    Id* own = tensor->loop[position(id)];
    if (!own->isBroadcast()) own->parallel = parallel;
  }
}

bool takesVectors(const Tensor& tensor) {
  return tensor.op.kind == OpKind::Reduce && tensor.operands[0]->type.tuple == Tuple::None &&
         info(tensor.op.reducer).takesVectors && !tensor.loop.empty() &&
         tensor.loop.back()->isReduction();
}

ScheduleBuilder::ScheduleBuilder(const FlatFusion& flat, std::string scheduler)
    : flat_(flat),
      kernel_{.scheduler = std::move(scheduler),
              .fusion = std::make_unique<Fusion>(flat.source->sizes)} {
  verifyIfStrict(flat, str("the rewrites of the ", kernel_.scheduler, " scheduler"));
  const auto [read, written] = bytesMoved(flat, Precision::Exact);
  kernel_.bytesMoved = read + written;
  fusion().keepsNanBits = flat.source->keepsNanBits;
  frame_ = make(DType::Bool, {.kind = OpKind::Constant}, {}, flat.allAxes());
  for (const FlatValue& value : flat.values) {
    Op op = value.op;
    std::vector<Tensor*> operands;
    if (op.kind == OpKind::Read) operands.push_back(inputFor(value.buffer));
    for (const int operand : value.operands) operands.push_back(values_[operand]);
    fusion().statement = value.statement;
    if (op.kind == OpKind::Constant || op.kind == OpKind::Argument) {
      values_.push_back(fusion().make(value.type, op, {}, {}));
      continue;
    }
    op.symbols.insert(op.symbols.begin(), flat.axes.begin(), flat.axes.end());
    for (int axis = 0; op.kind == OpKind::Collect && axis < count(flat.axes); ++axis)
      op.axes.push_back((value.axes & only(axis)) != 0 ? axis : -1);
    values_.push_back(make(value.type, op, operands, value.axes, value.reduced));
  }
  fusion().statement = -1;
  for (const FlatStore& store : flat.stores) addStore(store);
}

Tensor* ScheduleBuilder::make(Type type, Op op, std::vector<Tensor*> operands, AxisSet axes,
                              AxisSet reduced) {
  Shape shape(flat_.axes.size(), 1);
  for (const int axis : members(axes | reduced)) shape[axis] = flat_.extent(axis);
  if (op.kind == OpKind::Partials) shape.push_back(op.symbols[count(shape)].limit().value_or(1));
  Tensor* tensor = fusion().make(type, std::move(op), std::move(operands), shape);
  for (const int axis : members(axes | reduced)) {
    Id* id = tensor->logical[axis];
    if (frame_ != nullptr) id->cloneOf = frame_->logical[axis];
    if ((reduced & only(axis)) != 0 && !id->isBroadcast()) id->kind = IdKind::Reduction;
  }
  return tensor;
}

int ScheduleBuilder::bufferFor(int original) {
  if (!contains(kernel_.buffers, original)) {
    kernel_.buffers.push_back(original);
    inputs_.push_back(fusion().addInput(flat_.source->buffers[original]));
  }
  return indexOf(kernel_.buffers, original);
}

Tensor* ScheduleBuilder::inputFor(int original) {
  const int buffer = bufferFor(original);
  return inputs_[buffer];
}

void ScheduleBuilder::addStore(const FlatStore& store) {
  Op op{.kind = OpKind::Write,
        .mode = store.mode,
        .expr = store.address,
        .condition = store.mask,
        .symbols = flat_.axes};
  if (store.splitFactor > 1) {
    op.kind = OpKind::Partials;
    op.symbols.push_back(Expr::index("block", store.splitFactor));
    op.expr = op.expr + op.symbols.back() * flat_.volume(store.axes);
  }
  appendAll(op.symbols, store.symbols);
  std::vector<Tensor*> operands;
  for (const int operand : store.operands()) operands.push_back(values_[operand]);
  const int buffer = bufferFor(store.buffer);
  Tensor* tensor = make(fusion().buffers[buffer].type, op, operands, store.axes);
  tensor->memory = Memory::Global;
  tensor->layout.buffer = buffer;
  fusion().stores.push_back({tensor, tensor->layout});
  stores_.push_back(tensor);
}

Tensor* ScheduleBuilder::tensorOf(const Access& access) const {
  return access.isStore() ? stores_[access.store] : values_[access.value];
}

Reference ScheduleBuilder::reference() {
  return Reference(*make(DType::Bool, {.kind = OpKind::Constant}, {}, flat_.allAxes()));
}

std::vector<Tensor*> ScheduleBuilder::tensors(
    const std::function<bool(const Tensor&)>& wanted) const {
  std::vector<Tensor*> result = fusion().sorted();
  std::erase_if(result,
                [&](const Tensor* tensor) { return !tensor->hasLoops() || !wanted(*tensor); });
  return result;
}

std::vector<Tensor*> ScheduleBuilder::tensors() const {
  return tensors([](const Tensor&) { return true; });
}

std::vector<Tensor*> ScheduleBuilder::loads() const {
  return tensors([](const Tensor& tensor) { return tensor.op.kind == OpKind::Read; });
}

std::vector<Tensor*> ScheduleBuilder::accesses() const {
  return tensors([](const Tensor& tensor) {
    return tensor.memory != Memory::Local ||
           (!tensor.operands.empty() && tensor.operands[0]->memory != Memory::Local);
  });
}

void ScheduleBuilder::keepOutside(const Tensor& tensor, const Reference& loops, const Domain& ids) {
  inlineLimits_.resize(fusion().tensorCount(), INT_MAX);
  int& limit = inlineLimits_[tensor.number];
  for (const Id* id : ids) {
    if (id != nullptr) limit = std::min(limit, loops.position(id));
  }
}

void ScheduleBuilder::orderAlong(const Reference& loops, const Domain& along, const Domain& held) {
  for (Tensor* tensor : tensors([](const Tensor& each) { return has(each.op.kind, kOrdered); })) {
    for (const Id* id : along) {
      if (id != nullptr) tensor->orderedLoops.push_back(loops.position(id));
    }
    keepOutside(*tensor, loops, held);
  }
}

ScheduledKernel ScheduleBuilder::finish(int minimumBlocks) {
  inlineLimits_.resize(fusion().tensorCount(), INT_MAX);
  const std::vector<int> positions =
      furthestInlinePositions(fusion(), Invariants::Hoist, inlineLimits_);
  for (Tensor* tensor : tensors()) tensor->inlinePosition = positions[tensor->number];
  kernel_.minimumBlocks = minimumBlocks;
  return std::move(kernel_);
}

}  // namespace fuser
