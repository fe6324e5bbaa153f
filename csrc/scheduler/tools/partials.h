// Work that one kernel begins and a second one finishes.
#pragma once

#include <vector>

#include "scheduler/tools/schedule_builder.h"

namespace fuser {

struct TwoKernels {
  FlatFusion first;
  FlatFusion second;
};

// Blocks never wait for each other. Where the reductions over `axes` are split among
// `splitFactor` of them, the first kernel stores each one's partial result, and the second combines
// them in a fixed order and goes on.
TwoKernels splitAtPartials(const FlatFusion& flat, AxisSet axes, int64_t splitFactor);
// The same with any number of partial results. The first kernel's stores have room for them all,
// but its scheduler must add each one's place to the address.
TwoKernels splitInGroups(const FlatFusion& flat, AxisSet axes, const Expr& groups);
// The same for reductions over `axes` and others: the first kernel reduces `axes` alone.
TwoKernels splitAtAxes(const FlatFusion& flat, AxisSet axes);
// The first kernel copies these loads, which have every axis, into the order of the axes.
TwoKernels splitAtLoads(const FlatFusion& flat, const std::vector<int>& loads);
// A store of the value to a new temporary, which has room for that many copies of it.
FlatStore storeToScratch(const FlatFusion& flat, int index, const Expr& copies = 1);
FlatValue loadOf(const FlatStore& store, Type type);

// `reason` is why the second are kernels of their own.
ScheduledKernels inSequence(ScheduledKernels first, ScheduledKernels second, const char* reason);
constexpr const char* kPartialsReason =
    "blocks never wait for each other, so it adds up their partial results";

// Empty if no scheduler accepts one of them. `reason` is why each but the first is a kernel of its
// own, for explain.
std::optional<Proposal> proposeAll(std::vector<FlatFusion> kernels, const Device& device,
                                   const char* reason, SecondKernel more = SecondKernel::Allowed);
std::optional<Proposal> proposeBoth(TwoKernels kernels, const Device& device, const char* reason);
// Spreads the new axis of the partial stores over the blocks of `partial`, a loop of the reference.
void placePartials(const ScheduleBuilder& builder, const Reference& loops, const Id* partial);

// Runs `first` on the fusion, or on its first half followed by whatever suits the second.
ScheduledKernels scheduleWithPartials(
    const FlatFusion& flat, AxisSet axes, int64_t splitFactor, const Device& device,
    const std::function<ScheduledKernel(const FlatFusion&)>& first);
// The bytes of one block's partial results for every kept element.
double partialBytes(const FlatFusion& flat, AxisSet axes);

}  // namespace fuser
