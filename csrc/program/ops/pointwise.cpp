// Arithmetic, comparisons, logic and elementary functions.
#include <cmath>
#include <limits>
#include <numbers>

#include "program/ops/elementwise.h"

namespace fuser {
namespace {

using Args = const Elementwise&;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

void unary(OpTable& table, std::string_view names, int promotion, const Formula& formula) {
  addElementwise(table, names, "self", 1, promotion, formula);
}

// The overloads .Tensor and .Scalar of each name.
void binary(OpTable& table, std::initializer_list<const char*> names, int promotion,
            const Formula& formula) {
  for (const char* name : names) {
    addElementwise(table, str(name, ".Tensor ", name, ".Scalar"), "self, other", 2, promotion,
                   formula);
  }
}

Formula ofOne(Math function) {
  return [=](Args x) { return compute(function, {x[0]}); };
}

Formula ofTwo(Math function) {
  return [=](Args x) { return compute(function, {x[0], x[1]}); };
}

Term scaled(Args x, Term term, int factor) {
  return x.call.literal(factor) == 1.0 ? term : term * x[factor];
}

// Eager refuses to subtract a bool from anything.
Term subtract(Args x, int from, int what) {
  FUSER_SUPPORTED(x.call.value(0).dtype() != DType::Bool && x.call.value(1).dtype() != DType::Bool,
                  "it does not take bool");
  return x[from] - scaled(x, x[what], 2);
}

// Like eager on a GPU, this multiplies by the reciprocal of a number.
Term divide(Args x) {
  return x.call.value(1).isNumber ? x[0] * (1 / x[1]) : x.quotient(x[0], x[1]);
}

void divideWithMode(OpCall& call) {
  const std::string mode = call.text(2);
  FUSER_SUPPORTED(mode.empty() || mode == "floor" || mode == "trunc", "no rounding mode ", mode);
  const Elementwise x(call, {0, 1}, mode.empty() ? kToFloat : kNoBool | kExact);
  if (mode.empty()) return x.yield(divide(x));
  if (mode == "floor") return x.yield(compute(Math::FloorDiv, {x[0], x[1]}));
  const Term quotient = x[0] / x[1];
  if (!isFloating(x.dtype())) return x.yield(quotient);
  x.yield(compute(Math::Trunc, {as(as(quotient, x.dtype()), quotient->dtype())}));
}

Term one(Term like) { return full(like->fusion, like->shape(), int64_t{1}, like->dtype()); }

Term powerOfNumber(Args x) {
  const Term base = x[0];
  const double exponent = toDouble(x.call.pinned(1));
  if (exponent == 0) return one(base);
  if (exponent == 1) return base;
  if (exponent == 2) return base * base;
  if (exponent == 3) return base * base * base;
  FUSER_SUPPORTED(isFloating(x.dtype()) || exponent > 0, "an integer has no negative power");
  if (exponent == 0.5) return compute(Math::Sqrt, {base});
  if (exponent == -0.5) return compute(Math::Rsqrt, {base});
  if (exponent == -1) return x.quotient(1, base);
  if (exponent == -2) return x.quotient(1, base * base);
  return compute(Math::Pow, {base, x[1]});
}

// These return an integer as it is.
Formula toWhole(Math function) {
  return [=](Args x) { return isFloating(x.dtype()) ? compute(function, {x[0]}) : x[0]; };
}

Term roundToDecimals(Args x) {
  const int64_t decimals = x.call.pinnedInteger(1);
  const double unit = std::pow(10.0, std::abs(static_cast<double>(decimals)));
  if (decimals < 0) return compute(Math::Round, {x[0] / unit}) * unit;
  return compute(Math::Round, {x[0] * unit}) / unit;
}

Term sign(Args x) {
  if (x.dtype() == DType::Bool) return x[0];
  const DType dtype = x[0]->dtype();
  return as(x[0] > 0, dtype) - as(x[0] < 0, dtype);
}

// Exact at both ends.
Term lerp(Args x) {
  const Term difference = x[1] - x[0];
  const Term weight = x[2];
  return where(absolute(weight) < 0.5, mulAdd(weight, difference, x[0]),
               mulAdd(weight - 1, difference, x[1]));
}

Term logAddExp(Args x) {
  const Term sum =
      larger(x[0], x[1]) + compute(Math::Log1p, {x.exponential(-absolute(x[0] - x[1]))});
  return where(equals(x[0], x[1]) & isInfinite(x[0]), x[0], sum);
}

// A 16-bit float moves by a little over half of its last place, and rounding does the rest.
Term nextAfter(Args x) {
  const Term from = x[0];
  const Term to = x[1];
  if (!x.isCoarse()) return compute(Math::NextAfter, {from, to});
  const bool isHalf = x.dtype() == DType::Half;
  const double least = isHalf ? 0x1p-24 : 0x1p-133;
  const double most = isHalf ? 65504 : 0x1.fep127;
  const Term step = larger(absolute(from) * (isHalf ? 0x1.01p-11 : 0x1.01p-8), least);
  const Term moved = where(isInfinite(from), most, from + where(to > from, step, -step));
  const Term next = where(equals(from, 0), moved, compute(Math::CopySign, {moved, from}));
  const Term result = where(isNan(to) | equals(from, to), to, next);
  return as(as(result, x.dtype()), DType::Float);
}

Term timesLog(Args x) {
  return where(equals(x[0], 0) & ~isNan(x[1]), 0, x[0] * compute(Math::Log, {x[1]}));
}

Term logit(Args x) {
  Term p = x[0];
  if (x.call.has(1)) p = where(x[1] < 0, p, where(p < x[1], x[1], smaller(p, 1 - x[1])));
  return compute(Math::Log, {p / (1 - p)});
}

void polygamma(OpCall& call) {
  const Elementwise x(call, {1}, kToFloat);
  const int64_t order = call.pinnedInteger(0);
  FUSER_SUPPORTED(order >= 0, "the order is negative");
  if (order < 2) return x.yield(compute(order == 0 ? Math::Digamma : Math::Trigamma, {x[1]}));
  const double exponent = static_cast<double>(order) + 1;
  const double factorial = std::tgamma(exponent);
  x.yield(compute(Math::Zeta, {exponent, x[1]}) * (order % 2 == 0 ? -factorial : factorial));
}

Term nanToNumber(Args x) {
  if (!isFloating(x.dtype())) return x[0];
  const double largest = info(x.dtype()).largest;
  const auto orElse = [&](int position, double usual) {
    return x.call.has(position) ? x[position] : Term(usual);
  };
  const Term withoutNan = where(isNan(x[0]), orElse(1, 0), x[0]);
  return where(equals(x[0], kInfinity), orElse(2, largest),
               where(equals(x[0], -kInfinity), orElse(3, -largest), withoutNan));
}

// A class of floats, which is always or never that of an integer.
Formula isInClass(Term (*test)(Term), bool ofInteger) {
  return [=](Args x) -> Term {
    if (isFloating(x.dtype())) return test(x[0]);
    return full(x.call.fusion, x[0]->shape(), ofInteger, DType::Bool);
  };
}

Term truth(const OpCall& call, int position) {
  return call.widened(call.tensor(position), DType::Bool);
}

void addLogical(OpTable& table, std::string_view name, Math function) {
  table.add(name, "self, other", [=](OpCall& call) {
    const Term result = compute(function, {truth(call, 0), truth(call, 1)});
    call.yield(result, DType::Bool,
               call.pointwiseOrder(result->shape(), {call.value(0), call.value(1)}));
  });
}

// Either bound may be absent: -1.
OpDefinition::Translation clampBetween(int low, int high) {
  return [=](OpCall& call) {
    FUSER_SUPPORTED(call.has(low) || call.has(high), "it needs a bound");
    const Elementwise x(call, {0, low, high}, kExact);
    Term result = x[0];
    for (const int bound : {low, high}) {
      if (!call.has(bound)) continue;
      if (!isFloating(x.dtype())) call.checkFits(bound, x.dtype());
      result = bound == low ? larger(result, x[bound]) : smaller(result, x[bound]);
    }
    x.yield(result);
  };
}

Term mask(const OpCall& call, int position) {
  const ProgramValue value = call.tensor(position);
  FUSER_SUPPORTED(value.dtype() == DType::Bool, "the mask is ", toString(value.dtype()));
  return value.tensor;
}

void choose(OpCall& call) {
  const Elementwise x(call, {1, 2}, kAnyDType);
  const auto branch = [&](int position) {
    call.checkFits(position, x.dtype());
    const ProgramValue value = call.value(position);
    return value.dtype() == x.dtype() ? x[position] : call.rounded(value, x.dtype());
  };
  const Term chosen = branch(1);
  x.yield(where(mask(call, 0), chosen, branch(2)), {call.value(0)});
}

void maskedFill(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  FUSER_SUPPORTED(call.value(2).rank() == 0, "the value is not a 0-dim tensor");
  call.checkFits(2, self.dtype());
  const Term value = call.rounded(call.value(2), self.dtype());
  call.yield(where(mask(call, 1), value, call.widened(self, self.dtype())), self.dtype());
}

void addArithmetic(OpTable& t) {
  const char* withAlpha = "self, other, alpha=1";
  addElementwise(t, "add.Tensor add.Scalar", withAlpha, 2, kAnyDType,
                 [](Args x) { return x[0] + scaled(x, x[1], 2); });
  addElementwise(t, "sub.Tensor sub.Scalar", withAlpha, 2, kNoBool,
                 [](Args x) { return subtract(x, 0, 1); });
  t.add("rsub.Tensor rsub.Scalar", withAlpha, [](OpCall& call) {
    const Elementwise x(call, {1, 0}, kNoBool);
    x.yield(subtract(x, 1, 0));
  });
  binary(t, {"mul"}, kAnyDType, ofTwo(Math::Mul));
  binary(t, {"div", "true_divide"}, kToFloat, divide);
  t.add("div.Tensor_mode div.Scalar_mode", "self, other, rounding_mode", divideWithMode);
  addElementwise(t, "floor_divide floor_divide.Scalar", "self, other", 2, kNoBool | kExact,
                 ofTwo(Math::FloorDiv));
  addElementwise(t, "remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", "self, other", 2,
                 kNoBool | kExact, ofTwo(Math::Remainder));
  binary(t, {"fmod"}, kNoBool | kExact, ofTwo(Math::Fmod));
  addElementwise(t, "pow.Tensor_Scalar", "self, exponent", 2, kNoBool, powerOfNumber);
  addElementwise(t, "pow.Tensor_Tensor", "self, exponent", 2, kNoBool, ofTwo(Math::Pow));
  t.add("pow.Scalar", "self, exponent", [](OpCall& call) {
    const Elementwise x(call, {0, 1}, kNoBool);
    call.yield(compute(Math::Pow, {x[0], x[1]}), x.dtype());
  });
  unary(t, "neg", kNoBool, ofOne(Math::Neg));
  unary(t, "abs", kAnyDType, ofOne(Math::Abs));
  unary(t, "square", kNoBool, [](Args x) { return x[0] * x[0]; });
  unary(t, "reciprocal", kToFloat, [](Args x) { return x.quotient(1, x[0]); });
  addElementwise(t, "addcmul", "self, tensor1, tensor2, value=1", 3, kNoBool,
                 [](Args x) { return x[0] + scaled(x, x[1] * x[2], 3); });
  addElementwise(t, "addcdiv", "self, tensor1, tensor2, value=1", 3, kFloatOnly,
                 [](Args x) { return x[0] + scaled(x, x.quotient(x[1], x[2]), 3); });
  addElementwise(t, "lerp.Scalar lerp.Tensor", "self, end, weight", 3, kFloatOnly, [](Args x) {
    FUSER_SUPPORTED(x.call.value(0).dtype() == x.call.value(1).dtype(), "its dtypes differ");
    return lerp(x);
  });
}

void addFunctions(OpTable& t) {
  for (const Math function :
       {Math::Exp2,  Math::Expm1, Math::Log,    Math::Log2,   Math::Log10,  Math::Log1p,
        Math::Rsqrt, Math::Sin,   Math::Cos,    Math::Tan,    Math::Asin,   Math::Acos,
        Math::Atan,  Math::Sinh,  Math::Cosh,   Math::Asinh,  Math::Acosh,  Math::Atanh,
        Math::Erf,   Math::Erfc,  Math::Erfinv, Math::Lgamma, Math::Digamma}) {
    unary(t, info(function).name, kToFloat, ofOne(function));
  }
  unary(t, "special_erfcx", kToFloat, ofOne(Math::Erfcx));
  unary(t, "i0", kToFloat, ofOne(Math::BesselI0));
  unary(t, "special_i1", kToFloat, ofOne(Math::BesselI1));
  unary(t, "special_i0e", kToFloat, ofOne(Math::ScaledBesselI0));
  unary(t, "special_i1e", kToFloat, ofOne(Math::ScaledBesselI1));
  t.add("polygamma", "n, self", polygamma);
  unary(t, "exp", kToFloat, [](Args x) { return x.exponential(x[0]); });
  unary(t, "tanh", kToFloat, [](Args x) { return x.tanh(x[0]); });
  unary(t, "sigmoid", kToFloat, [](Args x) { return x.sigmoid(x[0]); });
  unary(t, "sqrt", kToFloat,
        [](Args x) { return compute(x.isCoarse() ? Math::FastSqrt : Math::Sqrt, {x[0]}); });
  unary(t, "deg2rad", kToFloat, [](Args x) { return x[0] * (std::numbers::pi / 180); });
  unary(t, "rad2deg", kToFloat, [](Args x) { return x[0] * (180 / std::numbers::pi); });
  addElementwise(t, "logit", "self, eps=None", 1, kToFloat, logit);
  addElementwise(t, "atan2", "self, other", 2, kToFloat, ofTwo(Math::Atan2));
  addElementwise(t, "hypot", "self, other", 2, kFloatOnly, ofTwo(Math::Hypot));
  addElementwise(t, "logaddexp", "self, other", 2, kFloatOnly, logAddExp);
  addElementwise(t, "xlogy.Tensor xlogy.Scalar_Other xlogy.Scalar_Self", "self, other", 2, kToFloat,
                 timesLog);
  addElementwise(t, "nextafter", "self, other", 2, kFloatOnly | kExact, nextAfter);
  binary(t, {"copysign"}, kToFloat, ofTwo(Math::CopySign));

  unary(t, "floor", kNoBool | kExact, toWhole(Math::Floor));
  unary(t, "ceil", kNoBool | kExact, toWhole(Math::Ceil));
  unary(t, "trunc", kNoBool | kExact, toWhole(Math::Trunc));
  unary(t, "round", kNoBool | kExact, toWhole(Math::Round));
  addElementwise(t, "round.decimals", "self, decimals", 1, kFloatOnly | kExact, roundToDecimals);
  unary(t, "angle", kToFloat, [](Args x) {
    return where(isNan(x[0]), x[0], as(x[0] < 0, x[0]->dtype()) * std::numbers::pi);
  });
  unary(t, "frac", kFloatOnly | kExact, [](Args x) { return x[0] - compute(Math::Trunc, {x[0]}); });
  unary(t, "sign sgn", kExact, sign);
  addElementwise(t, "nan_to_num", "self, nan=None, posinf=None, neginf=None", 1, kExact,
                 nanToNumber);
}

void addComparisons(OpTable& t) {
  binary(t, {"eq"}, kExact, ofTwo(Math::Equal));
  binary(t, {"ne"}, kExact, ofTwo(Math::NotEqual));
  binary(t, {"lt"}, kExact, ofTwo(Math::Less));
  binary(t, {"le"}, kExact, ofTwo(Math::LessEqual));
  binary(t, {"gt"}, kExact, [](Args x) { return x[0] > x[1]; });
  binary(t, {"ge"}, kExact, [](Args x) { return x[0] >= x[1]; });
  unary(t, "signbit", kAnyDType, ofOne(Math::SignBit));
  unary(t, "isnan", kAnyDType, [](Args x) { return isNan(x[0]); });
  unary(t, "isinf", kExact, isInClass(isInfinite, false));
  unary(t, "isposinf", kExact, isInClass([](Term a) { return equals(a, kInfinity); }, false));
  unary(t, "isneginf", kExact, isInClass([](Term a) { return equals(a, -kInfinity); }, false));
  unary(t, "isfinite", kExact, isInClass([](Term a) { return absolute(a) < kInfinity; }, true));

  addElementwise(t, "maximum max.other", "self, other", 2, kExact, ofTwo(Math::Maximum));
  addElementwise(t, "minimum min.other", "self, other", 2, kExact, ofTwo(Math::Minimum));
  addElementwise(t, "fmax", "self, other", 2, kExact,
                 [](Args x) { return where(isNan(x[1]) | (x[0] > x[1]), x[0], x[1]); });
  addElementwise(t, "fmin", "self, other", 2, kExact,
                 [](Args x) { return where(isNan(x[1]) | (x[0] < x[1]), x[0], x[1]); });
  t.add("clamp clamp.Tensor clip clip.Tensor", "self, min=None, max=None", clampBetween(1, 2));
  t.add("clamp_min clamp_min.Tensor", "self, min", clampBetween(1, -1));
  t.add("clamp_max clamp_max.Tensor", "self, max", clampBetween(-1, 1));
  t.add("where.self where.Scalar where.ScalarSelf where.ScalarOther", "condition, self, other",
        {.takesFloat8 = true}, choose);
  t.add("masked_fill.Scalar masked_fill.Tensor", "self, mask, value", maskedFill);
}

void addLogic(OpTable& t) {
  binary(t, {"bitwise_and", "__and__"}, kNoFloat, ofTwo(Math::And));
  binary(t, {"bitwise_or", "__or__"}, kNoFloat, ofTwo(Math::Or));
  binary(t, {"bitwise_xor", "__xor__"}, kNoFloat, ofTwo(Math::Xor));
  unary(t, "bitwise_not", kNoFloat, ofOne(Math::Not));
  for (const auto& [name, sign, function] : {std::tuple("left", "__lshift__", Math::ShiftLeft),
                                             std::tuple("right", "__rshift__", Math::ShiftRight)}) {
    binary(t, {sign}, kNoFloat | kNoBool, ofTwo(function));
    addElementwise(t, str("bitwise_", name, "_shift.Tensor bitwise_", name, "_shift.Tensor_Scalar"),
                   "self, other", 2, kNoFloat | kNoBool, ofTwo(function));
  }
  addLogical(t, "logical_and", Math::And);
  addLogical(t, "logical_or", Math::Or);
  addLogical(t, "logical_xor", Math::Xor);
  unary(t, "logical_not", kExact, [](Args x) { return ~as(x[0], DType::Bool); });
}

}  // namespace

void addPointwiseOps(OpTable& table) {
  addArithmetic(table);
  addFunctions(table);
  addComparisons(table);
  addLogic(table);
}

}  // namespace fuser
