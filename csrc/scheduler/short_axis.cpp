// Reductions and scans along the axis next to a very short innermost one, such as a colour's.
//
// Threads side by side along three columns would each load a word in twelve, and repeat all that
// does not depend on the column. Here one thread takes all of the short axis, as separate values,
// and what is left is a kernel of rows.
#include <algorithm>

#include "flat/reindex.h"
#include "scheduler/scheduler.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kLongestShortAxis = 4;
constexpr int64_t kShortestRow = 32;

}  // namespace

std::optional<Proposal> proposeShortAxis(const FlatFusion& flat, const Device& device,
                                         SecondKernel second) {
  const int axis = count(flat.axes) - 1;
  if (axis < 1 || flat.reducedAxes() != only(axis - 1) || !flat.extent(axis).isConstant() ||
      flat.extent(axis).constant() > kLongestShortAxis ||
      flat.estimate(only(axis - 1)) < kShortestRow) {
    return std::nullopt;
  }
  const auto rows = std::make_shared<FlatFusion>(unrollAxis(flat, axis));
  rows->axes.pop_back();
  const Proposal proposal = propose(*rows, device, second);
  return Proposal{proposal.cost, [=](const FlatFusion&) { return proposal.schedule(*rows); }};
}

}  // namespace fuser
