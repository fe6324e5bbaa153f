#include "passes/placement.h"

#include <deque>

#include "passes/flat_fusion.h"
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

Expr volume(const Tensor* tensor) {
  Expr result = 1;
  for (const Id* id : tensor->logical) result = result * id->extent;
  return result;
}

// The axis that an op cuts or extends. Indices do not pass along it one to one.
int resizedAxis(const Tensor& tensor) {
  const OpKind kind = tensor.op.kind;
  return kind == OpKind::Slice || kind == OpKind::Pad || kind == OpKind::Cat ? tensor.op.position
                                                                             : -1;
}

Indices operandPlace(const Tensor& consumer, int operand, const Indices& place) {
  const Tensor& producer = *consumer.operands[operand];
  Indices indices = operandElement(consumer, operand, place).indices;
  const std::vector<int> axes = rootAxes(consumer, operand);
  for (int i = 0; i < producer.rank(); ++i) {
    if (axes[i] < 0 || i == resizedAxis(consumer) || producer.extent(i) == 1)
      indices[i] = unknown();
  }
  return indices;
}

Indices consumerPlace(const Tensor& consumer, int operand, Indices place) {
  const Tensor& producer = *consumer.operands[operand];
  for (int i = 0; i < producer.rank(); ++i) {
    if (producer.extent(i) == 1) place[i] = 0;
  }
  if (isRearrangement(consumer)) return viewElement(consumer, place);
  Indices indices(consumer.rank(), unknown());
  const std::vector<int> axes = rootAxes(consumer, operand);
  for (int i = 0; i < producer.rank(); ++i) {
    if (axes[i] >= 0 && i != resizedAxis(consumer) && producer.extent(i) != 1) {
      indices[axes[i]] = place[i];
    }
  }
  return indices;
}

}  // namespace

Placement::Placement(const std::vector<const Tensor*>& cone,
                     const std::function<bool(const Tensor*)>& computed,
                     const std::vector<const Tensor*>& anchors)
    : anchors_(anchors) {
  for (const Tensor* tensor : cone) {
    Indices& place = places_[tensor];
    for (const Id* id : tensor->logical) place.push_back(id->isBroadcast() ? 0 : unknown());
    if (!computed(tensor)) continue;
    for (const Tensor* operand : tensor->operands) {
      producers_[tensor].push_back(operand);
      consumers_[operand].push_back(tensor);
    }
  }
  Sizes& sizes = anchors[0]->fusion.sizes;
  const Tensor* largest = anchors[0];
  for (const Tensor* anchor : anchors) {
    if (sizes.isLess(volume(largest), volume(anchor))) largest = anchor;
  }
  Indices place;
  for (const Id* id : largest->logical) {
    place.push_back(newAxis(id->extent));
    if (!place.back().isConstant()) axes_.push_back(place.back());
  }
  places_[largest] = place;
  if (anchors.size() > 1) spread(largest);
  for (const Tensor* anchor : anchors) guessRest(anchor);
  std::erase_if(places_, [&](const auto& entry) { return !contains(anchors, entry.first); });
  FUSER_SUPPORTED(count(axes_) <= kMaxAxes, "a tensor has more than ", kMaxAxes, " axes");
  while (refine()) {
  }
}

Expr Placement::newAxis(const Expr& extent) { return Expr::index(str("p", made_++), extent); }

// Fills in what the tensor's place lacks. Says whether there was something.
bool Placement::offer(const Tensor* tensor, const Indices& indices) {
  Indices& place = places_.at(tensor);
  bool changed = false;
  for (int i = 0; i < count(place); ++i) {
    if (place[i] != unknown() || dependsOn(indices[i], unknown()) ||
        indices[i].size() > kLargestIndex) {
      continue;
    }
    place[i] = indices[i];
    changed = true;
  }
  return changed;
}

void Placement::spread(const Tensor* start) {
  // A tensor that is only read can be read in any number of ways, so it is the last to be asked.
  std::deque<const Tensor*> queue = {start};
  std::deque<const Tensor*> reads;
  const auto pass = [&](const Tensor* tensor, const Indices& indices) {
    if (offer(tensor, indices)) (producers_.contains(tensor) ? queue : reads).push_back(tensor);
  };
  const auto open = [&](const Tensor* tensor) { return contains(places_.at(tensor), unknown()); };
  while (!queue.empty() || !reads.empty()) {
    std::deque<const Tensor*>& next = queue.empty() ? reads : queue;
    const Tensor* tensor = next.front();
    next.pop_front();
    const Indices place = places_.at(tensor);
    for (int i = 0; producers_.contains(tensor) && i < count(tensor->operands); ++i) {
      if (open(tensor->operands[i])) pass(tensor->operands[i], operandPlace(*tensor, i, place));
    }
    for (const Tensor* consumer : consumers_[tensor]) {
      if (!open(consumer)) continue;
      pass(consumer, consumerPlace(*consumer, indexOf(consumer->operands, tensor), place));
    }
  }
}

// Any unused axis of the right extent is a correct place, if perhaps not the fastest.
void Placement::guessRest(const Tensor* anchor) {
  Indices& place = places_.at(anchor);
  if (!contains(place, unknown())) return;
  for (int i = count(place) - 1; i >= 0; --i) {
    if (place[i] != unknown()) continue;
    place[i] = freeAxis(place, anchor->logical[i]->extent, anchor->fusion.sizes);
  }
  spread(anchor);
}

Expr Placement::freeAxis(const Indices& place, const Expr& extent, Sizes& sizes) {
  while (true) {
    Indices parts;  // of the free axes that are a multiple of the extent
    Expr elements = 1;
    for (auto axis = axes_.rbegin(); axis != axes_.rend(); ++axis) {
      const Expr limit = axis->limit().value_or(1);
      elements = elements * limit;
      if (std::ranges::any_of(place, [&](const Expr& index) { return dependsOn(index, *axis); }))
        continue;
      if (limit == extent) return *axis;
      if (const auto rest = exactQuotient(limit, extent)) parts = {*axis / *rest};
    }
    // It may be what is left of an axis that the place has only a part of. To save a launch, it may
    // also be a part of any axis: 8 key heads then go along with 32 query heads.
    FUSER_REFUSE_UNLESS(
        refine() || (!parts.empty() && sizes.isLess(elements, kFewElements) && refine(parts)),
        "their shapes do not line up");
  }
}

bool Placement::refine(const std::vector<Expr>& uses) {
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
  for (const Expr& use : uses) visit(use, look);
  for (const Tensor* anchor : anchors_) {
    for (const Expr& index : of(anchor)) visit(index, look);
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
  for (auto& [tensor, place] : places_) {
    for (Expr& index : place) index = substitute(index, axes_, values);
  }
  std::erase(refined, Expr(0));
  axes_ = refined;
  return true;
}

void Placement::requireOneToOne() const {
  for (const Tensor* anchor : anchors_) {
    Indices used;
    for (int i = 0; i < anchor->rank(); ++i) {
      // The index must be a number written with axes for digits.
      Expr rest = of(anchor)[i];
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
      FUSER_REFUSE_UNLESS(anchor->fusion.sizes.isEqual(span, anchor->logical[i]->extent),
                          "their shapes do not line up");
    }
  }
}

}  // namespace fuser
