#include "scheduler/scheduler.h"

#include "scheduler/tools/reductions.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

// `whole` may refuse, if there is another offer.
Proposal cheaper(const std::function<Proposal()>& whole, const std::optional<Proposal>& other) {
  try {
    Proposal offer = whole();
    return other && other->cost < offer.cost ? *other : offer;
  } catch (const Refusal&) {
    if (!other) throw;
    return *other;
  }
}

Proposal proposeReductions(const FlatFusion& flat, const Reductions& reductions,
                           const Device& device, SecondKernel second) {
  if (reductions.across != 0) return proposeRowsAndColumns(flat, reductions, device);
  if ((reductions.main & only(count(flat.axes) - 1)) == 0)
    return proposeColumns(flat, reductions, device, second);
  return cheaper([&] { return proposeRows(flat, reductions, device, second); },
                 second == SecondKernel::Allowed ? proposeSplitReduction(flat, reductions, device)
                                                 : std::nullopt);
}

}  // namespace

Proposal propose(const FlatFusion& flat, const Device& device, SecondKernel second) {
  const Reductions reductions = analyzeReductions(flat);
  if (reductions.main == 0) {
    std::optional<Proposal> tiled = proposeTranspose(flat, device);
    return tiled ? *std::move(tiled) : proposePointwise(flat, device);
  }
  return cheaper(
      [&] { return proposeReductions(flat, reductions, device, second); },
      second == SecondKernel::Allowed ? proposeTransposeThenReduce(flat, device) : std::nullopt);
}

}  // namespace fuser
