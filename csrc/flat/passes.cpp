#include "flat/passes.h"

#include "flat/overwriting.h"
#include "support/options.h"

namespace fuser {

void runFlatPasses(FlatFusion& flat, const Device& device) {
  const auto run = [&](std::string_view name, const auto& pass) {
    pass(flat);
    verifyIfStrict(flat, name);
  };
  if (optimizationEnabled("merge_branches")) run("mergeBranches", mergeBranches);
  run("arrangeAxes", arrangeAxes);
  if (optimizationEnabled("share_divisors")) run("shareDivisors", shareDivisors);
  requireSafeWrites(flat);
  run("tileForReuse", [&](FlatFusion& same) { tileForReuse(same, device.cacheBytes); });
}

}  // namespace fuser
