#include "ir/ops.h"
#include "passes/passes.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kLargestWindow = 16;
constexpr int64_t kLongestRun = 4;

Tensor* unroll(const Tensor& reduction) {
  std::vector<Tensor*> terms = {reduction.operands[0]};
  for (const int axis : reducedAxes(reduction)) {
    for (Tensor* term : std::exchange(terms, {})) {
      for (int i = 0; i < term->extent(axis).constant(); ++i)
        terms.push_back(slice(term, axis, i, 1));
    }
  }
  const bool sums = reduction.op.reducer == Reducer::Sum;
  // Starting from 0 turns -0 into 0.
  Tensor* result = sums ? constant(reduction.fusion, 0.0, reduction.dtype()) : terms[0];
  for (Tensor* term : terms) result = math(sums ? Math::Add : Math::Maximum, {result, term});
  return result;
}

}  // namespace

void unrollWindows(Fusion& fusion) {
  const std::vector<std::vector<int>> orders = naturalOrders(fusion);
  std::unordered_map<const Tensor*, Tensor*> replacements;
  for (const Tensor* tensor : fusion.sorted()) {
    const Reducer reducer = tensor->op.reducer;
    if (tensor->op.kind != OpKind::Reduce || !isFloating(tensor->dtype()) ||
        (reducer != Reducer::Sum && reducer != Reducer::Max)) {
      continue;
    }
    const auto [size, run] = reducedExtents(*tensor, orders[tensor->number]);
    if (!size.isConstant() || size.constant() > kLargestWindow || run == size || run == 1 ||
        run.constant() > kLongestRun) {
      continue;
    }
    fusion.statement = tensor->statement;
    replacements[tensor] = unroll(*tensor);
  }
  replaceUses(fusion, replacements);
}

}  // namespace fuser
