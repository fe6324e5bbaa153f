// Formulas on IR tensors, written as C++ expressions.
//
// A number in a formula takes the dtype of the tensor beside it, so `x * 0.5 + 1` serves float32
// and float64 alike. Nothing else is promoted, and nothing is rounded.
#pragma once

#include <initializer_list>
#include <vector>

#include "ir/ops.h"

namespace fuser {

class Term {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  Term(Tensor* tensor) : tensor_(tensor) {}
  Term(double number) : number_(number) {}
  Term(int number) : number_(int64_t{number}) {}
  // NOLINTEND(google-explicit-constructor)

  // Null for a number.
  Tensor* get() const { return tensor_; }
  Tensor* operator->() const { return tensor_; }
  // The tensor, or the number as a constant of `like`'s dtype.
  Tensor* beside(const Tensor* like) const;

 private:
  Tensor* tensor_ = nullptr;
  Number number_ = false;
};

// Some operand must be a tensor.
Term compute(Math function, std::initializer_list<Term> operands);

inline Term operator+(Term a, Term b) { return compute(Math::Add, {a, b}); }
inline Term operator-(Term a, Term b) { return compute(Math::Sub, {a, b}); }
inline Term operator*(Term a, Term b) { return compute(Math::Mul, {a, b}); }
inline Term operator/(Term a, Term b) { return compute(Math::Div, {a, b}); }
inline Term operator-(Term a) { return compute(Math::Neg, {a}); }
inline Term operator<(Term a, Term b) { return compute(Math::Less, {a, b}); }
inline Term operator>(Term a, Term b) { return b < a; }
inline Term operator<=(Term a, Term b) { return compute(Math::LessEqual, {a, b}); }
inline Term operator>=(Term a, Term b) { return b <= a; }
inline Term operator&(Term a, Term b) { return compute(Math::And, {a, b}); }
inline Term operator|(Term a, Term b) { return compute(Math::Or, {a, b}); }
inline Term operator~(Term a) { return compute(Math::Not, {a}); }

inline Term equals(Term a, Term b) { return compute(Math::Equal, {a, b}); }
inline Term differs(Term a, Term b) { return compute(Math::NotEqual, {a, b}); }
inline Term isNan(Term a) { return differs(a, a); }
inline Term absolute(Term a) { return compute(Math::Abs, {a}); }
inline Term larger(Term a, Term b) { return compute(Math::Maximum, {a, b}); }
inline Term smaller(Term a, Term b) { return compute(Math::Minimum, {a, b}); }
inline Term mulAdd(Term a, Term b, Term c) { return compute(Math::Fma, {a, b, c}); }
inline Term as(Term a, DType dtype) { return cast(a.get(), dtype); }
// `a` or `b` must be a tensor.
Term where(Term condition, Term a, Term b);
Term isInfinite(Term a);

// Reduced axes stay, with extent 1.
inline Term sumOver(Term a, const std::vector<int>& axes) {
  return reduce(Reducer::Sum, a.get(), axes);
}
// How many elements each reduction over `axes` has, in `a`'s dtype.
Term countOver(Term a, const std::vector<int>& axes);
inline Term meanOver(Term a, const std::vector<int>& axes) {
  return sumOver(a, axes) / countOver(a, axes);
}

// Equal elements give their value as the mean, and deviations of exactly 0.
struct Deviations {
  Term mean;
  Term fromMean;
  Term sumOfSquares;
};
Deviations deviationsOver(Term a, const std::vector<int>& axes);

// In two passes, which mergeReductions turns into one for wide rows.
struct Exponentials {
  Term maximum;
  Term shifted;  // a - maximum
  Term values;   // exp(shifted)
  Term sum;
};
Exponentials exponentialsOver(Term a, const std::vector<int>& axes);

// first, first + 1, ..., end - 1
std::vector<int> axisRange(int first, int end);
// Each element's index along `axis`, as an int64 tensor that broadcasts to `shape`.
Term indexAlong(Fusion& fusion, const Shape& shape, int axis);

}  // namespace fuser
