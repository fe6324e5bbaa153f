#include "scheduler/scheduler.h"

#include "support/error.h"

namespace fuser {

// The schedulers, in the order in which they are asked. The list both declares and collects them.
// clang-format off
#define FUSER_SCHEDULERS     \
  proposeMatmul,             \
  proposeAttention,          \
  proposeProduct,            \
  proposeTranspose,          \
  proposePointwise,          \
  proposeRows,               \
  proposeColumns,            \
  proposeRowsAndColumns,     \
  proposeSort,               \
  proposeSplitReduction,     \
  proposeSplitScan,          \
  proposeShortAxis,          \
  proposeTransposeThenReduce
// clang-format on
Scheduler FUSER_SCHEDULERS;

Proposal propose(const FlatFusion& flat, const Device& device, SecondKernel second) {
  std::optional<Proposal> best;
  std::string refusal;  // the first
  for (Scheduler* scheduler : {FUSER_SCHEDULERS}) {
    try {
      std::optional<Proposal> offer = scheduler(flat, device, second);
      if (!offer) continue;
      const bool isFinal = offer->isFinal;
      if (!best || offer->cost < best->cost) best = std::move(offer);
      if (isFinal) break;
    } catch (const Veto&) {
      throw;
    } catch (const Refusal& error) {
      if (refusal.empty()) refusal = error.what();
    }
  }
  if (!best) throw Refusal(refusal.empty() ? "no scheduler takes such a kernel" : refusal);
  return *std::move(best);
}

ScheduledKernels alone(ScheduledKernel kernel) {
  ScheduledKernels kernels;
  kernels.push_back(std::move(kernel));
  return kernels;
}

}  // namespace fuser
