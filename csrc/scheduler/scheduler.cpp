#include "scheduler/scheduler.h"

#include "scheduler/tools/reductions.h"
#include "support/containers.h"

namespace fuser {

Proposal propose(const FlatFusion& flat, const Device& device, SecondKernel second) {
  const Reductions reductions = analyzeReductions(flat);
  if (reductions.main == 0) {
    std::optional<Proposal> tiled = proposeTranspose(flat, device);
    return tiled ? *std::move(tiled) : proposePointwise(flat, device);
  }
  if (reductions.across != 0) return proposeRowsAndColumns(flat, reductions, device);
  if ((reductions.main & only(count(flat.axes) - 1)) != 0) {
    return proposeRows(flat, reductions, device, second);
  }
  return proposeColumns(flat, reductions, device, second);
}

}  // namespace fuser
