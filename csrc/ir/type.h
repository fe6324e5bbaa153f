// Element types.
#pragma once

#include <cstdint>
#include <string>
#include <variant>

namespace fuser {

enum class DType : uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Half,
  BFloat16,
  Float,
  Double
};

// What a reduction carries. A reduction over a tuple yields one tensor of structs, which
// `Field` ops take apart, so that every op has exactly one output.
enum class Tuple : uint8_t {
  None,
  Moments,  // mean, sum of squared deviations, count
  MaxSum,   // maximum, sum of exp(x - maximum)
  Indexed   // value, int64 position
};

struct Type {
  DType dtype = DType::Float;
  Tuple tuple = Tuple::None;

  Type() = default;
  Type(DType element, Tuple fields = Tuple::None) : dtype(element), tuple(fields) {}  // NOLINT
  bool operator==(const Type&) const = default;
};

using Number = std::variant<bool, int64_t, double>;

constexpr bool isFloating(DType dtype) { return dtype >= DType::Half; }
constexpr bool isNarrowFloat(DType dtype) {
  return dtype == DType::Half || dtype == DType::BFloat16;
}
// The type that arithmetic on this one runs in.
constexpr DType computeType(DType dtype) { return isNarrowFloat(dtype) ? DType::Float : dtype; }

int byteSize(Type type);
std::string toString(Type type);  // PyTorch's name: "float32", "bfloat16"
std::string toString(const Number& number);
double toDouble(const Number& number);

}  // namespace fuser
