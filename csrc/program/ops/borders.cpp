// Padding that takes its margins from the tensor itself: reflected, replicated or circular.
#include "program/ops/movement.h"

namespace fuser {
namespace {

// The index within [0, extent) that stands in for one outside.
Expr standIn(const Expr& index, const Expr& extent, const std::string& mode) {
  const Expr last = extent - 1;
  if (mode == "replicate") return minimum(maximum(index, 0), last);
  if (mode == "circular") return index + extent * (less(index, 0) - less(last, index));
  return index - minimum(index, 0) * 2 - maximum(index - last, 0) * 2;
}

Tensor* padAxis(Tensor* tensor, int axis, Expr before, Expr after, const std::string& mode) {
  Sizes& sizes = tensor->fusion.sizes;
  if (mode == "circular") {  // it wraps around what is left after cropping
    tensor = pad(tensor, axis, minimum(before, 0), minimum(after, 0), false);
    before = maximum(before, 0);
    after = maximum(after, 0);
  }
  const Expr extent = tensor->extent(axis);
  const Expr widest = mode == "reflect" ? extent - 1 : extent;
  FUSER_SUPPORTED(
      !isEmpty(tensor) && sizes.isLess(0, extent + before + after) &&
          (mode == "replicate" || sizes.holds(lessEqual(maximum(before, after), widest))),
      "the padding does not fit the tensor");
  Shape shape = tensor->shape();
  shape[axis] = sizes.extent(extent + before + after);
  Shape line(shape.size() - axis, 1);
  line[0] = shape[axis];
  std::vector<GatherAxis> axes;
  for (const int each : axisRange(0, tensor->rank())) axes.push_back({.axis = each});
  axes[axis] = {.index = iota(tensor->fusion, line, [&](const std::vector<Expr>& at) {
                  return standIn(at[0] - before, extent, mode);
                })};
  return gather(tensor, shape, axes);
}

}  // namespace

void padFromBorders(OpCall& call, const std::string& mode) {
  const ProgramValue self = call.tensor(0);
  const Shape widths = call.integers(1);
  const int padded = count(widths) / 2;
  const int kept = self.rank() - padded;
  FUSER_SUPPORTED(mode == "reflect" || mode == "replicate" || mode == "circular",
                  "there is no such mode");
  FUSER_SUPPORTED(
      widths.size() % 2 == 0 && padded >= 1 && padded <= 3 && (kept == 1 || kept == 2) &&
          ((self.dtype() != DType::Bool && !isFloat8(self.dtype())) || mode == "circular"),
      "this mode pads up to three axes of numbers, after one or two others");
  Tensor* result = self.tensor;
  for (int i = 0; i < count(widths); i += 2)
    result = padAxis(result, self.rank() - 1 - i / 2, widths[i], widths[i + 1], mode);
  call.yield(result, self.dtype());
}

}  // namespace fuser
