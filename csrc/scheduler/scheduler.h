// Choosing how a flat fusion runs on the GPU.
//
// A scheduler states a mapping from threads to elements, by transforming, parallelizing, caching
// and inlining tensors. It prints no CUDA, and knows no op by its name.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "flat/flat_fusion.h"
#include "support/device.h"

namespace fuser {

struct ScheduledKernel {
  std::string scheduler;
  std::unique_ptr<Fusion> fusion;
  std::vector<int> buffers;  // for each of the fusion's, the one that it is in the whole program
  int minimumBlocks = 0;     // that should fit on a multiprocessor at once; 0 leaves it open
};

// What `minimumBlocks` becomes if the kernel spills.
constexpr int fewerBlocks(int blocks) { return blocks > 1 ? blocks * 3 / 4 : 1; }

// A scheduler's offer. Making one is cheap; nothing is scheduled until it is taken.
struct Proposal {
  // The time it should take, in bytes: as long as a plain copy needs to move that many.
  double cost = 0;
  // One kernel, or more where the first leaves partial results.
  std::function<std::vector<ScheduledKernel>(const FlatFusion&)> schedule;
};

enum class SecondKernel : uint8_t { Allowed, Forbidden };

// Throws a Refusal if no scheduler accepts the fusion. One always accepts a single reduction whose
// result is not broadcast back over what it reduced, and anything without a reduction.
Proposal propose(const FlatFusion& flat, const Device& device,
                 SecondKernel second = SecondKernel::Allowed);

// ---- The schedulers, one a file

struct Reductions;

Proposal proposePointwise(const FlatFusion& flat, const Device& device);
std::optional<Proposal> proposeTranspose(const FlatFusion& flat, const Device& device);
// Reductions along the axis that is innermost in memory.
Proposal proposeRows(const FlatFusion& flat, const Reductions& reductions, const Device& device,
                     SecondKernel second);
// Reductions across it.
Proposal proposeColumns(const FlatFusion& flat, const Reductions& reductions, const Device& device,
                        SecondKernel second);
// Both in one pass, as the backward of a norm needs.
Proposal proposeRowsAndColumns(const FlatFusion& flat, const Reductions& reductions,
                               const Device& device);
// A transposing copy of what a reduction would read across its order in memory, and then the rest.
std::optional<Proposal> proposeTransposeThenReduce(const FlatFusion& flat, const Device& device);
// For proposeRows' reductions: some of the axes in one kernel, and the rest in another.
std::optional<Proposal> proposeSplitReduction(const FlatFusion& flat, const Reductions& reductions,
                                              const Device& device);

}  // namespace fuser
