// Sizes, and Python's arithmetic on numbers.
#include "program/ops/movement.h"

namespace fuser {
namespace {

constexpr OpTraits kScalar{.role = OpRole::Scalar};

void yieldInteger(OpCall& call, const Expr& value) {
  call.yieldValue({.integer = value, .isNumber = true});
}

void yieldFloat(OpCall& call, Term value) {
  call.yieldValue({.tensor = value.get(), .isNumber = true});
}

ProgramValue number(const OpCall& call, int position) {
  ProgramValue value = call.value(position);
  FUSER_SUPPORTED(value.isNumber && value.dtype() != DType::Bool, "it takes integers and floats");
  return value;
}

Term asFloat(const OpCall& call, int position) {
  return call.widened(number(call, position), DType::Double);
}

// Two integers give an integer, unless `ofIntegers` is null.
void addBinary(OpTable& table, std::string_view name, Math ofFloats,
               Expr (*ofIntegers)(const Expr&, const Expr&)) {
  table.add(str("scalar.", name), "a, b", kScalar, [=](OpCall& call) {
    const std::optional<Expr> a = number(call, 0).integer;
    const std::optional<Expr> b = number(call, 1).integer;
    if (!a || !b || !ofIntegers) {
      return yieldFloat(call, compute(ofFloats, {asFloat(call, 0), asFloat(call, 1)}));
    }
    const bool divides = ofFloats == Math::FloorDiv || ofFloats == Math::Remainder;
    FUSER_SUPPORTED(!divides || call.sizes.isLess(0, *b), "the divisor is not positive");
    yieldInteger(call, ofIntegers(*a, *b));
  });
}

}  // namespace

void addScalarOps(OpTable& t) {
  using Size = const Expr&;
  t.add("sym_size.int", "self, dim", kScalar, [](OpCall& call) {
    const ProgramValue self = call.tensor(0);
    yieldInteger(call, self.tensor->extent(realAxis(call, 1, self.rank())));
  });
  t.add("sym_numel", "self", kScalar,
        [](OpCall& call) { yieldInteger(call, product(call.tensor(0).shape())); });
  addBinary(t, "add", Math::Add, [](Size a, Size b) { return a + b; });
  addBinary(t, "sub", Math::Sub, [](Size a, Size b) { return a - b; });
  addBinary(t, "mul", Math::Mul, [](Size a, Size b) { return a * b; });
  addBinary(t, "truediv", Math::Div, nullptr);
  addBinary(t, "floordiv", Math::FloorDiv, [](Size a, Size b) { return a / b; });
  addBinary(t, "mod", Math::Remainder, [](Size a, Size b) { return a % b; });
  addBinary(t, "min", Math::Minimum, minimum);
  addBinary(t, "max", Math::Maximum, maximum);
  t.add("scalar.neg", "a", kScalar, [](OpCall& call) {
    const std::optional<Expr> whole = number(call, 0).integer;
    return whole ? yieldInteger(call, -*whole) : yieldFloat(call, -asFloat(call, 0));
  });
  t.add("scalar.float", "a", kScalar, [](OpCall& call) { yieldFloat(call, asFloat(call, 0)); });
}

}  // namespace fuser
