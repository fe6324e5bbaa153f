#include "passes/passes.h"

#include "support/options.h"

namespace fuser {

void runPasses(Fusion& fusion, const Device& device) {
  if (optimizationEnabled("move_repeats")) moveRepeats(fusion);
  mergeSoftmaxProducts(fusion);
  markLargeProducts(fusion, device);
  splitMoments(fusion, device);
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

bool isPlainReduction(const Tensor& tensor) {
  return tensor.op.kind == OpKind::Reduce && !tensor.contracts();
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

// A block holds a long row, but only short columns, since it must take many side by side.
bool fitsInBlock(const Tensor& reduction, const std::vector<int>& order, const Device& device) {
  constexpr int64_t kShortRun = 128;  // a row made of such runs is reduced as columns first
  Sizes& sizes = reduction.fusion.sizes;
  const auto [size, run, span] = reducedExtents(reduction, order);
  const bool alongRows = run == size || sizes.isLess(kShortRun, run);
  return !sizes.isLess(alongRows ? device.threadsPerBlock * 16 : device.threadsPerBlock / 2, size);
}

}  // namespace fuser
