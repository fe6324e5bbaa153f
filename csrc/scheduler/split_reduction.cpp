// A reduction over several axes as two kernels: one over some of the axes, and one over the rest.
//
// The sum of a loss over all rows and columns can then stay beside the softmax of each row. And
// batch norm over 7 x 7 images sums over the batch first, as columns, rather than over short runs.
#include <algorithm>

#include "scheduler/tools/partials.h"
#include "scheduler/tools/reductions.h"

namespace fuser {
namespace {

// The axes of the first kernel, or none.
AxisSet firstAxes(const FlatFusion& flat, const Reductions& reductions) {
  if (reductions.nested == 0) {
    return reductions.broadcastBack ? 0 : reductions.main & ~reductions.innermostRun(flat);
  }
  const auto reducesBoth = [&](const FlatValue& value) {
    return value.reduced == (reductions.main | reductions.nested);
  };
  const bool isFinal = (reductions.broadcastBack & reductions.nested) == 0;
  return isFinal && std::ranges::any_of(flat.values, reducesBoth) ? reductions.main : 0;
}

}  // namespace

std::optional<Proposal> proposeSplitReduction(const FlatFusion& flat, const Device& device,
                                              SecondKernel second) {
  const Reductions reductions = analyzeReductions(flat);
  if (reductions.kind != Reductions::Kind::Rows || second == SecondKernel::Forbidden)
    return std::nullopt;
  const AxisSet axes = firstAxes(flat, reductions);
  if (axes == 0) return std::nullopt;
  return proposeBoth(splitAtAxes(flat, axes), device,
                     "the kernel before it reduces some of the axes, and it reduces the rest");
}

}  // namespace fuser
