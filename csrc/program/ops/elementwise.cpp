#include "program/ops/elementwise.h"

#include <numbers>

namespace fuser {

Elementwise::Elementwise(OpCall& opCall, const std::vector<int>& promoted, int promotion)
    : call(opCall) {
  for (const int position : promoted) {
    if (!call.has(position)) continue;
    promoted_.push_back(position);
    values_.push_back(call.value(position));
  }
  dtype_ = promote(values_, call.defaultDType());
  if ((promotion & kToFloat) && !isFloating(dtype_)) dtype_ = call.defaultDType();
  int refusedBy = dtype_ == DType::Bool ? kNoBool : kNoInteger;
  if (isFloating(dtype_)) refusedBy = kNoFloat;
  FUSER_SUPPORTED(!(promotion & refusedBy), "it does not take ", toString(dtype_));
  for (const ProgramValue& value : values_) {
    const bool exact = promotion & kExact;
    terms_.push_back((exact ? call.rounded(value, dtype_) : call.widened(value, dtype_)).get());
  }
}

Term Elementwise::operator[](int position) const {
  const int found = indexOf(promoted_, position);
  if (found >= 0) return terms_[found];
  const ProgramValue value = call.value(position);
  FUSER_SUPPORTED(isFloating(dtype_) || !isFloating(value.dtype()),
                  "a float cannot be a parameter of an op on ", toString(dtype_));
  return call.widened(value, dtype_);
}

Term Elementwise::exponential(Term x) const {
  return compute(isCoarse() ? Math::FastExp : Math::Exp, {x});
}

Term Elementwise::quotient(Term a, Term b) const {
  return compute(isCoarse() ? Math::FastDiv : Math::Div, {a, b});
}

Term Elementwise::sigmoid(Term x) const {
  if (!isCoarse()) return 1 / (1 + compute(Math::Exp, {-x}));
  return compute(Math::FastReciprocal, {1 + compute(Math::FastExp2, {x * -std::numbers::log2e})});
}

// The instruction's 11 bits are too few for float16.
Term Elementwise::tanh(Term x) const {
  return compute(dtype_ == DType::BFloat16 ? Math::FastTanh : Math::Tanh, {x});
}

void Elementwise::yield(Term result, const std::vector<ProgramValue>& others) const {
  std::vector<ProgramValue> operands = others;
  appendAll(operands, values_);
  call.yield(result, result->dtype() == DType::Bool ? DType::Bool : dtype_,
             call.pointwiseOrder(result->shape(), operands));
}

void addElementwise(OpTable& table, std::string_view names, std::string_view parameters,
                    int operandCount, int promotion, const Formula& formula) {
  table.add(names, parameters, [=](OpCall& call) {
    const Elementwise operands(call, axisRange(0, operandCount), promotion);
    operands.yield(formula(operands));
  });
}

}  // namespace fuser
