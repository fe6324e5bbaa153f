#include "passes/post_dominators.h"

namespace fuser {

PostDominators::PostDominators(const Fusion& fusion) : nodes_(fusion.tensorCount() + 1) {
  const std::vector<std::vector<Tensor*>> consumers = consumersOf(fusion);
  std::vector<bool> stored(fusion.tensorCount());
  for (const Store& store : fusion.stores) stored[store.tensor->number] = true;
  const std::vector<Tensor*> tensors = fusion.sorted();
  for (auto next = tensors.rbegin(); next != tensors.rend(); ++next) {
    const int number = (*next)->number;
    const Tensor* parent = stored[number] ? nullptr : consumers[number][0];
    for (const Tensor* consumer : consumers[number]) parent = meet(parent, consumer);
    // Two jumps of equal length in a row become one, as digits carry in a skew-binary number.
    const Node& above = node(parent);
    const Node& landing = node(above.jump);
    const bool carries = above.depth - landing.depth == landing.depth - node(landing.jump).depth;
    nodes_[number] = {parent, carries ? landing.jump : parent, above.depth + 1};
  }
}

const Tensor* PostDominators::meet(const Tensor* a, const Tensor* b) const {
  if (node(a).depth < node(b).depth) std::swap(a, b);
  while (node(a).depth > node(b).depth) {
    a = node(node(a).jump).depth >= node(b).depth ? node(a).jump : node(a).parent;
  }
  while (a != b) {
    const auto step = node(a).jump != node(b).jump ? &Node::jump : &Node::parent;
    a = node(a).*step;
    b = node(b).*step;
  }
  return a;
}

}  // namespace fuser
