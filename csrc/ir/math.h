// The pointwise functions. Each has a row in math.cpp, which names its device function.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace fuser {

enum class Math : uint8_t {
  Add,
  Sub,
  Mul,
  Div,  // integers round toward zero
  Neg,
  Fma,
  Abs,
  FloorDiv,
  Remainder,  // has the sign of the divisor
  Fmod,       // has the sign of the dividend
  Pow,
  Exp,
  Exp2,
  Expm1,
  Log,
  Log2,
  Log10,
  Log1p,
  Sqrt,
  Rsqrt,
  Hypot,
  Sin,
  Cos,
  Tan,
  Asin,
  Acos,
  Atan,
  Atan2,
  Sinh,
  Cosh,
  Tanh,
  Asinh,
  Acosh,
  Atanh,
  Erf,
  Erfc,
  Erfcx,  // exp(x * x) * erfc(x)
  Erfinv,
  Lgamma,
  Digamma,
  Trigamma,
  Zeta,  // Hurwitz's, of an exponent and an offset
  BesselI0,
  BesselI1,
  ScaledBesselI0,  // these two are times exp(-|x|)
  ScaledBesselI1,
  Floor,
  Ceil,
  Trunc,
  Round,  // ties go to even
  CopySign,
  NextAfter,
  SharedDiv,  // Div in float32, cheaper where a thread uses one divisor many times
  FastExp,    // a few units off in the last place: for 16-bit results, and arguments below zero
  FastExp2,   // this and the next four are for 16-bit results only
  FastDiv,
  FastReciprocal,  // of a value in [1, infinity]
  FastSqrt,
  FastTanh,  // good to 11 bits
  Maximum,   // NaN wins
  Minimum,
  Less,
  LessEqual,
  Equal,
  NotEqual,
  SignBit,
  And,  // on bool, these four are logical
  Or,
  Xor,
  Not,
  ShiftLeft,
  ShiftRight,
  Where,    // (condition, a, b)
  Uniform,  // (seed, stream, counter, word, high): the four words of a counter share their cost
};

struct MathInfo {
  Math math;
  std::string_view name;
  int arity;
  int cost;                 // roughly, in float32 instructions
  bool predicate = false;   // the result is bool; otherwise it has the last operand's type
  std::string_view header;  // the optional device header that defines it, if any
};

const MathInfo& info(Math math);
std::span<const MathInfo> allMath();
// Null if no function has that name.
const MathInfo* findMath(std::string_view name);

}  // namespace fuser
