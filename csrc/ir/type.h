// Element types. Each enumerator has a row in a table of type.cpp.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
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
  Double,
  Float8E4M3,
  Float8E5M2,
  Float8E8M0
};

struct DTypeInfo {
  enum class Kind : uint8_t { Bool, Unsigned, Signed, Floating };
  enum class Encoding : uint8_t {
    Ieee,
    NoInfinity,   // the last code of each sign is NaN, and all others are finite
    PowersOfTwo,  // an exponent alone: no sign, no zero and no infinity
  };

  DType dtype;
  std::string_view name;        // PyTorch's: "float32", "bfloat16"
  std::string_view deviceName;  // in codegen/device/types.cuh
  int scalarType;               // its c10::ScalarType, whose numbers never change
  Kind kind;
  int bytes;
  int digits;  // binary ones, without the sign: a float's significand
  double largest;
  DType compute;                       // what it is in registers
  Encoding encoding = Encoding::Ieee;  // of a float
};

const DTypeInfo& info(DType dtype);
std::span<const DTypeInfo> allDTypes();
// By PyTorch's name.
std::optional<DType> findDType(std::string_view name);

// What a reduction carries. A reduction over a tuple yields one tensor of structs, which
// `Field` ops take apart, so that every op has exactly one output.
enum class Tuple : uint8_t {
  None,
  Moments,   // mean, sum of squared deviations, count
  MaxSum,    // maximum, sum of exp(x - maximum)
  Indexed,   // value, int64 position
  Fragment,  // a lane's share of the sums of one mma
  // What a Combiner takes: so many fields, and one more that is 0 if they stand for no element.
  Single,
  Pair,
  Triple,
  Quadruple
};

struct TupleInfo {
  Tuple tuple;
  std::string_view prefix;      // of the dtype's name
  std::string_view deviceName;  // a template in codegen/device/reducers.cuh
  int fields;
};

const TupleInfo& info(Tuple tuple);

struct Type {
  DType dtype = DType::Float;
  Tuple tuple = Tuple::None;

  Type() = default;
  Type(DType element, Tuple fields = Tuple::None) : dtype(element), tuple(fields) {}  // NOLINT
  bool operator==(const Type&) const = default;
};

using Number = std::variant<bool, int64_t, double>;

inline bool isFloating(DType dtype) { return info(dtype).kind == DTypeInfo::Kind::Floating; }
// The type that arithmetic on this one runs in.
inline DType computeType(DType dtype) { return info(dtype).compute; }
// Whether it is a float32 in registers, and narrower only in memory.
inline bool isNarrowFloat(DType dtype) { return computeType(dtype) != dtype; }
// These are only stored and converted: eager has no arithmetic on them, and a cast always rounds.
inline bool isFloat8(DType dtype) { return isFloating(dtype) && info(dtype).bytes == 1; }
inline bool hasZero(DType dtype) {
  return info(dtype).encoding != DTypeInfo::Encoding::PowersOfTwo;
}

int byteSize(Type type);
std::string toString(Type type);
std::string toString(const Number& number);
double toDouble(const Number& number);

}  // namespace fuser
