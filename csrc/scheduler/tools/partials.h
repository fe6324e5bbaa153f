// Work that one kernel begins and a second one finishes.
#pragma once

#include <vector>

#include "scheduler/tools/canvas.h"

namespace fuser {

// Blocks never wait for each other. Where `parts` of them share the reductions over `axes`, the
// first kernel stores each one's share, and the second combines them in a fixed order and goes on.
struct TwoKernels {
  FlatFusion first;
  FlatFusion second;
};
TwoKernels splitAtPartials(const FlatFusion& flat, AxisSet axes, int64_t parts);
// The same for reductions over `axes` and others: the first kernel reduces `axes` alone.
TwoKernels splitAtAxes(const FlatFusion& flat, AxisSet axes);
// The first kernel copies these loads, which have every axis, into the order of the axes.
TwoKernels splitAtLoads(const FlatFusion& flat, const std::vector<int>& loads);
// Empty if no scheduler accepts one of them.
std::optional<Proposal> proposeBoth(TwoKernels kernels, const Device& device);
// Spreads the new axis of the partial stores over the blocks of `part`, a loop of the reference.
void placePartials(const Canvas& canvas, const Reference& loops, const Id* part);

// Runs `first` on the fusion, or on its first half followed by whatever suits the second.
std::vector<ScheduledKernel> scheduleWithPartials(
    const FlatFusion& flat, AxisSet axes, int64_t parts, const Device& device,
    const std::function<ScheduledKernel(const FlatFusion&)>& first);
// The bytes of one block's partial results for every kept element.
double partialBytes(const FlatFusion& flat, AxisSet axes);

}  // namespace fuser
