// Softmax, its logarithm, and their backward ops.
#include <limits>

#include "program/op_call.h"

namespace fuser {
namespace {

enum class Form : uint8_t {
  Plain,
  Logarithm,
  Safe  // a row that is all -inf gives zeros, not NaN
};

OpDefinition::Translation softmax(Form form) {
  return [=](OpCall& call) {
    const ProgramValue self = call.tensor(0);
    DType dtype = call.dtype(call.find("dtype")).value_or(self.dtype());
    const int toFloat = call.find("half_to_float");
    if (call.has(toFloat) && call.flag(toFloat)) {
      FUSER_SUPPORTED(dtype == DType::Half, "half_to_float is only for float16");
      dtype = DType::Float;
    }
    FUSER_SUPPORTED(isFloating(dtype), "it does not take ", toString(dtype));
    const std::vector<int> axes = call.axes(1, self.rank());
    const bool narrows = isNarrowFloat(dtype) && dtype != self.dtype();
    const Term x = narrows ? call.rounded(self, dtype) : call.widened(self, dtype);
    if (isEmpty(x.get())) return call.yield(x, dtype);

    const Exponentials e = exponentialsOver(x, axes);
    if (form == Form::Logarithm) return call.yield(e.shifted - compute(Math::Log, {e.sum}), dtype);
    const Term shares = e.values * (1 / e.sum);
    if (form == Form::Plain) return call.yield(shares, dtype);
    call.yield(where(equals(e.maximum, -std::numeric_limits<double>::infinity()), 0, shares),
               dtype);
  };
}

OpDefinition::Translation softmaxBackward(Form form) {
  return [=](OpCall& call) {
    const Term gradient = call.floating(0);
    const Term output = call.floating(1);
    FUSER_SUPPORTED(
        call.value(0).dtype() == call.value(1).dtype() && gradient->rank() == output->rank(),
        "the gradient is not like the output");
    const std::vector<int> axes = call.axes(2, output->rank());
    const DType dtype = call.dtype(3).value_or(call.value(1).dtype());
    if (form == Form::Plain) {
      return call.yield((gradient - sumOver(gradient * output, axes)) * output, dtype);
    }
    const Math exponential = output->dtype() == DType::Float ? Math::FastExp : Math::Exp;
    call.yield(mulAdd(compute(exponential, {output}), -sumOver(gradient, axes), gradient), dtype);
  };
}

}  // namespace

void addSoftmaxOps(OpTable& t) {
  t.add("softmax.int", "self, dim, dtype=None", softmax(Form::Plain));
  t.add("log_softmax.int", "self, dim, dtype=None", softmax(Form::Logarithm));
  t.add("_safe_softmax", "self, dim, dtype=None", softmax(Form::Safe));
  t.add("_softmax", "self, dim, half_to_float", softmax(Form::Plain));
  t.add("_log_softmax", "self, dim, half_to_float", softmax(Form::Logarithm));
  const char* backward = "grad_output, output, dim, input_dtype";
  t.add("_softmax_backward_data", backward, softmaxBackward(Form::Plain));
  t.add("_log_softmax_backward_data", backward, softmaxBackward(Form::Logarithm));
}

}  // namespace fuser
