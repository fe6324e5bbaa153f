#include "flat/flat_fusion.h"

#include "support/containers.h"

namespace fuser {

std::vector<int> members(AxisSet set) {
  std::vector<int> axes;
  for (; set != 0; set &= set - 1) axes.push_back(std::countr_zero(set));
  return axes;
}

std::vector<int> FlatStore::operands() const {
  std::vector<int> all = {value};
  appendAll(all, indices);
  return all;
}

void FlatStore::renumber(const std::function<int(int)>& numberOf) {
  value = numberOf(value);
  for (int& index : indices) index = numberOf(index);
}

AxisSet FlatFusion::reducedAxes() const {
  AxisSet reduced = 0;
  for (const FlatValue& value : values) reduced |= value.reduced | value.ordered;
  return reduced;
}

bool FlatFusion::has(OpKind kind) const {
  return std::ranges::any_of(values, [&](const FlatValue& value) { return value.op.kind == kind; });
}

std::vector<int> FlatFusion::contractions(Contraction kind) const {
  std::vector<int> found;
  for (int i = 0; i < count(values); ++i) {
    if (values[i].op.contraction == kind) found.push_back(i);
  }
  return found;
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

std::vector<bool> FlatFusion::neededBy(std::span<const FlatStore> some) const {
  std::vector<bool> needed(values.size());
  for (const FlatStore& store : some) {
    for (const int operand : store.operands()) needed[operand] = true;
  }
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
  for (FlatStore& store : stores) store.renumber([&](int i) { return renumbered[i]; });
}

void FlatFusion::replaceAxes(const Indices& newAxes, const Indices& oldAsNew,
                             const std::function<AxisSet(AxisSet)>& carry) {
  const auto replace = [&](Expr& expr) { expr = substitute(expr, axes, oldAsNew); };
  for (FlatValue& value : values) {
    replace(value.op.expr);
    replace(value.op.condition);
    value.axes = carry(value.axes);
    value.reduced = carry(value.reduced);
    value.ordered = carry(value.ordered);
  }
  for (FlatStore& store : stores) {
    replace(store.address);
    replace(store.mask);
    store.axes = carry(store.axes);
  }
  axes = newAxes;
}

}  // namespace fuser
