// One block walks a vector: [threads, steps, unroll, vector].
//
// This is the schedule of a list's kernels, whose blocks each get a piece of some tensor. It asks
// nothing about sizes, so one kernel serves every length. For that reason it is not among the
// schedulers that `propose` asks.
#pragma once

#include "scheduler/scheduler.h"

namespace fuser {

// The fusion has at most one axis, and nothing that lies along it waits for a reduction.
ScheduledKernel scheduleInOneBlock(const FlatFusion& flat, const Device& device);

}  // namespace fuser
