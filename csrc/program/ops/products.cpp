// Matrix products. Any size runs, but only those with few rows or columns run well: the front end
// leaves the others to cuBLAS.
#include "ir/ops.h"
#include "program/op_call.h"

namespace fuser {
namespace {

// Of the operands at `first` and after it, which have that rank. It is not rounded yet.
Term multiply(OpCall& call, int first, int rank) {
  const ProgramValue left = call.tensor(first);
  const ProgramValue right = call.tensor(first + 1);
  const DType dtype = left.dtype();
  FUSER_SUPPORTED(right.dtype() == dtype && dtype != DType::Bool,
                  "it takes two tensors of one dtype, other than bool");
  FUSER_SUPPORTED(left.rank() == rank && right.rank() == rank &&
                      call.sizes.isEqual(left.shape().back(), right.shape()[rank - 2]) &&
                      (rank == 2 || call.sizes.isEqual(left.shape()[0], right.shape()[0])),
                  "the shapes cannot be multiplied");
  std::vector<int> transposed = axisRange(0, rank);
  std::swap(transposed[rank - 2], transposed[rank - 1]);
  // [M, 1, K] and [1, N, K]
  Tensor* a = unsqueeze(call.rounded(left, dtype).get(), {rank - 1});
  Tensor* b = unsqueeze(permute(call.rounded(right, dtype).get(), transposed), {rank - 2});
  if (computeType(dtype) != DType::Float)
    return squeeze(sumOver(Term(a) * b, {rank}).get(), {rank});
  return squeeze(contract({.contraction = Contraction::Product, .source = dtype}, a, b), {rank});
}

void addAndMultiply(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const DType dtype = call.tensor(1).dtype();
  Term result = multiply(call, 1, 2);
  FUSER_SUPPORTED(self.dtype() == dtype && self.rank() <= 2, "the bias is not like the product");
  for (int i = 0; i < self.rank(); ++i) {
    const Expr extent = self.shape()[i];
    FUSER_SUPPORTED(extent == 1 || call.sizes.isEqual(extent, result->extent(2 - self.rank() + i)),
                    "the bias does not broadcast to the product");
  }
  const double beta = toDouble(call.pinned(3));
  const double alpha = toDouble(call.pinned(4));
  const auto scaled = [&](Term term, int position, double factor) {
    if (factor == 1) return term;
    return isFloating(dtype) ? term * factor : term * call.widened(position, dtype);
  };
  result = scaled(result, 4, alpha);
  // With a beta of 0, not even a NaN of the bias counts.
  if (beta != 0) result = result + scaled(call.widened(0, dtype), 3, beta);
  call.yield(result, dtype);
}

}  // namespace

void addProductOps(OpTable& t) {
  t.add("mm", "self, mat2",
        [](OpCall& call) { call.yield(multiply(call, 0, 2), call.tensor(0).dtype()); });
  t.add("bmm", "self, mat2",
        [](OpCall& call) { call.yield(multiply(call, 0, 3), call.tensor(0).dtype()); });
  t.add("addmm", "self, mat1, mat2, beta=1, alpha=1", addAndMultiply);
}

}  // namespace fuser
