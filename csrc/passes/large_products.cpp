#include "passes/passes.h"

namespace fuser {

void markLargeProducts(Fusion& fusion, const Device& device) {
  constexpr int64_t kMostTokens = 32;
  constexpr int64_t kLongestSide = int64_t{1} << 22;  // a tile's row and column have 16 bits each
  if (!device.hasWgmma()) return;
  Sizes& sizes = fusion.sizes;
  for (Tensor* tensor : fusion.sorted()) {
    Op& op = tensor->op;
    if (op.contraction != Contraction::Product || byteSize(op.source) != 2 || tensor->rank() != 3)
      continue;
    const Expr m = tensor->logical[0]->extent;
    const Expr n = tensor->logical[1]->extent;
    const Expr k = tensor->logical[2]->extent;
    if (sizes.holds(both(less(kMostTokens, m), less(kMostTokens, n))) &&
        sizes.holds(
            both(less(m, kLongestSide), both(less(n, kLongestSide), less(k, kLongestSide)))))
      op.contraction = Contraction::Matmul;
  }
}

}  // namespace fuser
