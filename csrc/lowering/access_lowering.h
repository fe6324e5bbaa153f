// Where each tensor lives, and which of its elements each read and write touches.
#pragma once

#include <unordered_set>

#include "id_model/indexer.h"
#include "lowering/kernel_ir.h"

namespace fuser {

class AccessLowering {
 public:
  // Fills in the kernel's allocations.
  AccessLowering(const LoopPromotion& promotion, Indexer& indexer, KernelIr& kernel);

  // The statements that compute one element. `predicate` stands in for the tensor's inline
  // predicate.
  std::vector<Statement> assign(const Tensor& tensor, const Expr& predicate);

  // Whether some thread reads from this shared tensor what another wrote. Known once its consumers
  // have been assigned.
  bool crossesThreads(const Tensor& tensor) const { return crossing_.contains(&tensor); }
  // The reduced, scanned or sorted axes that are spread over threads.
  ThreadGroup groupOf(const Tensor& reduction) const;

 private:
  struct Storage {
    Domain axes;  // that index it
    int64_t elements = 1;
  };

  Storage storageOf(const Tensor& tensor) const;
  TensorIndex target(const Tensor& tensor, const Expr& predicate, const Indices& symbolValues);
  TensorIndex read(const Tensor& consumer, const Tensor& producer, const Indices& logical,
                   const Expr& condition);
  void requireReachable(const Tensor& consumer, const Tensor& producer, const Indices& logical);
  Expr flatIndex(const Tensor& tensor, const std::vector<std::optional<Expr>>& indices) const;
  // Holds in one of the threads or blocks that compute the same element.
  Expr isFirstCopy(const Tensor& tensor) const;

  const LoopPromotion& promotion_;
  Indexer& indexer_;
  std::unordered_map<const Tensor*, Storage> storage_;
  std::unordered_set<const Tensor*> crossing_;
  int gathers_ = 0;
};

}  // namespace fuser
