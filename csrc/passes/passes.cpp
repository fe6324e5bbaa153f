#include "passes/passes.h"

#include "support/options.h"

namespace fuser {

void runPasses(Fusion& fusion, const Device& device) {
  if (optimizationEnabled("move_repeats")) moveRepeats(fusion);
  if (optimizationEnabled("merge_reductions")) mergeReductions(fusion, device);
  reduceParts(fusion);
  unrollWindows(fusion);
}

std::vector<int> reducedAxes(const Tensor& tensor) {
  std::vector<int> axes;
  for (int i = 0; i < tensor.rank(); ++i) {
    if (tensor.logical[i]->isReduction()) axes.push_back(i);
  }
  return axes;
}

ReducedExtents reducedExtents(const Tensor& reduction, const std::vector<int>& order) {
  ReducedExtents extents;
  for (const int axis : order) {
    const Id& id = *reduction.logical[axis];
    if (id.isReduction())
      extents = {extents.size * id.extent, extents.run * id.extent, extents.span * id.extent};
    if (id.kind == IdKind::Iteration && extents.size != 1)
      extents = {extents.size, 1, extents.span * id.extent};
  }
  return extents;
}

}  // namespace fuser
