#include "flat/flat_fusion.h"

#include "support/containers.h"
#include "support/text.h"

namespace fuser {
namespace {

// Replaces the axes. Old axis i becomes `values[i]`, in terms of the new ones, and `to[i]` is the
// new axis that it is part of.
void rename(FlatFusion& flat, const Indices& axes, const Indices& values,
            const std::vector<int>& to) {
  const auto carried = [&](AxisSet set) {
    AxisSet result = 0;
    for (const int axis : members(set)) result |= only(to[axis]);
    return result;
  };
  for (FlatValue& value : flat.values) {
    value.op.expr = substitute(value.op.expr, flat.axes, values);
    value.op.condition = substitute(value.op.condition, flat.axes, values);
    value.axes = carried(value.axes);
    value.reduced = carried(value.reduced);
  }
  for (FlatStore& store : flat.stores) {
    Shape strides(axes.size());
    for (int i = 0; i < count(to); ++i) {
      if (values[i] != 0) strides[to[i]] = store.layout.strides[i];
    }
    store.layout.strides = strides;
  }
  flat.axes = axes;
}

// The axes, outermost first, without those that are 0. Each access votes, by its size, on each pair
// that it has.
std::vector<int> memoryOrder(const FlatFusion& flat) {
  Sizes& sizes = flat.source->sizes;
  const int rank = count(flat.axes);
  std::vector<std::vector<int64_t>> outerVotes(rank, std::vector<int64_t>(rank));
  for (const Access& access : flat.accesses()) {
    std::vector<std::pair<int, Expr>> strides;
    for (const int axis : members(access.axes)) {
      const Expr stride = flat.stride(access.address, axis);
      if (stride != 0) strides.emplace_back(axis, stride.range().high < 0 ? -stride : stride);
    }
    for (const auto& [outer, large] : strides) {
      for (const auto& [inner, small] : strides) {
        // A tie goes to a store: scattered writes cost more than scattered reads.
        if (outer != inner && sizes.isLess(small, large)) {
          outerVotes[outer][inner] += access.bytes + (access.isStore ? 1 : 0);
        }
      }
    }
  }
  std::vector<int> left;
  for (int axis = 0; axis < rank; ++axis) {
    if (flat.axes[axis] != 0) left.push_back(axis);
  }
  std::vector<int> order;
  while (!left.empty()) {
    const auto outermost = std::ranges::min_element(left, {}, [&](int axis) {
      return std::ranges::count_if(
          left, [&](int other) { return outerVotes[other][axis] > outerVotes[axis][other]; });
    });
    order.push_back(*outermost);
    left.erase(outermost);
  }
  return order;
}

// Threads along an axis of a few coordinates that only small tensors have, as in the backward of
// pairwise distances, would all load the same element of the large ones.
bool isPoorInnermost(const FlatFusion& flat, int axis) {
  constexpr int64_t kFewCoordinates = 4;
  if (flat.extent(axis).range().high > kFewCoordinates) return false;
  int64_t with = 0;
  int64_t without = 0;
  for (const Access& access : flat.accesses())
    ((access.axes & only(axis)) != 0 ? with : without) += access.bytes;
  return with < without / 8;
}

bool canJoin(const FlatFusion& flat, int outer, int inner) {
  const AxisSet pair = only(outer) | only(inner);
  const auto whole = [&](AxisSet set) { return (set & pair) == 0 || (set & pair) == pair; };
  const Indices symbols = {flat.axes[outer], flat.axes[inner]};
  const Expr joined = Expr::index("joined", flat.volume(pair));
  const Indices apart = {joined / flat.extent(inner), joined % flat.extent(inner)};
  const auto linear = [&](const Expr& expr) {
    return substitute(expr, symbols, apart) == substitute(expr, symbols, {0, joined});
  };
  return std::ranges::all_of(flat.stores,
                             [&](const FlatStore& store) {
                               const Shape& strides = store.layout.strides;
                               return strides[outer] == strides[inner] * flat.extent(inner);
                             }) &&
         std::ranges::all_of(flat.values, [&](const FlatValue& value) {
           return whole(value.axes) && whole(value.reduced) && linear(value.op.expr) &&
                  linear(value.op.condition);
         });
}

}  // namespace

std::vector<int> members(AxisSet set) {
  std::vector<int> axes;
  for (int axis = 0; set >= only(axis); ++axis) {
    if ((set & only(axis)) != 0) axes.push_back(axis);
  }
  return axes;
}

bool inSameRows(const Expr& first, const Expr& second, const Expr& innermostAxis) {
  if (!dependsOn(first, innermostAxis) || !dependsOn(second, innermostAxis)) return first == second;
  const Expr gap = substitute(first - second, {innermostAxis}, {0});
  // x[::2] and x[1::2] have no element in common.
  const Expr step =
      substitute(first, {innermostAxis}, {1}) - substitute(first, {innermostAxis}, {0});
  const int64_t stride = step.isConstant() ? std::max<int64_t>(std::abs(step.constant()), 1) : 1;
  return gap.isConstant() && gap.constant() % stride == 0 &&
         std::abs(gap.constant()) <= innermostAxis.limit().value_or(1).range().low - 1;
}

AxisSet FlatStore::axes() const {
  AxisSet set = 0;
  for (int i = 0; i < count(layout.strides); ++i) {
    if (layout.strides[i] != 0) set |= only(i);
  }
  return set;
}

Expr FlatFusion::volume(AxisSet set) const {
  Expr result = 1;
  for (const int axis : members(set)) result = result * extent(axis);
  return result;
}

AxisSet FlatFusion::axesOf(const Expr& expr) const {
  AxisSet set = 0;
  for (int i = 0; i < count(axes); ++i) {
    if (dependsOn(expr, axes[i])) set |= only(i);
  }
  return set;
}

Expr FlatFusion::stride(const Expr& address, int axis) const {
  Indices others;
  visit(address, [&](const Expr& part) {
    if (part.limit() && part != axes[axis]) others.push_back(part);
  });
  const Expr line = substitute(address, others, Indices(others.size(), 0));
  return substitute(line, {axes[axis]}, {1}) - substitute(line, {axes[axis]}, {0});
}

std::vector<Access> FlatFusion::accesses() const {
  std::vector<Access> result;
  const auto add = [&](Access access) {
    const Buffer& buffer = source->buffers[access.buffer];
    // A gather moves what it reads, but any other access no more than its buffer holds.
    int64_t elements = estimate(access.axes);
    if (values[access.value].op.kind == OpKind::Read && !access.isStore) {
      elements = std::min(elements, source->sizes.atMost(product(buffer.sizes)));
    }
    access.bytes = elements * byteSize(buffer.type);
    result.push_back(std::move(access));
  };
  for (int i = 0; i < count(values); ++i) {
    const FlatValue& value = values[i];
    if (value.op.kind != OpKind::Read) continue;
    add({.buffer = value.buffer, .value = i, .address = value.op.expr, .axes = value.axes});
  }
  for (const FlatStore& store : stores) {
    add({.buffer = store.layout.buffer,
         .value = store.value,
         .isStore = true,
         .address = addressOf(store.layout, axes),
         .axes = store.axes()});
  }
  return result;
}

bool FlatFusion::isPlain(const Access& access) const {
  const FlatValue& value = values[access.value];
  return access.axes == allAxes() && value.axes == allAxes() &&
         (access.isStore || (value.operands.empty() && value.op.condition == 1));
}

std::vector<bool> FlatFusion::neededBy(std::span<const FlatStore> some) const {
  std::vector<bool> needed(values.size());
  for (const FlatStore& store : some) needed[store.value] = true;
  for (int i = count(values) - 1; i >= 0; --i) {
    for (const int operand : values[i].operands) needed[operand] = needed[operand] || needed[i];
  }
  return needed;
}

std::vector<bool> FlatFusion::computedFrom(const std::function<bool(int value)>& isSource) const {
  std::vector<bool> computed(values.size());
  for (int i = 0; i < count(values); ++i) {
    computed[i] = isSource(i) || std::ranges::any_of(values[i].operands, [&](int operand) -> bool {
                    return computed[operand];
                  });
  }
  return computed;
}

void FlatFusion::prune() {
  const std::vector<bool> needed = neededBy(stores);
  std::vector<int> renumbered(values.size());
  std::vector<FlatValue> kept;
  for (int i = 0; i < count(values); ++i) {
    if (!needed[i]) continue;
    renumbered[i] = count(kept);
    kept.push_back(std::move(values[i]));
    for (int& operand : kept.back().operands) operand = renumbered[operand];
  }
  values = std::move(kept);
  for (FlatStore& store : stores) store.value = renumbered[store.value];
}

void shareDivisors(FlatFusion& flat) {
  if (flat.axes.empty()) return;
  const AxisSet innermost = only(count(flat.axes) - 1);
  AxisSet reduced = 0;
  for (const FlatValue& value : flat.values) reduced |= value.reduced;
  for (FlatValue& value : flat.values) {
    if (value.op.kind != OpKind::Math || value.op.math != Math::Div) continue;
    const FlatValue& divisor = flat.values[value.operands[1]];
    const bool alongRow = (value.axes & ~divisor.axes & innermost) != 0;
    const bool alongColumn = (divisor.axes & innermost) != 0 && (value.axes & reduced) != 0 &&
                             (divisor.axes & reduced) == 0;
    if (computeType(value.type.dtype) == DType::Float && divisor.op.kind != OpKind::Constant &&
        (alongRow || alongColumn)) {
      value.op.math = Math::SharedDiv;
    }
  }
}

void arrangeAxes(FlatFusion& flat) {
  std::vector<int> order = memoryOrder(flat);
  if (order.size() > 1 && isPoorInnermost(flat, order.back()))
    std::swap(order.back(), order[order.size() - 2]);
  Indices axes;
  Indices values(flat.axes.size(), 0);
  std::vector<int> to(flat.axes.size());
  Expr extent = 1;
  for (int i = 0; i < count(order); ++i) {
    const int axis = order[i];
    to[axis] = count(axes);
    extent = extent * flat.extent(axis);
    if (i + 1 < count(order) && canJoin(flat, axis, order[i + 1])) continue;
    // The innermost of a run carries the index of the whole run.
    axes.push_back(values[axis] = Expr::index(str("axis", axes.size()), extent));
    extent = 1;
  }
  rename(flat, axes, values, to);
}

std::string toString(const FlatFusion& flat) {
  std::string text =
      str("axes ",
          join(flat.axes, ", ",
               [](const Expr& axis) { return str(axis, " < ", axis.limit().value_or(1)); }),
          "\n");
  for (int i = 0; i < count(flat.values); ++i) {
    const FlatValue& value = flat.values[i];
    text += str("v", i, ": ", toString(value.type), " = ", toString(value.op), "(",
                join(value.operands, ", ", [](int operand) { return str("v", operand); }), ")");
    if (value.buffer >= 0) text += str(" from buffer ", value.buffer);
    if (value.reduced != 0) text += str(" over [", join(members(value.reduced)), "]");
    text += "\n";
  }
  for (const FlatStore& store : flat.stores) {
    text += str("store v", store.value, " in buffer ", store.layout.buffer, " at ",
                addressOf(store.layout, flat.axes), "\n");
  }
  return text;
}

}  // namespace fuser
