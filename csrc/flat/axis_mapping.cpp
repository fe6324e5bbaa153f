#include "flat/axis_mapping.h"

#include <deque>

#include "flat/flat_fusion.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

// Indices that grow past this are not worth following.
constexpr int64_t kLargestIndex = 64;
constexpr int64_t kFewElements = int64_t{1} << 19;

const Expr& unknown() {
  static const Expr symbol = Expr::symbol("?", {.low = 0});
  return symbol;
}

// The axis that an op cuts or extends. Indices do not pass along it one to one.
int resizedAxis(const Tensor& tensor) {
  return has(tensor.op.kind, kResizes) ? tensor.op.position : -1;
}

Indices operandIndices(const Tensor& consumer, int operand, const Indices& mapped) {
  const Tensor& producer = *consumer.operands[operand];
  Indices indices = operandElement(consumer, operand, mapped).indices;
  const std::vector<int> axes = rootAxes(consumer, operand);
  for (int i = 0; i < producer.rank(); ++i) {
    if (axes[i] < 0 || i == resizedAxis(consumer) || producer.extent(i) == 1)
      indices[i] = unknown();
  }
  return indices;
}

Indices consumerIndices(const Tensor& consumer, int operand, Indices mapped) {
  const Tensor& producer = *consumer.operands[operand];
  for (int i = 0; i < producer.rank(); ++i) {
    if (producer.extent(i) == 1) mapped[i] = 0;
  }
  if (has(consumer.op.kind, kRearranges)) return viewElement(consumer, mapped);
  Indices indices(consumer.rank(), unknown());
  const std::vector<int> axes = rootAxes(consumer, operand);
  for (int i = 0; i < producer.rank(); ++i) {
    if (axes[i] >= 0 && i != resizedAxis(consumer) && producer.extent(i) != 1) {
      indices[axes[i]] = mapped[i];
    }
  }
  return indices;
}

}  // namespace

AxisMapping::AxisMapping(const std::vector<const Tensor*>& subgraph,
                         const std::function<bool(const Tensor*)>& computed,
                         const std::vector<const Tensor*>& stored) {
  std::vector<const Tensor*> reductions;
  for (const Tensor* tensor : subgraph) {
    if (tensor->op.kind == OpKind::Reduce && computed(tensor)) reductions.push_back(tensor);
  }
  const bool hasPrologues = std::ranges::any_of(reductions, [](const Tensor* tensor) {
    return tensor->contracts() && tensor->op.contraction != Contraction::Matmul;
  });
  const auto isWhereUsed = [&](const Tensor* tensor) {
    return tensor->op.kind == OpKind::Reduce &&
           (hasPrologues || (tensor->contracts() && computed(tensor)));
  };
  std::ranges::copy_if(reductions, std::back_inserter(outputs_), std::not_fn(isWhereUsed));
  std::erase_if(reductions, std::not_fn(isWhereUsed));
  for (const Tensor* tensor : stored) appendUnique(outputs_, tensor);
  const auto extentOf = [&](const Tensor* tensor, const Id* id) {
    return isWhereUsed(tensor) && id->isReduction() ? 1 : id->extent;
  };
  const auto volume = [&](const Tensor* tensor) {
    Expr result = 1;
    for (const Id* id : tensor->logical) result = result * extentOf(tensor, id);
    return result;
  };

  for (const Tensor* tensor : subgraph) {
    Indices& mapped = mapped_[tensor];
    for (const Id* id : tensor->logical)
      mapped.push_back(id->isBroadcast() || (isWhereUsed(tensor) && id->isReduction()) ? 0
                                                                                       : unknown());
    if (!computed(tensor) || isWhereUsed(tensor)) continue;
    for (const Tensor* operand : tensor->operands) {
      producers_[tensor].push_back(operand);
      consumers_[operand].push_back(tensor);
    }
  }
  Sizes& sizes = outputs_[0]->fusion.sizes;
  const Tensor* largest = outputs_[0];
  for (const Tensor* output : outputs_) {
    if (sizes.isLess(volume(largest), volume(output))) largest = output;
  }
  Indices mapped;
  for (const Id* id : largest->logical) {
    mapped.push_back(newAxis(extentOf(largest, id)));
    if (!mapped.back().isConstant()) axes_.push_back(mapped.back());
  }
  mapped_[largest] = mapped;
  if (outputs_.size() > 1) propagate(largest);
  for (const Tensor* output : outputs_) guessRest(output);
  addReducedAxes(reductions);
  std::erase_if(mapped_, [&](const auto& entry) { return !contains(outputs_, entry.first); });
  FUSER_SUPPORTED(count(axes_) <= kMaxAxes, "a tensor has more than ", kMaxAxes, " axes");
  while (refine()) {
  }
}

