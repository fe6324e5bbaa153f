#include "lowering/access_lowering.h"

#include "support/containers.h"
#include "support/device.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int64_t kMostLocalBytes = int64_t{64} * 1024;

// Whether each iteration of the loop has a copy of the tensor to itself.
bool isPrivateTo(const Tensor& tensor, const Loop& loop, int depth) {
  if (isThread(loop.parallel)) return tensor.memory == Memory::Local;
  return isBlock(loop.parallel) || depth < tensor.inlinePosition;
}

bool waitsForGroup(const Tensor& tensor) {
  return tensor.op.kind == OpKind::Reduce || has(tensor.op.kind, kOrdered);
}

std::string axisOf(const Tensor& tensor, int depth) {
  return str("axis ", depth, " of ", tensor.name(), ", ", toString(*tensor.loop[depth]));
}

}  // namespace

AccessLowering::AccessLowering(const LoopPromotion& promotion, Indexer& indexer, KernelIr& kernel)
    : promotion_(promotion), indexer_(indexer) {
  for (const Tensor* tensor : kernel.fusion->sorted()) {
    if (!tensor->hasLoops()) continue;
    const std::vector<const Loop*>& loops = promotion.nest(*tensor).loops;
    for (int i = 0; i < count(loops); ++i) {
      for (int j = 0; j < i && isHardware(loops[i]->parallel); ++j) {
        FUSER_CHECK(loops[i]->parallel != loops[j]->parallel || loops[i]->isTrivial() ||
                        loops[j]->isTrivial(),
                    axisOf(*tensor, i), ", has the same parallel type as its axis ", j);
      }
    }
    const bool reduces = waitsForGroup(*tensor);
    FUSER_CHECK(!reduces || tensor->memory == Memory::Local, tensor->name(),
                " is a reduction, so it must be in registers: cache it to put it elsewhere");
    if (tensor->memory == Memory::Global) continue;

    Allocation& allocation = kernel.allocations[tensor];
    allocation.elements = (storage_[tensor] = storageOf(*tensor)).elements;
    const int64_t bytes = allocation.elements * byteSize(tensor->type);
    if (tensor->op.tile && tensor->contracts()) {
      allocation.sharedOffset = kernel.sharedBytes;
      kernel.sharedBytes += tensor->op.tile->sharedBytes();
    }
    if (tensor->memory == Memory::Shared) {
      allocation.sharedOffset = kernel.sharedBytes;
      kernel.sharedBytes += roundUp(bytes, kVectorBytes);
      continue;
    }
    FUSER_CHECK(bytes <= kMostLocalBytes, tensor->name(), " would take ", bytes,
                " bytes in each thread, for the axes ", toString(storage_[tensor].axes),
                ": inline it further, or parallelize them");
    allocation.scalar =
        !reduces && allocation.elements == 1 &&
        std::all_of(loops.begin() + tensor->inlinePosition, loops.end(), [](const Loop* loop) {
          return isHardware(loop->parallel) ||
                 (loop->isTrivial() && loop->parallel != Parallel::Unswitch);
        });
  }
}

AccessLowering::Storage AccessLowering::storageOf(const Tensor& tensor) const {
  const Nest& nest = promotion_.nest(tensor);
  Storage storage;
  for (Id* id : tensor.allocation.empty() ? nest.ids : tensor.allocation) {
    const int depth = indexOf(tensor.allocation.empty() ? nest.ids : tensor.loop, id);
    if (id->kind != IdKind::Iteration ||
        (depth >= 0 && isPrivateTo(tensor, *nest.loops[depth], depth)))
      continue;
    FUSER_CHECK(id->extent.isConstant(), tensor.name(), " must hold all of its axis ",
                toString(*id), ", whose extent is not a constant");
    storage.axes.push_back(id);
    storage.elements *= id->extent.constant();
  }
  return storage;
}

Expr AccessLowering::flatIndex(const Tensor& tensor,
                               const std::vector<std::optional<Expr>>& indices) const {
  Expr flat = 0;
  const Domain& axes = storage_.at(&tensor).axes;
  for (int i = 0; i < count(axes); ++i) flat = flat * axes[i]->extent + indices[i].value_or(0);
  return flat;
}

Expr AccessLowering::isFirstCopy(const Tensor& tensor) const {
  const std::vector<const Loop*>& loops = promotion_.nest(tensor).loops;
  Expr first = 1;
  for (const Parallel hardware : {Parallel::BlockX, Parallel::BlockY, Parallel::Cluster,
                                  Parallel::ThreadX, Parallel::ThreadY}) {
    if (isBlock(hardware) && tensor.memory == Memory::Shared) continue;
    if (std::ranges::none_of(loops, [&](const Loop* loop) {
          return loop->parallel == hardware && !loop->isTrivial();
        })) {
      first = both(first, less(indexer_.index(hardware), 1));
    }
  }
  return first;
}

