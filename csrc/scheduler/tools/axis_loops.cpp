#include "scheduler/tools/axis_loops.h"

#include <ranges>

namespace fuser {

void AxisLoops::add(const Expr& index, Parallel parallel) {
  if (index.isConstant()) return;
  axes_.push_back(indexOf(flat_.axes, index));
  order_.push_back({loops_.merge(only(axes_.back())), parallel});
}

void AxisLoops::add(const std::vector<int>& axes) {
  for (const int axis : axes) add(flat_.axes[axis]);
}

void AxisLoops::apply() {
  loops_.order(order_);
  loops_.applyTo(builder.tensors());
}

void AxisLoops::keepAt(const Tensor& tensor, int depth) {
  if (depth < count(order_)) builder.keepOutside(tensor, loops_, {order_[depth].id});
}

void AxisLoops::takeAtOnce(Tensor& product, int depth) {
  Reference loops(product);
  std::vector<Reference::Axis> order;
  for (Id* id : product.loop | std::views::take(depth)) order.push_back({id, id->parallel});
  order.push_back(
      {loops.merge(Domain(product.loop.begin() + depth, product.loop.end())), Parallel::Vectorize});
  loops.order(order);
}

void AxisLoops::moveTogether(const Access& access, int depth) {
  Tensor& tensor = *builder.tensorOf(access);
  keepAt(tensor, depth);
  std::vector<int> own;
  for (const int axis : axes_ | std::views::drop(depth)) {
    if ((access.axes & only(axis)) != 0) own.push_back(axis);
  }
  Domain adjacent;
  for (Expr span = 1;;) {
    const auto next =
        std::ranges::find(own, span, [&](int axis) { return flat_.stride(access.address, axis); });
    if (next == own.end()) break;
    adjacent.insert(adjacent.begin(), tensor.logical[*next]);
    span = span * flat_.extent(*next);
    own.erase(next);
  }
  if (adjacent.empty()) return;
  std::vector<Reference::Axis> order;
  for (Id* id : tensor.loop | std::views::take(depth)) order.push_back({id, id->parallel});
  for (const int axis : own) order.push_back({tensor.logical[axis]});
  Reference loops(tensor);
  order.push_back({loops.merge(adjacent), Parallel::Vectorize});
  loops.order(order);
}

}  // namespace fuser
