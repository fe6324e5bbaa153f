// A tensor's post-dominators are those that every path from it to a store goes through.
#pragma once

#include <vector>

#include "ir/fusion.h"

namespace fuser {

class PostDominators {
 public:
  explicit PostDominators(const Fusion& fusion);

  // The nearest. Null if the tensor is stored itself, or if its paths never all meet.
  const Tensor* parent(const Tensor& tensor) const { return node(&tensor).parent; }
  // How many it has, counting itself.
  int depth(const Tensor& tensor) const { return node(&tensor).depth; }

 private:
  struct Node {
    const Tensor* parent = nullptr;
    const Tensor* jump = nullptr;  // further up, so that any ancestor is O(log n) steps away
    int depth = 0;
  };

  // Null stands for the root, which lies behind all stores.
  const Node& node(const Tensor* tensor) const {
    return tensor == nullptr ? nodes_.back() : nodes_[tensor->number];
  }
  const Tensor* meet(const Tensor* a, const Tensor* b) const;

  std::vector<Node> nodes_;
};

}  // namespace fuser
