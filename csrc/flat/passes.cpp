#include "flat/passes.h"

#include "flat/overwriting.h"
#include "support/options.h"

namespace fuser {

void runFlatPasses(FlatFusion& flat, const Device& device) {
  const auto run = [&](std::string_view name, const auto& pass) {
    pass(flat);
    verifyIfStrict(flat, name);
  };
  const bool multiplies = !flat.contractions(Contraction::Product).empty();
  const bool attends = !flat.contractions(Contraction::SoftmaxMean).empty();
  if (multiplies && !attends) {
    requireSafeWrites(flat);  // while each buffer has its one store
    run("pairRows", pairRows);
  }
  if (optimizationEnabled("merge_branches")) run("mergeBranches", mergeBranches);
  run("arrangeAxes", arrangeAxes);
  if (optimizationEnabled("share_divisors")) run("shareDivisors", shareDivisors);
  if (!multiplies || attends) requireSafeWrites(flat);
  if (multiplies || attends || !flat.contractions(Contraction::Matmul).empty()) return;
  run("tileForReuse", [&](FlatFusion& same) { tileForReuse(same, device.cacheBytes); });
}

}  // namespace fuser