// Products over the same extent share an axis, and any other reduction must be one along it, as a
// norm before them is. A softmax's is its own, since the products inside it keep that axis.
void AxisMapping::addReducedAxes(const std::vector<const Tensor*>& reductions) {
  std::unordered_map<Expr, Expr> byExtent;
  for (const bool contracts : {true, false}) {
    for (const Tensor* tensor : reductions) {
      if (tensor->contracts() != contracts) continue;
      const auto reduced = std::ranges::find_if(tensor->logical, &Id::isReduction);
      const bool isOne = std::ranges::count_if(tensor->logical, &Id::isReduction) == 1;
      const bool isShared = tensor->op.contraction != Contraction::SoftmaxMean;
      if (isOne && isShared && byExtent.contains((*reduced)->extent)) {
        along_[tensor] = byExtent.at((*reduced)->extent);
        continue;
      }
      FUSER_REFUSE_UNLESS(contracts, "a reduction beside a product runs along another axis");
      axes_.push_back(along_[tensor] = newAxis((*reduced)->extent));
      if (isShared) byExtent[(*reduced)->extent] = axes_.back();
    }
  }
}

Indices AxisMapping::of(const Tensor& reduction, Indices at) const {
  if (!reducesWhereUsed(&reduction)) return of(&reduction);
  const Expr& along = along_.at(&reduction);
  for (const Expr& axis : axes_) {
    const auto uses = [&](const Expr& index) { return dependsOn(index, axis); };
    FUSER_REFUSE_UNLESS(!uses(along) || std::ranges::none_of(at, uses),
                        "every block would need all of a product's result");
  }
  at[std::ranges::find_if(reduction.logical, &Id::isReduction) - reduction.logical.begin()] = along;
  return at;
}

Expr AxisMapping::newAxis(const Expr& extent) { return Expr::index(str("p", made_++), extent); }

// Fills in the tensor's indices that are still unknown. Says whether there was something.
bool AxisMapping::offer(const Tensor* tensor, const Indices& indices) {
  Indices& mapped = mapped_.at(tensor);
  bool changed = false;
  for (int i = 0; i < count(mapped); ++i) {
    if (mapped[i] != unknown() || dependsOn(indices[i], unknown()) ||
        indices[i].size() > kLargestIndex) {
      continue;
    }
    mapped[i] = indices[i];
    changed = true;
  }
  return changed;
}

void AxisMapping::propagate(const Tensor* start) {
  // A tensor that is only read can be read in any number of ways, so it is visited last.
  std::deque<const Tensor*> queue = {start};
  std::deque<const Tensor*> reads;
  const auto pass = [&](const Tensor* tensor, const Indices& indices) {
    if (offer(tensor, indices)) (producers_.contains(tensor) ? queue : reads).push_back(tensor);
  };
  const auto open = [&](const Tensor* tensor) { return contains(mapped_.at(tensor), unknown()); };
  while (!queue.empty() || !reads.empty()) {
    std::deque<const Tensor*>& next = queue.empty() ? reads : queue;
    const Tensor* tensor = next.front();
    next.pop_front();
    const Indices mapped = mapped_.at(tensor);
    for (int i = 0; producers_.contains(tensor) && i < count(tensor->operands); ++i) {
      if (open(tensor->operands[i])) pass(tensor->operands[i], operandIndices(*tensor, i, mapped));
    }
    for (const Tensor* consumer : consumers_[tensor]) {
      if (!open(consumer)) continue;
      pass(consumer, consumerIndices(*consumer, indexOf(consumer->operands, tensor), mapped));
    }
  }
}

