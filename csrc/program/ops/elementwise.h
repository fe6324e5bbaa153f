// What all pointwise ops share: promotion, broadcasting, rounding and the result's order.
#pragma once

#include <functional>
#include <string_view>

#include "program/op_call.h"

namespace fuser {

// How an op treats the dtypes of its operands. These combine with |.
enum Promotion : uint8_t {
  kAnyDType = 0,
  kNoBool = 1,
  kNoInteger = 2,
  kNoFloat = 4,
  kFloatOnly = kNoBool | kNoInteger,
  kToFloat = 8,  // integers and bools become the default dtype
  // Operands are rounded to the common dtype, because a small change in one can be a large change
  // in the result.
  kExact = 16
};

// The operands of one call, in the type that its arithmetic runs in.
class Elementwise {
 public:
  Elementwise(OpCall& opCall, const std::vector<int>& promoted, int promotion);

  OpCall& call;

  // Operands that took no part in promotion, such as alpha, are converted too.
  Term operator[](int position) const;
  DType dtype() const { return dtype_; }
  // Whether the result has 16 bits, which approximate instructions are good for.
  bool isCoarse() const { return isNarrowFloat(dtype_); }

  Term exponential(Term x) const;
  Term quotient(Term a, Term b) const;
  Term sigmoid(Term x) const;
  Term tanh(Term x) const;

  // A bool `result` stays bool. `others` are operands besides the promoted ones that shape it.
  void yield(Term result, const std::vector<ProgramValue>& others = {}) const;

 private:
  std::vector<int> promoted_;
  std::vector<ProgramValue> values_;
  std::vector<Tensor*> terms_;
  DType dtype_;
};

using Formula = std::function<Term(const Elementwise&)>;

// Defines ops whose first `operandCount` operands are promoted and broadcast together.
void addElementwise(OpTable& table, std::string_view names, std::string_view parameters,
                    int operandCount, int promotion, const Formula& formula);

}  // namespace fuser