ThreadGroup AccessLowering::groupOf(const Tensor& reduction) const {
  const Nest& nest = promotion_.nest(reduction);
  ThreadGroup group;
  for (int i = 0; i < count(nest.ids); ++i) {
    const bool isAlong = nest.ids[i]->isReduction() || contains(reduction.orderedLoops, i);
    if (!isAlong || nest.loops[i]->isTrivial()) continue;
    group.alongX |= nest.loops[i]->parallel == Parallel::ThreadX;
    group.alongY |= nest.loops[i]->parallel == Parallel::ThreadY;
    group.acrossCluster |= nest.loops[i]->parallel == Parallel::Cluster;
  }
  return group;
}

TensorIndex AccessLowering::target(const Tensor& tensor, const Expr& predicate,
                                   const Indices& symbolValues) {
  const Position& position = indexer_.position(tensor);
  if (tensor.memory == Memory::Global) {
    const Op& op = tensor.op;
    const Expr once = both(both(predicate, position.first), isFirstCopy(tensor));
    if (!has(op.kind, kWrites)) return {&tensor, addressOf(tensor.layout, position.logical), once};
    return {&tensor, substitute(op.expr, op.symbols, symbolValues),
            both(once, substitute(op.condition, op.symbols, symbolValues))};
  }
  const Nest& nest = promotion_.nest(tensor);
  const Domain& axes = storage_.at(&tensor).axes;
  std::vector<std::optional<Expr>> indices;
  for (Id* id : axes) {
    const int depth = indexOf(nest.ids, id);
    indices.push_back(depth >= 0 ? indexer_.index(*nest.loops[depth])
                                 : indexer_.locate(tensor, position.logical, {id}, position)[0]);
  }
  TensorIndex access{&tensor, flatIndex(tensor, indices)};
  if (tensor.memory == Memory::Shared) {
    access.condition = both(predicate, isFirstCopy(tensor));
  } else if (!tensor.allocation.empty()) {
    access.condition = predicate;
  } else if (has(tensor.op.kind, kOrdered)) {
    access.condition =
        both(predicate, substitute(tensor.op.condition, tensor.op.symbols, symbolValues));
  } else if (tensor.op.kind == OpKind::Reduce) {
    access.condition = substitute(tensor.op.condition, tensor.op.symbols, symbolValues);
    // An element that is past the end, or visited again, must not count. A whole row that is past
    // the end may: nobody reads its result.
    for (const Expr& clause : clauses(both(predicate, position.first))) {
      for (int i = 0; i < count(nest.ids); ++i) {
        if (nest.ids[i]->isReduction() && dependsOn(clause, indexer_.index(*nest.loops[i]))) {
          access.condition = both(access.condition, clause);
        }
      }
    }
  }
  return access;
}

void AccessLowering::requireReachable(const Tensor& consumer, const Tensor& producer,
                                      const Indices& logical) {
  const Nest& nest = promotion_.nest(producer);
  const std::vector<const Loop*>& theirs = promotion_.nest(consumer).loops;
  const auto needed = indexer_.locate(producer, logical, nest.ids, indexer_.position(consumer));
  bool crosses = producer.memory == Memory::Shared && isFirstCopy(producer) != 1;
  int deepestShared = 0;
  for (int i = 0; i < count(nest.ids); ++i) {
    const Loop& loop = *nest.loops[i];
    const bool shared = i < count(theirs) && theirs[i] == &loop;
    if (shared) deepestShared = i + 1;
    if (nest.ids[i]->isReduction()) {
      FUSER_CHECK(loop.isTrivial() || consumer.op.kind == OpKind::Partials ||
                      (loop.parallel != Parallel::BlockX && loop.parallel != Parallel::BlockY),
                  axisOf(producer, i),
                  ", is reduced across blocks, which never wait for each other: use a cluster");
      continue;
    }
    if (loop.isTrivial() || needed[i] == indexer_.index(loop)) continue;
    // Where any copy would do, the one that is read is the first thread's.
    if (isThread(loop.parallel) && producer.memory == Memory::Shared) {
      crosses = true;
      continue;
    }
    // A thread or block has a copy of its own, unless more are launched than this loop has.
    const Expr& predicate = indexer_.position(consumer).predicate;
    if (!needed[i] && both(predicate, indexer_.takesPart(loop)) == predicate) continue;
    FUSER_CHECK(!isHardware(loop.parallel) && !shared, consumer.name(), " needs an element of ",
                producer.name(), " that another ",
                isBlock(loop.parallel)    ? "block"
                : isThread(loop.parallel) ? "thread"
                                          : "iteration",
                " has, along ", axisOf(producer, i));
  }
  if (crosses) crossing_.insert(&producer);
  // What waits for other threads happens where the tensor is allocated, after all its loops.
  FUSER_CHECK(deepestShared <= producer.inlinePosition || (!crosses && !waitsForGroup(producer)),
              consumer.name(), " needs ", producer.name(), " complete, but runs inside ",
              axisOf(producer, producer.inlinePosition));
}