// Any unused axis of the right extent is correct, if perhaps not the fastest.
void AxisMapping::guessRest(const Tensor* output) {
  Indices& mapped = mapped_.at(output);
  if (!contains(mapped, unknown())) return;
  for (int i = count(mapped) - 1; i >= 0; --i) {
    if (mapped[i] != unknown()) continue;
    mapped[i] = freeAxis(mapped, output->logical[i]->extent, output->fusion.sizes);
  }
  propagate(output);
}

Expr AxisMapping::freeAxis(const Indices& mapped, const Expr& extent, Sizes& sizes) {
  while (true) {
    Indices parts;  // of the free axes that are a multiple of the extent
    Expr elements = 1;
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
      const Expr limit = axis->limit().value_or(1);
      elements = elements * limit;
      if (std::ranges::any_of(mapped, [&](const Expr& index) { return dependsOn(index, *axis); }))
        continue;
      if (limit == extent) return *axis;
      if (const auto rest = exactQuotient(limit, extent)) parts = {*axis / *rest};
    }
    // It may be what is left of an axis that `mapped` has only a part of. To save a launch, it may
    // also be a part of any axis: 8 key heads then go along with 32 query heads.
    FUSER_REFUSE_UNLESS(
        refine() || (!parts.empty() && sizes.isLess(elements, kFewElements) && refine(parts)),
        "their shapes do not line up");
  }
}

bool AxisMapping::refine(const std::vector<Expr>& formulas) {
  std::unordered_map<Expr, Expr> divisors;
  const auto look = [&](const Expr& part) {
    if (part.kind() != Expr::Kind::Div && part.kind() != Expr::Kind::Mod) return;
    const Expr& axis = part.operands()[0];
    const Expr& divisor = part.operands()[1];
    if (!contains(axes_, axis)) return;
    // Splitting an axis by its whole extent would only rename it, again and again.
    const std::optional<Expr> outer = exactQuotient(axis.limit().value_or(1), divisor);
    if (outer && outer->range().high > 1 && divisor.range().high > 1)
      divisors.emplace(axis, divisor);
  };
  for (const Expr& use : formulas) visit(use, look);
  for (const Tensor* output : outputs_) {
    for (const Expr& index : of(output)) visit(index, look);
  }
  if (divisors.empty() || count(axes_) + count(divisors) > kMaxAxes) return false;

  Indices refined;
  Indices values;
  for (const Expr& axis : axes_) {
    const auto found = divisors.find(axis);
    if (found == divisors.end()) {
      refined.push_back(axis);
      values.push_back(axis);
      continue;
    }
    const Expr outer = newAxis(axis.limit().value_or(1) / found->second);
    const Expr inner = newAxis(found->second);
    appendAll(refined, Indices{outer, inner});
    values.push_back(outer * found->second + inner);
  }
  for (auto& [tensor, mapped] : mapped_) {
    for (Expr& index : mapped) index = substitute(index, axes_, values);
  }
  for (auto& [tensor, index] : along_) index = substitute(index, axes_, values);
  std::erase(refined, Expr(0));
  axes_ = refined;
  return true;
}

void AxisMapping::requireOneToOne() const {
  for (const Tensor* output : outputs_) {
    Indices used;
    for (int i = 0; i < output->rank(); ++i) {
      if (reducesWhereUsed(output) && output->logical[i]->isReduction()) continue;
      // The index must be a number written with axes for digits.
      Expr rest = of(output)[i];
      Expr span = 1;
      while (rest != 0) {
        const auto digit = std::ranges::find_if(axes_, [&](const Expr& axis) {
          return !contains(used, axis) && dependsOn(rest, axis) &&
                 !dependsOn(rest - axis * span, axis);
        });
        FUSER_REFUSE_UNLESS(digit != axes_.end(),
                            "a reshape or a transpose between them mixes axes");
        used.push_back(*digit);
        rest = rest - *digit * span;
        span = span * digit->limit().value_or(1);
      }
      FUSER_REFUSE_UNLESS(output->fusion.sizes.isEqual(span, output->logical[i]->extent),
                          "their shapes do not line up");
    }
  }
}

}  // namespace fuser
