// What the reduction schedulers share: the roles of the axes, the passes over the data, and the
// second kernel that adds up partial results.
#pragma once

#include <vector>

#include "scheduler/tools/canvas.h"

namespace fuser {

struct Reductions {
  AxisSet main = 0;    // reduced first; 0 if nothing is reduced
  AxisSet nested = 0;  // reduced after those, within the same row: group norm's channels
  AxisSet across = 0;  // the rows that column sums run over, where those ride along
  // A result is spread back over axes that it reduced, so the data is needed more than once.
  bool spreadsBack = false;

  // A pass is one sweep over the main axes. A reduction's result is known only in the next.
  int passes = 1;
  std::vector<uint64_t> usedIn;  // for each value that varies along them, the passes that need it
  // The bytes for each element that must live from one pass to a later one, if nothing is
  // recomputed.
  int carriedBytes = 0;

  AxisSet kept(const FlatFusion& flat) const { return flat.allAxes() & ~main & ~nested; }
};

// Throws a Refusal for reductions that fit none of those roles.
Reductions analyzeReductions(const FlatFusion& flat);

// The loads that have every axis, and their bytes for each element: at least 1.
std::vector<int> fullLoads(const FlatFusion& flat);
int64_t fullLoadBytes(const FlatFusion& flat);

// The same fusion, in which each pass computes its own copy of what it needs. Only the loads in
// `held` are shared, through a Copy in each pass if `heldIn` is shared memory. On return `held`
// has their new numbers.
FlatFusion recomputeEachPass(const FlatFusion& flat, const Reductions& reductions,
                             std::vector<int>& held, Memory heldIn);

// Blocks never wait for each other. Where `parts` of them share the reductions over `axes`, the
// first kernel stores each one's share, and the second combines them in a fixed order and goes on.
struct TwoKernels {
  FlatFusion first;
  FlatFusion second;
};
TwoKernels splitAtPartials(const FlatFusion& flat, AxisSet axes, int64_t parts);
// Spreads the new axis of the partial stores over the blocks of `part`, a loop of the reference.
void placePartials(const Canvas& canvas, const Reference& loops, const Id* part);

// Runs `first` on the fusion, or on its first half followed by whatever suits the second.
std::vector<ScheduledKernel> scheduleWithPartials(
    const FlatFusion& flat, AxisSet axes, int64_t parts, const Device& device,
    const std::function<ScheduledKernel(const FlatFusion&)>& first);
// The bytes of one block's partial results for every kept element.
double partialBytes(const FlatFusion& flat, AxisSet axes);

}  // namespace fuser