TensorIndex AccessLowering::read(const Tensor& consumer, const Tensor& producer,
                                 const Indices& logical, const Expr& condition) {
  if (producer.op.kind == OpKind::Input)
    return {&producer, addressOf(producer.layout, logical), condition};
  if (!producer.hasLoops()) return {&producer};
  FUSER_CHECK(producer.memory != Memory::Global, consumer.name(), " reads ", producer.name(),
              ", which the same kernel stores: store a copy instead");
  requireReachable(consumer, producer, logical);
  const Storage& storage = storage_.at(&producer);
  const Expr index = flatIndex(
      producer, indexer_.locate(producer, logical, storage.axes, indexer_.position(consumer)));
  // Registers always hold something, so a read needs only to stay within them.
  const bool unwritten = producer.memory == Memory::Shared || !producer.allocation.empty();
  return {&producer, index, unwritten ? condition : inRange(index, storage.elements)};
}

std::vector<Statement> AccessLowering::assign(const Tensor& tensor, const Expr& predicate) {
  const Position& position = indexer_.position(tensor);
  const Op& op = tensor.op;
  std::vector<Statement> statements;
  const auto operand = [&](int index, const Element& element) {
    return read(tensor, *tensor.operands[index], element.indices, both(predicate, element.exists));
  };
  const auto elementOf = [&](int index) {
    return operandElementFromRoot(tensor, index, position.root);
  };
  const auto bind = [&](int index, const Expr& extent) {
    const Expr symbol = Expr::index(str("gathered", gathers_++), extent);
    if (!symbol.isConstant()) {
      statements.push_back({.kind = Statement::Kind::Bind,
                            .operands = {operand(index, elementOf(index))},
                            .index = symbol});
    }
    return symbol;
  };

  Indices values = position.logical;
  const int gathered = std::max(count(op.symbols) - tensor.rank(), 0);
  const int plain = count(tensor.operands) - gathered;
  for (int i = 0; i < gathered; ++i)
    values.push_back(bind(plain + i, op.symbols[count(values)].limit().value_or(1)));
  const auto formula = [&](const Expr& expr) { return substitute(expr, op.symbols, values); };

  Statement assignment{.target = target(tensor, predicate, values)};
  if (op.kind == OpKind::Read) {
    assignment.operands = {
        {tensor.operands[0], formula(op.expr), both(predicate, formula(op.condition))}};
  } else if (op.kind == OpKind::Collect) {
    assignment.formulas = {formula(op.expr)};
  } else if (op.kind == OpKind::Gather) {
    const Tensor& source = *tensor.operands[0];
    FUSER_CHECK(!source.hasLoops(), tensor.name(), " gathers from ", source.name(),
                ", which is not an input");
    Element element = elementOf(0);
    for (int axis = 0, next = 1; axis < source.rank(); ++axis) {
      if (op.axes[axis] < 0) element.indices[axis] = bind(next++, source.extent(axis));
    }
    assignment.operands = {operand(0, element)};
  } else {
    for (int i = 0; i < plain; ++i) {
      Element element = elementOf(i);
      if (element.exists == 0) continue;
      // Block k's partial result is laid out as row k is, the first that it took.
      for (int axis = count(element.indices) - 1; op.kind == OpKind::Partials && axis >= 0;
           --axis) {
        if (!tensor.operands[0]->logical[axis]->isReduction()) continue;
        element.indices[axis] = position.logical.back();
        break;
      }
      assignment.operands.push_back(operand(i, element));
      if (op.kind == OpKind::Pad || op.kind == OpKind::Cat)
        assignment.formulas.push_back(element.exists);
    }
  }
  if (op.kind == OpKind::Iota || op.kind == OpKind::Scan) assignment.formulas = {formula(op.expr)};
  if (op.kind == OpKind::CheckIndex)
    assignment.formulas = {op.expr, both(predicate, formula(op.condition))};
  statements.push_back(std::move(assignment));
  return statements;
}

}  // namespace fuser
