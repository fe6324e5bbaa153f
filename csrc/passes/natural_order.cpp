#include <numeric>

#include "passes/passes.h"
#include "support/containers.h"

namespace fuser {
namespace {

// Strides that the tensor would have if it were stored like its operands. 0 is no opinion.
Shape naturalStrides(const Tensor& tensor, const std::vector<Shape>& known) {
  if (tensor.op.kind == OpKind::Input) return tensor.layout.strides;
  if (tensor.op.kind == OpKind::Reshape) {
    const auto layout = layoutOfView(tensor, {.strides = known[tensor.operands[0]->number]});
    return layout ? layout->strides : denseStrides(tensor.shape());
  }
  // The operand that has an opinion on the most axes decides.
  Shape best(tensor.rank(), 0);
  for (int operand = 0; operand < count(tensor.operands); ++operand) {
    const Tensor& producer = *tensor.operands[operand];
    const std::vector<int> axes = rootAxes(tensor, operand);
    Shape strides(tensor.rank(), 0);
    for (int i = 0; i < count(axes); ++i) {
      const int axis = tensor.op.kind == OpKind::Cat ? i : axes[i];
      if (axis >= 0 && producer.extent(i) != 1) strides[axis] = known[producer.number][i];
    }
    if (std::ranges::count(strides, Expr(0)) < std::ranges::count(best, Expr(0))) best = strides;
  }
  return best;
}

}  // namespace

std::vector<std::vector<int>> naturalOrders(const Fusion& fusion) {
  std::vector<Shape> strides(fusion.tensorCount());
  std::vector<std::vector<int>> orders(fusion.tensorCount());
  for (const Tensor* tensor : fusion.sorted()) {
    const Shape& own = strides[tensor->number] = naturalStrides(*tensor, strides);
    std::vector<int>& order = orders[tensor->number];
    order.resize(own.size());
    std::iota(order.begin(), order.end(), 0);
    // Axes without an opinion stay where they are, or were before a permutation.
    const Tensor* source = tensor->operands.empty() ? nullptr : tensor->operands[0];
    if (tensor->op.kind == OpKind::Permute) {
      for (int i = 0; i < count(order); ++i) order[i] = tensor->op.axes[orders[source->number][i]];
    } else if (source && !has(tensor->op.kind, kMoves) && source->shape() == tensor->shape()) {
      order = orders[source->number];
    }
    const auto counts = [&](int axis) {
      return own[axis] != 0 && tensor->logical[axis]->extent != 1;
    };
    for (int i = 0; i < count(order); ++i) {
      for (int j = i + 1; j < count(order) && counts(order[i]); ++j) {
        if (counts(order[j]) && fusion.sizes.isLess(own[order[i]], own[order[j]])) {
          std::swap(order[i], order[j]);
        }
      }
    }
  }
  return orders;
}

}  // namespace fuser
