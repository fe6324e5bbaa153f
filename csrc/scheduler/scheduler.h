// Choosing how a flat fusion runs on the GPU.
//
// A scheduler states a mapping from threads to elements, by transforming, parallelizing, caching
// and inlining tensors. It prints no CUDA, and knows no op by its name.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "flat/flat_fusion.h"
#include "scheduler/mainloop.h"
#include "support/device.h"

namespace fuser {

struct ScheduledKernel {
  std::string scheduler;
  std::unique_ptr<Fusion> fusion;
  std::vector<int> buffers;  // for each of the fusion's, the one that it is in the whole program
  int minimumBlocks = 0;     // that should fit on a multiprocessor at once; 0 leaves it open
  int bearableSpill = 0;     // bytes that cost less than fewer blocks would
  Expr bytesMoved;
  bool isDependent = false;  // it is part of a chain of dependent launches
  bool startsNextLate = false;
  std::vector<std::string> cuts;  // why it is no part of the kernel before it in its proposal
  std::vector<ScheduledKernel> siblings;  // that run in its launch, each on blocks of its own
  std::optional<Mainloop> mainloop;       // with one, the fusion is its epilogue, for one warp
};

using ScheduledKernels = std::vector<ScheduledKernel>;
ScheduledKernels alone(ScheduledKernel kernel);

// What `minimumBlocks` becomes if the kernel spills.
constexpr int fewerBlocks(int blocks) { return blocks > 1 ? blocks * 3 / 4 : 1; }

// A scheduler's offer. Making one is cheap; nothing is scheduled until it is taken.
struct Proposal {
  // The time it should take, as the bytes that a plain copy would move in that time.
  double cost = 0;
  std::function<ScheduledKernels(const FlatFusion&)> schedule;
  bool isFinal = false;  // no scheduler later in the list is asked
  // Above 0, it is one kernel with blocks of that size along x alone, and may share its launch.
  // Its `schedule` then keeps no reference to the device.
  int siblingThreads = 0;
  bool isPointwise = false;  // one kernel whose threads never meet, which may share its launch too
};

enum class SecondKernel : uint8_t { Allowed, Forbidden };

// Each scheduler is one function of this type in a file of its own, and a line in scheduler.cpp. It
// returns nothing for a fusion that is not of its kind, and throws a Refusal for one that is but
// that it cannot take. Even a proposal that loses leaves its guards behind, so a scheduler tests
// the structure before it asks about sizes.
using Scheduler = std::optional<Proposal>(const FlatFusion& flat, const Device& device,
                                          SecondKernel second);

// The cheapest proposal, and of equal ones the first. Throws a Refusal if no scheduler accepts the
// fusion. One always accepts a single reduction whose result is not broadcast back over what it
// reduced, and anything without a reduction.
Proposal propose(const FlatFusion& flat, const Device& device,
                 SecondKernel second = SecondKernel::Allowed);

}  // namespace fuser
