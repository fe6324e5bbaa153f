// A reduction over tensors that lie in memory in different orders, as a channels-last activation
// and its row-major gradient do. Its threads can follow only one order, and would take a whole
// sector for each element of the others. So a transposing kernel first copies those.
#include "scheduler/tools/partials.h"
#include "scheduler/tools/reductions.h"
#include "scheduler/tools/traffic.h"

namespace fuser {

std::optional<Proposal> proposeTransposeThenReduce(const FlatFusion& flat, const Device& device,
                                                   SecondKernel second) {
  if (analyzeReductions(flat).kind == Reductions::Kind::None || second == SecondKernel::Forbidden)
    return std::nullopt;
  const Traffic traffic(flat);
  std::vector<int> loads;
  for (const Access& access : traffic.accesses()) {
    if (!access.isStore() && access.isPlain() && traffic.isScattered(access))
      loads.push_back(access.value);
  }
  if (loads.empty()) return std::nullopt;
  return proposeBoth(
      splitAtLoads(flat, loads), device,
      "its inputs lie in memory in two orders, so the kernel before it transposes some");
}

}  // namespace fuser
