#include "flat/reindex.h"

#include <ranges>
#include <set>

#include "support/containers.h"
#include "support/text.h"

namespace fuser {

Expr addAxis(FlatFusion& flat, const std::string& name, const Expr& extent) {
  Expr index = Expr::index(name, flat.source->sizes.extent(extent));
  if (!index.isConstant()) flat.axes.push_back(index);
  return index;
}

Expr Reindexer::place(const std::vector<int>& axes, const Expr& index) {
  if (axes.empty()) return less(index, 1);
  Expr rest = index;
  for (const int axis : axes | std::views::drop(1) | std::views::reverse) {
    indices_[axis] = rest % old_.extent(axis);
    rest = rest / old_.extent(axis);
  }
  indices_[axes[0]] = rest;
  return inside(only(axes[0]));
}

Expr Reindexer::inside(AxisSet axes) const {
  Expr condition = 1;
  for (const int axis : members(axes))
    condition = both(condition, inRange(indices_[axis], old_.extent(axis)));
  return condition;
}

AxisSet Reindexer::carry(AxisSet axes) const {
  AxisSet carried = 0;
  for (const int axis : members(axes)) carried |= flat_.axesOf(indices_[axis]);
  return carried;
}

int Reindexer::value(int old) {
  if (copies_[old] < 0) {
    const std::optional<int> own = intercept ? intercept(old) : std::nullopt;
    copies_[old] = own ? *own : copy(old);
  }
  return copies_[old];
}

int Reindexer::copy(int old) {
  const FlatValue& original = old_.values[old];
  if (original.op.kind == OpKind::Math && original.op.math == Math::Where) {
    const Op& test = flat_.values[value(original.operands[0])].op;
    if (test.kind == OpKind::Iota && test.expr.isConstant())
      return value(original.operands[test.expr != 0 ? 1 : 2]);
  }
  FlatValue made = draft(old);
  if (made.op.kind == OpKind::Read && made.op.condition == 0)
    return builder_.constant(false, made.type);
  return add(std::move(made));
}

FlatValue Reindexer::draft(int old) {
  FlatValue made = old_.values[old];
  for (int& operand : made.operands) operand = value(operand);
  made.op.expr = formula(made.op.expr);
  made.op.condition = formula(made.op.condition);
  if (made.op.kind == OpKind::Read || made.op.kind == OpKind::CheckIndex)
    made.op.condition = both(made.op.condition, inside(made.axes));
  made.axes = carry(made.axes);
  made.reduced = carry(made.reduced);
  made.ordered = carry(made.ordered);
  return made;
}

int Reindexer::add(FlatValue value) {
  builder_.statement = value.statement;
  return builder_.add(std::move(value));
}

void Reindexer::store(FlatStore store, const Expr& mask) {
  store.mask = both(both(formula(store.mask), inside(store.axes)), mask);
  if (store.mask == 0) return;
  store.renumber([&](int old) { return value(old); });
  store.address = formula(store.address);
  store.axes = carry(store.axes) | flat_.axesOf(store.mask);
  for (const int operand : store.operands()) store.axes |= flat_.values[operand].axes;
  flat_.stores.push_back(std::move(store));
}

FlatFusion unrollAxis(const FlatFusion& old, int axis) {
  FlatFusion flat{.source = old.source, .axes = old.axes};
  ValueBuilder builder(flat);
  for (int64_t position = 0; position < old.extent(axis).constant(); ++position) {
    Reindexer copies(old, flat, builder);
    copies.place({axis}, position);
    for (int i = 0; i < count(old.values); ++i) copies.value(i);  // in their order
    for (const FlatStore& store : old.stores) {
      if (position == 0 || (store.axes & only(axis)) != 0) copies.store(store);
    }
  }
  flat.prune();
  return flat;
}

FlatFusion shiftAxis(const FlatFusion& old, int axis, int64_t distance) {
  FlatFusion flat{.source = old.source, .axes = old.axes};
  flat.axes[axis] = Expr::index("shifted", old.extent(axis) + distance);
  ValueBuilder builder(flat);
  Reindexer copies(old, flat, builder);
  copies.place({axis}, flat.axes[axis] - distance);
  for (const FlatStore& store : old.stores) copies.store(store);
  flat.prune();
  return flat;
}

std::vector<int> Run::digits() const {
  std::vector<int> all = high;
  appendAll(all, low);
  return all;
}

Run addRun(FlatFusion& flat, const std::string& name, const FlatFusion& old,
           const std::vector<int>& oldAxes, int64_t length, int64_t lowLength,
           const std::vector<int64_t>& places) {
  std::set<int64_t, std::greater<>> starts = {1, lowLength};
  starts.insert(places.begin(), places.end());
  Expr span = 1;
  for (const int axis : oldAxes | std::views::reverse) {
    span = span * old.extent(axis);
    if (span.isConstant() && length % span.constant() == 0) starts.insert(span.constant());
  }
  starts.erase(length);
  Run run;
  for (const int64_t place : starts) {
    (place < lowLength ? run.low : run.high).push_back(count(flat.axes));
    run.index = run.index + place * addAxis(flat, str(name, place), length / place);
    length = place;
  }
  return run;
}

AxisSet setOf(const std::vector<int>& axes) {
  AxisSet set = 0;
  for (const int axis : axes) set |= only(axis);
  return set;
}

}  // namespace fuser
