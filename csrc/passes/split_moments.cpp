// Two passes cost less arithmetic than Welford's one, but their mean is rounded. For 4,190 copies
// of 1234.567 it is a few units off in the last place, and a norm scales that up to about 0.1. So
// the second pass also sums the deviations d = x - estimate, and corrects both results:
//
//   mean = estimate + sum(d) / n      squares = sum(d * d) - sum(d) * sum(d) / n
#include <array>

#include "ir/ops.h"
#include "passes/passes.h"
#include "support/options.h"

namespace fuser {
namespace {

// Whether the sum of that many copies of any one element is exact. It is for a row of bfloat16,
// which has 8 of float32's 24 bits.
bool sumsCopiesExactly(const Tensor* x, const Expr& copies) {
  const auto keepsValue = [](const Tensor* tensor) {
    if (tensor->op.kind != OpKind::Cast) return isView(tensor->op.kind);
    return tensor->op.optional || computeType(tensor->operands[0]->dtype()) == tensor->dtype();
  };
  while (keepsValue(x)) x = x->operands[0];
  const bool isRounded = x->op.kind == OpKind::Input || x->op.kind == OpKind::Cast;
  if (!isRounded || !isNarrowFloat(x->dtype())) return copies.range().high <= 2;
  const int spareBits = info(DType::Float).digits - info(x->dtype()).digits;
  return !x->fusion.sizes.isLess(int64_t{1} << spareBits, copies);
}

// The mean, and the sum of squared deviations from it.
std::array<Tensor*, 2> inTwoPasses(const Tensor& moments, const Expr& size) {
  Tensor* x = moments.operands[0];
  Fusion& fusion = x->fusion;
  const auto sum = [&](Tensor* terms) { return reduce(Reducer::Sum, terms, reducedAxes(moments)); };
  Tensor* n = size.isConstant() ? constant(fusion, size.constant(), x->dtype())
                                : cast(sizeValue(fusion, size), x->dtype());
  Tensor* estimate = math(Math::Div, {sum(x), n});
  Tensor* deviation = math(Math::Sub, {x, estimate});
  Tensor* squares = sum(math(Math::Mul, {deviation, deviation}));
  if (sumsCopiesExactly(x, size)) return {estimate, squares};

  Tensor* excess = sum(deviation);
  Tensor* shift = math(Math::Div, {excess, n});
  // An infinite element makes the shift NaN, and the mean should stay infinite.
  Tensor* mean = math(Math::Where, {math(Math::Equal, {shift, shift}),
                                    math(Math::Add, {estimate, shift}), estimate});
  Tensor* corrected = math(Math::Fma, {math(Math::Neg, {excess}), shift, squares});
  return {mean, math(Math::Maximum, {corrected, constant(fusion, 0.0, x->dtype())})};
}

}  // namespace

void splitMoments(Fusion& fusion, const Device& device) {
  const std::vector<std::vector<int>> orders = naturalOrders(fusion);
  const std::vector<std::vector<Tensor*>> consumers = consumersOf(fusion);
  std::unordered_map<const Tensor*, Tensor*> replacements;
  for (const Tensor* moments : fusion.sorted()) {
    if (moments->op.kind != OpKind::Reduce || moments->op.reducer != Reducer::Moments) continue;
    const std::vector<int>& order = orders[moments->number];
    if (optimizationEnabled("merge_reductions") && !fitsInBlock(*moments, order, device)) continue;
    fusion.statement = moments->statement;
    const std::array<Tensor*, 2> fields =
        inTwoPasses(*moments, reducedExtents(*moments, order).size);
    for (const Tensor* reader : consumers[moments->number])
      replacements[reader] = fields.at(reader->op.position);
  }
  replaceUses(fusion, replacements);
}

}  // namespace fuser
