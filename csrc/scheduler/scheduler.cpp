#include "scheduler/scheduler.h"

#include "scheduler/tools/reductions.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {

Proposal propose(const FlatFusion& flat, const Device& device, SecondKernel second) {
  const Reductions reductions = analyzeReductions(flat);
  if (reductions.main == 0) {
    std::optional<Proposal> tiled = proposeTranspose(flat, device);
    return tiled ? *std::move(tiled) : proposePointwise(flat, device);
  }
  if (reductions.across != 0) return proposeRowsAndColumns(flat, reductions, device);
  if ((reductions.main & only(count(flat.axes) - 1)) == 0)
    return proposeColumns(flat, reductions, device, second);
  const std::optional<Proposal> inTwo =
      second == SecondKernel::Allowed ? proposeStages(flat, reductions, device) : std::nullopt;
  try {
    Proposal whole = proposeRows(flat, reductions, device, second);
    return inTwo && inTwo->cost < whole.cost ? *inTwo : whole;
  } catch (const Refusal&) {
    if (!inTwo) throw;
    return *inTwo;
  }
}

}  // namespace fuser
