// Reductions and scans along the axis next to a very short innermost one, such as a colour's.
//
// Threads side by side along three columns would each load a word in twelve, and repeat all that
// does not depend on the column. Here one thread takes all of the short axis, as separate values,
// and what is left is a kernel of rows.
#include <algorithm>

#include "flat/passes.h"
#include "flat/value_builder.h"
#include "scheduler/scheduler.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kLongestShortAxis = 4;
constexpr int64_t kShortestRow = 32;

FlatFusion unrollInnermost(const FlatFusion& old) {
  const int axis = count(old.axes) - 1;
  FlatFusion flat{.source = old.source, .axes = old.axes};
  ValueBuilder builder(flat);
  for (int64_t position = 0; position < old.extent(axis).constant(); ++position) {
    const auto fix = [&](Expr& expr) { expr = substitute(expr, {old.axes[axis]}, {position}); };
    std::vector<int> renumbered;
    for (FlatValue value : old.values) {
      for (int& operand : value.operands) operand = renumbered[operand];
      fix(value.op.expr);
      fix(value.op.condition);
      value.axes &= ~only(axis);
      builder.statement = value.statement;
      renumbered.push_back(builder.add(std::move(value)));
    }
    for (FlatStore store : old.stores) {
      if (position > 0 && (store.axes & only(axis)) == 0) continue;
      store.renumber([&](int i) { return renumbered[i]; });
      fix(store.address);
      fix(store.mask);
      store.axes &= ~only(axis);
      flat.stores.push_back(std::move(store));
    }
  }
  flat.axes.pop_back();
  return flat;
}

}  // namespace

std::optional<Proposal> proposeShortAxis(const FlatFusion& flat, const Device& device,
                                         SecondKernel second) {
  const int axis = count(flat.axes) - 1;
  if (axis < 1 || flat.reducedAxes() != only(axis - 1) || !flat.extent(axis).isConstant() ||
      flat.extent(axis).constant() > kLongestShortAxis ||
      flat.estimate(only(axis - 1)) < kShortestRow) {
    return std::nullopt;
  }
  const auto rows = std::make_shared<FlatFusion>(unrollInnermost(flat));
  const Proposal proposal = propose(*rows, device, second);
  return Proposal{proposal.cost, [=](const FlatFusion&) { return proposal.schedule(*rows); }};
}

}  // namespace fuser
