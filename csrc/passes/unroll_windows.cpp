#include <ranges>

#include "ir/ops.h"
#include "passes/passes.h"
#include "support/containers.h"
#include "support/options.h"

namespace fuser {
namespace {

constexpr int64_t kLargestWindow = 16;
constexpr int64_t kLongestRun = 4;
constexpr int64_t kManyPartners = 64;

Tensor* unroll(const Tensor& reduction, Math combine) {
  std::vector<Tensor*> terms = {reduction.operands[0]};
  for (const int axis : reducedAxes(reduction)) {
    for (Tensor* term : std::exchange(terms, {})) {
      for (int i = 0; i < term->extent(axis).constant(); ++i)
        terms.push_back(slice(term, axis, i, 1));
    }
  }
  Tensor* result = terms[0];
  // Starting from 0 turns -0 into 0.
  if (combine == Math::Add)
    result = math(combine, {constant(reduction.fusion, 0.0, reduction.dtype()), result});
  for (Tensor* term : terms | std::views::drop(1)) result = math(combine, {result, term});
  return result;
}

int64_t realAxes(const Tensor& tensor) {
  return tensor.rank() - std::ranges::count(tensor.shape(), 1);
}

// For each tensor, by its number, the most axes of any that is computed from it.
std::vector<int64_t> mostAxesAfter(const std::vector<Tensor*>& sorted, size_t numbers) {
  std::vector<int64_t> most(numbers);
  for (const Tensor* tensor : sorted | std::views::reverse) {
    const int64_t own = std::max(most[tensor->number], realAxes(*tensor));
    for (const Tensor* operand : tensor->operands)
      most[operand->number] = std::max(most[operand->number], own);
  }
  return most;
}

// Whether it is computed from tensors that each lack one of its long axes, as the differences
// between two sets of points are. No load is then shared out by threads that reduce together.
bool isOfAllPairs(const Tensor& whole) {
  std::vector<const Tensor*> pending = {&whole};
  for (int next = 0; next < count(pending); ++next) {
    const Tensor& tensor = *pending[next];
    bool lacksOne = tensor.rank() == 0;
    for (int axis = 0; axis < tensor.rank(); ++axis)
      lacksOne |= tensor.extent(axis) == 1 && whole.extent(axis).range().high > kManyPartners;
    if (lacksOne) continue;
    const bool isPointwise =
        contains(std::array{OpKind::Math, OpKind::Cast, OpKind::Expand}, tensor.op.kind);
    if (!isPointwise || count(pending) > kLargestWindow) return false;
    for (const Tensor* operand : tensor.operands) appendUnique(pending, operand);
  }
  return true;
}

bool isWithin(const Expr& extent, int64_t most) {
  return extent.isConstant() && extent.constant() > 1 && extent.constant() <= most;
}

}  // namespace

void unrollWindows(Fusion& fusion) {
  const std::vector<std::vector<int>> orders = naturalOrders(fusion);
  const std::vector<Tensor*> sorted = fusion.sorted();
  const std::vector<int64_t> axesAfter = mostAxesAfter(sorted, orders.size());
  std::unordered_map<const Tensor*, Tensor*> replacements;
  for (const Tensor* tensor : sorted) {
    const std::optional<Math> combine = info(tensor->op.reducer).combine;
    if (!isPlainReduction(*tensor) || !combine) continue;
    const auto [size, run, span] = reducedExtents(*tensor, orders[tensor->number]);
    const bool isWindow =
        run != size && isWithin(size, kLargestWindow) && isWithin(run, kLongestRun);
    const bool isShort = isWithin(size, kLongestRun) && isWithin(span, kLargestWindow);
    // Each element of a normalization would repeat the work.
    const bool isBroadcastBack = axesAfter[tensor->number] >= realAxes(*tensor->operands[0]);
    const bool pairsUp = !isBroadcastBack && isWithin(size, kLargestWindow) &&
                         optimizationEnabled("unroll_pairs") && isOfAllPairs(*tensor->operands[0]);
    if (!isWindow && !pairsUp && (!isShort || (isBroadcastBack && size != 2))) continue;
    fusion.statement = tensor->statement;
    replacements[tensor] = unroll(*tensor, *combine);
  }
  replaceUses(fusion, replacements);
}

}  // namespace fuser
