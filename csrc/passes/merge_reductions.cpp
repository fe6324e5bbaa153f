#include <cmath>

#include "ir/ops.h"
#include "passes/passes.h"
#include "support/containers.h"

namespace fuser {
namespace {

bool is(const Tensor* tensor, Math function) {
  return tensor->op.kind == OpKind::Math && tensor->op.math == function;
}

// The value behind casts that change nothing and behind views that undo each other, such as the
// squeeze and unsqueeze around a reduction without keepdim.
Tensor* underlying(Tensor* tensor) {
  const Shape shape = tensor->shape();
  for (Tensor* next = tensor;; next = next->operands[0]) {
    if (next->shape() == shape && next->type == tensor->type) tensor = next;
    const OpKind kind = next->op.kind;
    const bool transparent =
        kind == OpKind::Copy || kind == OpKind::Squeeze || kind == OpKind::Unsqueeze ||
        (kind == OpKind::Cast && (next->op.optional || isNarrowFloat(next->operands[0]->dtype())));
    if (!transparent) return tensor;
  }
}

// Each use of a 16-bit tensor widens it anew.
bool sameValue(Tensor* a, Tensor* b) {
  a = underlying(a);
  b = underlying(b);
  return a == b || (a->op.kind == OpKind::Cast && a->op == b->op && a->operands == b->operands &&
                    a->type == b->type);
}

bool reduces(const Tensor* tensor, Reducer reducer, Tensor* operand, const std::vector<int>& axes) {
  return isPlainReduction(*tensor) && tensor->op.reducer == reducer &&
         sameValue(tensor->operands[0], operand) && reducedAxes(*tensor) == axes;
}

bool hasValue(const Tensor* tensor, const Expr& size) {
  while (tensor->op.kind == OpKind::Cast && !isNarrowFloat(tensor->dtype()))
    tensor = tensor->operands[0];
  if (tensor->op.kind == OpKind::Iota) return tensor->op.expr == size;
  return tensor->op.kind == OpKind::Constant && size.isConstant() &&
         toDouble(tensor->op.value) == static_cast<double>(size.constant());
}

using Replacements = std::unordered_map<const Tensor*, Tensor*>;

// sum(exp(x - max(x)))
void mergeSoftmax(Tensor* sum, Tensor* summed, const std::vector<int>& axes,
                  Replacements& replacements) {
  if (!is(summed, Math::Exp) && !is(summed, Math::FastExp)) return;
  const Tensor* shifted = underlying(summed->operands[0]);
  if (!is(shifted, Math::Sub)) return;
  Tensor* x = shifted->operands[0];
  Tensor* max = underlying(shifted->operands[1]);
  if (!reduces(max, Reducer::Max, x, axes)) return;

  Tensor* pair = reduce(Reducer::MaxSum, x, axes);
  const auto number = [&](double value) { return constant(x->fusion, value, x->dtype()); };
  // A row of -inf leaves a finite maximum and a sum of 0. Two passes give -inf and NaN.
  Tensor* empty = math(Math::Equal, {field(pair, 1), number(0)});
  Tensor* largest = math(Math::Where, {empty, number(-INFINITY), field(pair, 0)});
  replacements[max] = largest;
  replacements[sum] = math(Math::Add, {field(pair, 1), math(Math::Sub, {largest, largest})});
}

// sum((x - sum(x) / n)^2)
void mergeVariance(Tensor* sum, Tensor* summed, const std::vector<int>& axes, const Expr& size,
                   Replacements& replacements) {
  if (!is(summed, Math::Mul) || !sameValue(summed->operands[0], summed->operands[1])) return;
  const Tensor* deviation = underlying(summed->operands[0]);
  if (!is(deviation, Math::Sub)) return;
  Tensor* x = deviation->operands[0];
  Tensor* mean = underlying(deviation->operands[1]);
  if (!is(mean, Math::Div) || !hasValue(mean->operands[1], size) ||
      !reduces(underlying(mean->operands[0]), Reducer::Sum, x, axes)) {
    return;
  }
  Tensor* moments = reduce(Reducer::Moments, x, axes);
  replacements[mean] = field(moments, 0);
  replacements[sum] = field(moments, 1);
}

}  // namespace

void mergeReductions(Fusion& fusion, const Device& device) {
  const std::vector<std::vector<int>> orders = naturalOrders(fusion);
  Replacements replacements;
  std::vector<bool> followsMatmul(fusion.tensorCount());  // whose blocks have no whole rows
  for (Tensor* sum : fusion.sorted()) {
    followsMatmul[sum->number] =
        sum->op.contraction == Contraction::Matmul ||
        std::ranges::any_of(
            sum->operands, [&](const Tensor* each) -> bool { return followsMatmul[each->number]; });
    if (!isPlainReduction(*sum) || sum->op.reducer != Reducer::Sum) continue;
    const std::vector<int>& order = orders[sum->number];
    const bool fits = fitsInBlock(*sum, order, device);  // then two passes cost less arithmetic
    const std::vector<int> axes = reducedAxes(*sum);
    fusion.statement = sum->statement;
    Tensor* summed = underlying(sum->operands[0]);
    if (!fits || followsMatmul[sum->number]) mergeSoftmax(sum, summed, axes, replacements);
    if (!fits) mergeVariance(sum, summed, axes, reducedExtents(*sum, order).size, replacements);
  }
  replaceUses(fusion, replacements);
}

}  // namespace fuser
