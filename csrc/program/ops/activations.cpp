// Activation functions and their backward ops.
#include <limits>
#include <numbers>

#include "program/ops/elementwise.h"

namespace fuser {
namespace {

using Args = const Elementwise&;
using std::numbers::log2e;
using std::numbers::sqrt2;

constexpr double kGaussianPeak = std::numbers::inv_sqrtpi / sqrt2;
// The tanh form of GELU is x * sigmoid(x * (kLinear + kCubic * x * x)).
constexpr double kLinear = 4 * kGaussianPeak;
constexpr double kCubic = kLinear * 0.044715;

Term tanhGeluGate(Args x, Term value, Term square) {
  if (!x.isCoarse()) return x.sigmoid(value * mulAdd(square, kCubic, kLinear));
  const Term exponent = value * mulAdd(square, -kCubic * log2e, -kLinear * log2e);
  return compute(Math::FastReciprocal, {1 + compute(Math::FastExp2, {exponent})});
}

// exp(-value * value / 2)
Term bell(Args x, Term value) {
  const Term square = value * value;
  return x.isCoarse() ? compute(Math::FastExp2, {square * (-0.5 * log2e)})
                      : compute(Math::Exp, {square * -0.5});
}

// The short form is Abramowitz and Stegun's 7.1.26, halved. It is off by less than 1e-7.
Term normalDistribution(Args x, Term value, Term bellOfValue) {
  if (!x.isCoarse()) return mulAdd(compute(Math::Erf, {value * (1 / sqrt2)}), 0.5, 0.5);
  const Term t = compute(Math::FastReciprocal, {mulAdd(absolute(value), 0.3275911 / sqrt2, 1)});
  Term series = 1.061405429 / 2;
  for (const double coefficient : {-1.453152027, 1.421413741, -0.284496736, 0.254829592}) {
    series = mulAdd(series, t, coefficient / 2);
  }
  const Term tail = series * t * bellOfValue;
  return where(value < 0, tail, 1 - tail);
}

// With two thirds of those instructions, which counts in a matmul's epilogue. The tail's logarithm
// is a minimax fit, which falls all the way. From -4 on, the result is off by under 1e-4 of itself.
Term normalDistributionForBFloat16(Term value) {
  const Term distance = absolute(value);
  Term exponent = -0.000369947747;
  for (const double coefficient : {0.00630513136, -0.0498480706, -0.461891908, -1.15030039, -1.0}) {
    exponent = mulAdd(exponent, distance, coefficient);
  }
  const Term tail = compute(Math::FastExp2, {exponent});
  return where(value < 0, tail, 1 - tail);
}

bool usesTanh(Args x) {
  const std::string form = x.call.text(x.call.find("approximate"));
  FUSER_SUPPORTED(form == "none" || form == "tanh", "no approximation ", form);
  return form == "tanh";
}

Term gelu(Args x) {
  if (usesTanh(x)) return x[0] * tanhGeluGate(x, x[0], x[0] * x[0]);
  if (x.dtype() == DType::BFloat16) return x[0] * normalDistributionForBFloat16(x[0]);
  return x[0] * normalDistribution(x, x[0], bell(x, x[0]));
}

Term geluBackward(Args x) {
  const Term value = x[1];
  if (!usesTanh(x)) {
    const Term density = bell(x, value);
    return x[0] * mulAdd(value * kGaussianPeak, density, normalDistribution(x, value, density));
  }
  const Term square = value * value;
  const Term gate = tanhGeluGate(x, value, square);
  const Term slope = mulAdd(-gate, gate, gate) * mulAdd(square, 3 * kCubic, kLinear);
  return x[0] * mulAdd(value, slope, gate);
}

Term siluBackward(Args x) {
  const Term gate = x.sigmoid(x[1]);
  return x[0] * gate * mulAdd(x[1], 1 - gate, 1);
}

Term logOnePlusExp(Args x, Term value) { return compute(Math::Log1p, {x.exponential(value)}); }

Term softplus(Args x) {
  if (x.call.literal(1) == 1.0) return where(x[0] > x[2], x[0], logOnePlusExp(x, x[0]));
  const Term scaled = x[0] * x[1];
  return where(scaled > x[2], x[0], logOnePlusExp(x, scaled) * (1 / x[1]));
}

Term softplusBackward(Args x) {
  const Term scaled = x[1] * x[2];
  return where(scaled > x[3], x[0], x[0] * x.sigmoid(scaled));
}

Term mishBackward(Args x) {
  const Term gate = x.tanh(logOnePlusExp(x, x[1]));
  return x[0] * mulAdd(x[1] * x.sigmoid(x[1]), mulAdd(-gate, gate, 1), gate);
}

Term logSigmoid(Args x) { return smaller(x[0], 0) - logOnePlusExp(x, -absolute(x[0])); }

Term elu(Term value, Term alpha, Term scale, Term inputScale) {
  return where(value > 0, value, compute(Math::Expm1, {value * inputScale}) * alpha) * scale;
}

void eluBackward(OpCall& call) {
  const Elementwise x(call, {0, 5}, kFloatOnly);
  const Term peak = x[1] * x[2];
  const Term slope = call.flag(4) ? x[5] + peak : peak * x.exponential(x[5] * x[3]);
  x.yield(x[0] * where(x[5] <= 0, slope * x[3], x[2]));
}

Term sixthOfRamp(Term value) { return smaller(larger(value + 3, 0), 6) * (1.0 / 6); }

// A value that decides a branch, as eager holds it.
Term exact(Args x, int position) { return x.call.rounded(x.call.value(position), x.dtype()); }

Term hardTanh(Args x) {
  FUSER_SUPPORTED(x.dtype() != DType::UInt8 || x.call.literal(1) >= 0,
                  "uint8 has no negative bound");
  return smaller(larger(x[0], exact(x, 1)), exact(x, 2));
}

Term shrinks(Args x, int value, int width) { return absolute(exact(x, value)) <= exact(x, width); }

// The backward ops that read the input first take their order from it.
void addBackward(OpTable& table, std::string_view names, std::string_view parameters,
                 const Formula& formula) {
  table.add(names, parameters, [=](OpCall& call) {
    const Elementwise x(call, {1, 0}, kNoBool);
    x.yield(formula(x));
  });
}

void gatedLinear(OpCall& call) {
  const Elementwise x(call, {0}, kFloatOnly);
  FUSER_SUPPORTED(x[0]->rank() > 0, "a 0-dim tensor has no halves");
  const int axis = call.axis(1, x[0]->rank());
  FUSER_SUPPORTED(call.sizes.isEqual(x[0]->extent(axis) % 2, 0), "the axis has an odd size");
  const Expr half = x[0]->extent(axis) / 2;
  x.yield(slice(x[0].get(), axis, 0, half) * x.sigmoid(slice(x[0].get(), axis, half, half)));
}

void dropoutBackward(OpCall& call) {
  const Elementwise x(call, {0}, kFloatOnly);
  const Term result = x[0] * (x[1] * x[2]);
  FUSER_SUPPORTED(result->rank() == call.value(0).rank(),
                  "the mask has more axes than the gradient");
  call.yield(result, x.dtype(), call.suggestedOrder(call.value(0)));
}

void addSmooth(OpTable& t) {
  const char* backward = "grad_output, self";
  addElementwise(t, "gelu", "self, approximate=\"none\"", 1, kFloatOnly, gelu);
  addElementwise(t, "gelu_backward", "grad_output, self, approximate=\"none\"", 2, kFloatOnly,
                 geluBackward);
  addElementwise(t, "silu", "self", 1, kFloatOnly, [](Args x) { return x[0] * x.sigmoid(x[0]); });
  addElementwise(t, "silu_backward", backward, 2, kFloatOnly, siluBackward);
  addElementwise(t, "sigmoid_backward", "grad_output, output", 2, kFloatOnly,
                 [](Args x) { return x[0] * (1 - x[1]) * x[1]; });
  addElementwise(t, "tanh_backward", "grad_output, output", 2, kFloatOnly,
                 [](Args x) { return x[0] * mulAdd(-x[1], x[1], 1); });
  addElementwise(t, "softplus", "self, beta=1, threshold=20", 1, kFloatOnly, softplus);
  addElementwise(t, "softplus_backward", "grad_output, self, beta, threshold", 2, kFloatOnly,
                 softplusBackward);
  addElementwise(t, "mish", "self", 1, kFloatOnly,
                 [](Args x) { return x[0] * x.tanh(logOnePlusExp(x, x[0])); });
  addElementwise(t, "mish_backward", backward, 2, kFloatOnly, mishBackward);
  t.add("log_sigmoid", "self", [](OpCall& call) {
    const Elementwise x(call, {0}, kFloatOnly);
    call.yield(logSigmoid(x), x.dtype(), call.requestedOrder(call.tensor(0)));
  });
  addElementwise(t, "elu", "self, alpha=1, scale=1, input_scale=1", 1, kFloatOnly,
                 [](Args x) { return elu(x[0], x[1], x[2], x[3]); });
  addElementwise(t, "selu", "self", 1, kFloatOnly,
                 [](Args x) { return elu(x[0], 1.6732632423543772, 1.0507009873554805, 1); });
  addElementwise(t, "celu", "self, alpha=1.0", 1, kFloatOnly, [](Args x) {
    FUSER_SUPPORTED(x.call.literal(1) != 0.0, "alpha is 0");
    return elu(x[0], x[1], 1, 1 / x[1]);
  });
  t.add("elu_backward", "grad_output, alpha, scale, input_scale, is_result, self_or_result",
        eluBackward);
  t.add("glu", "self, dim=-1", gatedLinear);
}

void addPiecewise(OpTable& t) {
  addElementwise(t, "relu", "self", 1, kNoBool, [](Args x) { return larger(x[0], 0); });
  addElementwise(t, "relu6", "self", 1, kNoBool,
                 [](Args x) { return smaller(larger(x[0], 0), 6); });
  addElementwise(t, "threshold", "self, threshold, value", 1, kNoBool | kExact,
                 [](Args x) { return where(x[0] <= exact(x, 1), exact(x, 2), x[0]); });
  // Rounding keeps a value on its side of zero, unless it is next to nothing.
  addBackward(t, "threshold_backward", "grad_output, self, threshold", [](Args x) {
    return where(x.call.literal(2) == 0.0 ? x[1] <= 0 : exact(x, 1) <= exact(x, 2), 0, x[0]);
  });
  addElementwise(t, "leaky_relu", "self, negative_slope=0.01", 1, kFloatOnly,
                 [](Args x) { return where(x[0] > 0, x[0], x[0] * x[1]); });
  addBackward(t, "leaky_relu_backward", "grad_output, self, negative_slope, self_is_result",
              [](Args x) { return where(x[1] > 0, x[0], x[0] * x[2]); });
  addElementwise(t, "_prelu_kernel", "self, weight", 2, kFloatOnly,
                 [](Args x) { return where(x[0] > 0, x[0], x[0] * x[1]); });
  addElementwise(t, "hardtanh", "self, min_val=-1, max_val=1", 1, kNoBool | kExact, hardTanh);
  addElementwise(t, "hardtanh_backward", "grad_output, self, min_val, max_val", 2, kFloatOnly,
                 [](Args x) {
                   const Term value = exact(x, 1);
                   return where((value <= x[2]) | (value >= x[3]), 0, x[0]);
                 });
  addElementwise(t, "hardsigmoid", "self", 1, kFloatOnly, [](Args x) { return sixthOfRamp(x[0]); });
  addElementwise(t, "hardsigmoid_backward", "grad_output, self", 2, kFloatOnly,
                 [](Args x) { return where(absolute(exact(x, 1)) < 3, x[0] * (1.0 / 6), 0); });
  addElementwise(t, "hardswish", "self", 1, kFloatOnly,
                 [](Args x) { return x[0] * sixthOfRamp(x[0]); });
  addElementwise(t, "hardswish_backward", "grad_output, self", 2, kFloatOnly, [](Args x) {
    const Term value = exact(x, 1);
    return where(value <= -3, 0, where(value < 3, x[0] * mulAdd(value, 1.0 / 3, 0.5), x[0]));
  });
  addElementwise(t, "hardshrink", "self, lambd=0.5", 1, kFloatOnly,
                 [](Args x) { return where(shrinks(x, 0, 1), 0, x[0]); });
  addElementwise(t, "softshrink", "self, lambd=0.5", 1, kFloatOnly, [](Args x) {
    FUSER_SUPPORTED(x.call.literal(1).value_or(0) >= 0, "lambd is negative");
    return where(shrinks(x, 0, 1), 0, x[0] - compute(Math::CopySign, {exact(x, 1), x[0]}));
  });
  t.add("native_dropout_backward", "grad_output, mask, scale", dropoutBackward);
}

}  // namespace

void addActivationOps(OpTable& table) {
  addSmooth(table);
  addPiecewise(table);
}

}  // namespace fuser
