#include <limits>

#include "ir/indices.h"
#include "ir/ops.h"
#include "passes/passes.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kMostQueries = 8;  // of more, the product needs tensor cores

bool is(const Tensor* tensor, Math function) {
  return tensor->op.kind == OpKind::Math && tensor->op.math == function;
}

bool isConstant(const Tensor* tensor, double value) {
  return tensor->op.kind == OpKind::Constant && toDouble(tensor->op.value) == value;
}

bool reducesRowsOf(const Tensor* tensor, Reducer reducer, const Tensor* operand) {
  return isPlainReduction(*tensor) && tensor->op.reducer == reducer &&
         tensor->operands[0] == operand && reducedAxes(*tensor) == std::vector{tensor->rank() - 1};
}

// Past what rearranges the elements, and at most rounds them.
const Tensor* beforeViews(const Tensor* tensor) {
  const auto keepsElements = [](const Tensor& each) {
    const OpKind kind = each.op.kind;
    if (kind == OpKind::Cast) return isFloating(each.dtype()) && !isFloat8(each.dtype());
    return has(kind, kRearranges);
  };
  while (keepsElements(*tensor)) tensor = tensor->operands[0];
  return tensor;
}

// Whether the rows of `first` are still the rows of its view `last`.
bool keepsRows(const Tensor* first, const Tensor* last) {
  if (!first->fusion.sizes.isEqual(first->shape().back(), last->shape().back())) return false;
  Indices at = indexSymbols(last->shape());
  const Expr column = at.back();
  bool permutes = false;  // as an einsum does
  for (const Tensor* each = last; each != first; each = each->operands[0]) {
    permutes |= each->op.kind == OpKind::Permute;
    at = operandElement(*each, 0, at).indices;
  }
  return !permutes || at.back() == column;
}

// `other`, which has the shape of `first`, arranged as its view `last` is.
Tensor* arrangedLike(Tensor* other, const Tensor* first, const Tensor* last) {
  for (const Tensor* each = last; each != first; each = each->operands[0]) {
    if (each->op.kind != OpKind::Permute) continue;
    std::vector<int> order(each->rank());
    for (int axis = 0; axis < each->rank(); ++axis) order[each->op.axes[axis]] = axis;
    other = permute(arrangedLike(other, first, each->operands[0]), order);
    break;
  }
  return reshape(other, last->shape());
}

// The x of softmax(x, -1), as program/ops/softmax.cpp spells it, or null.
Tensor* logitsOf(const Tensor* shares) {
  if (!is(shares, Math::Mul)) return nullptr;
  const Tensor* values = shares->operands[0];
  const Tensor* scale = shares->operands[1];
  if (!is(values, Math::FastExp) || !is(values->operands[0], Math::Sub) || !is(scale, Math::Div) ||
      !isConstant(scale->operands[0], 1) ||
      !reducesRowsOf(scale->operands[1], Reducer::Sum, values)) {
    return nullptr;
  }
  const std::vector<Tensor*>& shifted = values->operands[0]->operands;
  return reducesRowsOf(shifted[1], Reducer::Max, shifted[0]) ? shifted[0] : nullptr;
}

// The x of a softmax that gives 0 for a row of -inf, or null.
Tensor* logitsOfSafe(const Tensor* shares) {
  if (!is(shares, Math::Where) || !isConstant(shares->operands[1], 0)) return nullptr;
  Tensor* logits = logitsOf(shares->operands[2]);
  const Tensor* test = shares->operands[0];
  const bool testsRow = logits != nullptr && is(test, Math::Equal) &&
                        reducesRowsOf(test->operands[0], Reducer::Max, logits) &&
                        isConstant(test->operands[1], -std::numeric_limits<double>::infinity());
  return testsRow ? logits : nullptr;
}

}  // namespace

void mergeSoftmaxProducts(Fusion& fusion) {
  std::unordered_map<const Tensor*, Tensor*> replacements;
  for (const Tensor* tensor : fusion.sorted()) {
    if (tensor->op.contraction != Contraction::Product) continue;
    const Shape shape = tensor->operands[0]->shape();
    const Tensor* shares = beforeViews(tensor->operands[0]);
    Tensor* safe = logitsOfSafe(shares);
    Tensor* logits = safe != nullptr ? safe : logitsOf(shares);
    if (logits == nullptr || fusion.sizes.isLess(kMostQueries, shape[count(shape) - 3]) ||
        !keepsRows(shares, tensor->operands[0]))
      continue;
    fusion.statement = shares->statement;
    Tensor* rows = arrangedLike(logits, shares, tensor->operands[0]);
    fusion.statement = tensor->statement;
    replacements[tensor] =
        contract({.contraction = Contraction::SoftmaxMean, .value = safe != nullptr}, rows,
                 tensor->operands[1]);
  }
  replaceUses(fusion, replacements);
}

}  // namespace fuser
