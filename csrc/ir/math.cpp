#include "ir/math.h"

#include "support/enum_table.h"

namespace fuser {
namespace {

constexpr MathInfo kTable[] = {
    {Math::Add, "add", 2, 1},
    {Math::Sub, "sub", 2, 1},
    {Math::Mul, "mul", 2, 1},
    {Math::Div, "divide", 2, 10},
    {Math::Neg, "neg", 1, 1},
    {Math::Fma, "mulAdd", 3, 1},
    {Math::Abs, "absolute", 1, 1},
    {Math::FloorDiv, "floorDivide", 2, 40},
    {Math::Remainder, "floorRemainder", 2, 30},
    {Math::Fmod, "truncRemainder", 2, 30},
    {Math::Pow, "power", 2, 60},
    {Math::Exp, "exp", 1, 8},
    {Math::Exp2, "exp2", 1, 4},
    {Math::Expm1, "expm1", 1, 20},
    {Math::Log, "log", 1, 20},
    {Math::Log2, "log2", 1, 20},
    {Math::Log10, "log10", 1, 20},
    {Math::Log1p, "log1p", 1, 25},
    {Math::Sqrt, "sqrt", 1, 8},
    {Math::Rsqrt, "rsqrt", 1, 4},
    {Math::Hypot, "hypot", 2, 25},
    {Math::Sin, "sin", 1, 25},
    {Math::Cos, "cos", 1, 25},
    {Math::Tan, "tan", 1, 30},
    {Math::Asin, "asin", 1, 20},
    {Math::Acos, "acos", 1, 25},
    {Math::Atan, "atan", 1, 20},
    {Math::Atan2, "atan2", 2, 40},
    {Math::Sinh, "sinh", 1, 25},
    {Math::Cosh, "cosh", 1, 15},
    {Math::Tanh, "tanh", 1, 16},
    {Math::Asinh, "asinh", 1, 45},
    {Math::Acosh, "acosh", 1, 40},
    {Math::Atanh, "atanh", 1, 35},
    {Math::Erf, "erf", 1, 25},
    {Math::Erfc, "erfc", 1, 40},
    {Math::Erfcx, "erfcx", 1, 45},
    {Math::Erfinv, "erfinv", 1, 25},
    {Math::Lgamma, "lgamma", 1, 100},
    {Math::Digamma, "digamma", 1, 150, false, "special.cuh"},
    {Math::Trigamma, "trigamma", 1, 120, false, "special.cuh"},
    {Math::Zeta, "zeta", 2, 900, false, "special.cuh"},
    {Math::BesselI0, "besselI0", 1, 50, false, "special.cuh"},
    {Math::BesselI1, "besselI1", 1, 50, false, "special.cuh"},
    {Math::ScaledBesselI0, "scaledBesselI0", 1, 60, false, "special.cuh"},
    {Math::ScaledBesselI1, "scaledBesselI1", 1, 60, false, "special.cuh"},
    {Math::Floor, "floor", 1, 2},
    {Math::Ceil, "ceil", 1, 2},
    {Math::Trunc, "trunc", 1, 2},
    {Math::Round, "rint", 1, 2},
    {Math::CopySign, "copysign", 2, 1},
    {Math::NextAfter, "nextafter", 2, 15},
    {Math::SharedDiv, "divideByShared", 2, 6},
    {Math::FastExp, "fastExp", 1, 3},
    {Math::FastExp2, "fastExp2", 1, 2},
    {Math::FastDiv, "fastDivide", 2, 4},
    {Math::FastReciprocal, "fastReciprocal", 1, 2},
    {Math::FastSqrt, "fastSqrt", 1, 4},
    {Math::FastTanh, "fastTanh", 1, 2},
    {Math::Maximum, "maximum", 2, 1},
    {Math::Minimum, "minimum", 2, 1},
    {Math::Less, "less", 2, 1, true},
    {Math::LessEqual, "lessEqual", 2, 1, true},
    {Math::Equal, "equal", 2, 1, true},
    {Math::NotEqual, "notEqual", 2, 1, true},
    {Math::SignBit, "hasSignBit", 1, 1, true},
    {Math::And, "bitAnd", 2, 1},
    {Math::Or, "bitOr", 2, 1},
    {Math::Xor, "bitXor", 2, 1},
    {Math::Not, "bitNot", 1, 1},
    {Math::ShiftLeft, "shiftLeft", 2, 2},
    {Math::ShiftRight, "shiftRight", 2, 2},
    {Math::Where, "where", 3, 1},
    {Math::Uniform, "randomBelow", 5, 20, false, "random.cuh"},
};

static_assert(hasEveryRow<kTable, &MathInfo::math>());

}  // namespace

const MathInfo& info(Math math) { return kTable[static_cast<size_t>(math)]; }

std::span<const MathInfo> allMath() { return kTable; }

const MathInfo* findMath(std::string_view name) {
  for (const MathInfo& entry : kTable) {
    if (entry.name == name) return &entry;
  }
  return nullptr;
}

}  // namespace fuser
