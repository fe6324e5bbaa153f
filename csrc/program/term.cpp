#include "program/term.h"

#include <algorithm>
#include <limits>

#include "support/error.h"

namespace fuser {

Tensor* Term::beside(const Tensor* like) const {
  return tensor_ ? tensor_ : constant(like->fusion, number_, like->dtype());
}

Term compute(Math function, std::initializer_list<Term> operands) {
  const Term* like = std::ranges::find_if(operands, [](const Term& term) { return term.get(); });
  FUSER_ASSERT(like != operands.end(), info(function).name, " of numbers only");
  std::vector<Tensor*> tensors;
  for (const Term& operand : operands) tensors.push_back(operand.beside(like->get()));
  return math(function, std::move(tensors));
}

Term where(Term condition, Term a, Term b) {
  const Tensor* like = a.get() ? a.get() : b.get();
  FUSER_ASSERT(like, "a choice between two numbers has no dtype");
  return math(Math::Where, {condition.get(), a.beside(like), b.beside(like)});
}

Term isInfinite(Term a) { return equals(absolute(a), std::numeric_limits<double>::infinity()); }

Term countOver(Term a, const std::vector<int>& axes) {
  Expr elements = 1;
  for (const int axis : axes) elements = elements * a->extent(axis);
  if (elements.isConstant()) return constant(a->fusion, elements.constant(), a->dtype());
  return cast(sizeValue(a->fusion, elements), a->dtype());
}

Deviations deviationsOver(Term a, const std::vector<int>& axes) {
  if (isEmpty(a.get())) return {meanOver(a, axes), a, sumOver(a, axes)};
  Tensor* moments = reduce(Reducer::Moments, a.get(), axes);
  const Term mean = field(moments, 0);
  return {mean, a - mean, field(moments, 1)};
}

Exponentials exponentialsOver(Term a, const std::vector<int>& axes) {
  const Term maximum = reduce(Reducer::Max, a.get(), axes);
  const Term shifted = a - maximum;
  // Where the fast form loses digits, the term is too small to count beside the largest, 1.
  const Term values = compute(a->dtype() == DType::Float ? Math::FastExp : Math::Exp, {shifted});
  return {maximum, shifted, values, sumOver(values, axes)};
}

std::vector<int> axisRange(int first, int end) {
  std::vector<int> axes;
  for (int axis = first; axis < end; ++axis) axes.push_back(axis);
  return axes;
}

Term indexAlong(Fusion& fusion, const Shape& shape, int axis) {
  Shape line(shape.size(), 1);
  line[axis] = shape[axis];
  return iota(fusion, line, [&](const std::vector<Expr>& indices) { return indices[axis]; });
}

}  // namespace fuser
