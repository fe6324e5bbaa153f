#include "passes/passes.h"

#include "support/options.h"

namespace fuser {

void runPasses(Fusion& fusion, const Device& device) {
  if (optimizationEnabled("move_repeats")) moveRepeats(fusion);
  if (optimizationEnabled("merge_reductions")) mergeReductions(fusion, device);
}

}  // namespace fuser
