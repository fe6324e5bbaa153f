// The pointwise functions. Each is the function of the same name in codegen/device/math.cuh.
#pragma once

#include <cstdint>
#include <string_view>

namespace fuser {

enum class Math : uint8_t {
  Add,
  Sub,
  Mul,
  Div,
  Neg,
  Fma,
  Exp,
  FastExp,  // a few units off in the last place: for 16-bit results, and arguments below zero
  Log,
  Sin,
  Cos,
  Tan,
  Rsqrt,
  Maximum,  // NaN wins
  Minimum,
  Less,
  Equal,
  Where,  // (condition, a, b)
};

struct MathInfo {
  Math math;
  std::string_view name;
  int arity;
  int cost;                // roughly, in float32 instructions
  bool predicate = false;  // the result is bool; otherwise it has the last operand's type
};

const MathInfo& info(Math math);
// Null if no function has that name.
const MathInfo* findMath(std::string_view name);

}  // namespace fuser
