#include "ir/type.h"

#include <array>
#include <cfloat>
#include <charconv>

#include "support/enum_table.h"
#include "support/text.h"

namespace fuser {
namespace {

using Kind = DTypeInfo::Kind;
using Encoding = DTypeInfo::Encoding;

// The build asks PyTorch whether a cast that overflows float8_e4m3fn gives 448 or NaN.
#ifdef FUSER_E4M3_SATURATES
constexpr std::string_view kE4M3 = "SaturatingFloat8E4M3";
#else
constexpr std::string_view kE4M3 = "Float8E4M3";
#endif
// And whether a cast to float8_e8m0fnu takes a subnormal float to the nearest code, or up.
#ifdef FUSER_E8M0_IS_NEAREST
constexpr std::string_view kE8M0 = "NearestFloat8E8M0";
#else
constexpr std::string_view kE8M0 = "Float8E8M0";
#endif

constexpr DTypeInfo kDTypes[] = {
    {DType::Bool, "bool", "bool", 11, Kind::Bool, 1, 1, 1, DType::Bool},
    {DType::UInt8, "uint8", "uint8_t", 0, Kind::Unsigned, 1, 8, UINT8_MAX, DType::UInt8},
    {DType::Int8, "int8", "int8_t", 1, Kind::Signed, 1, 7, INT8_MAX, DType::Int8},
    {DType::Int16, "int16", "int16_t", 2, Kind::Signed, 2, 15, INT16_MAX, DType::Int16},
    {DType::Int32, "int32", "int32_t", 3, Kind::Signed, 4, 31, INT32_MAX, DType::Int32},
    {DType::Int64, "int64", "int64_t", 4, Kind::Signed, 8, 63, 0x1p63, DType::Int64},
    {DType::Half, "float16", "Half", 5, Kind::Floating, 2, 11, 65504, DType::Float},
    {DType::BFloat16, "bfloat16", "BFloat16", 15, Kind::Floating, 2, 8, 0x1.fep127, DType::Float},
    {DType::Float, "float32", "float", 6, Kind::Floating, 4, 24, FLT_MAX, DType::Float},
    {DType::Double, "float64", "double", 7, Kind::Floating, 8, 53, DBL_MAX, DType::Double},
    {DType::Float8E4M3, "float8_e4m3fn", kE4M3, 24, Kind::Floating, 1, 4, 448, DType::Float,
     Encoding::NoInfinity},
    {DType::Float8E5M2, "float8_e5m2", "Float8E5M2", 23, Kind::Floating, 1, 3, 57344, DType::Float},
    {DType::Float8E8M0, "float8_e8m0fnu", kE8M0, 44, Kind::Floating, 1, 1, 0x1p127, DType::Float,
     Encoding::PowersOfTwo},
};
static_assert(hasEveryRow<kDTypes, &DTypeInfo::dtype>());

constexpr TupleInfo kTuples[] = {
    {Tuple::None, "", "", 1},
    {Tuple::Moments, "moments of ", "MomentsOf", 3},
    {Tuple::MaxSum, "max and sum of ", "MaxSumOf", 2},
    {Tuple::Indexed, "indexed ", "IndexedOf", 2},
    {Tuple::Fragment, "fragment of ", "FragmentOf", 4},
    {Tuple::Single, "single ", "SingleOf", 2},
    {Tuple::Pair, "pair of ", "PairOf", 3},
    {Tuple::Triple, "triple of ", "TripleOf", 4},
    {Tuple::Quadruple, "quadruple of ", "QuadrupleOf", 5},
};
static_assert(hasEveryRow<kTuples, &TupleInfo::tuple>());

}  // namespace

const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<size_t>(dtype)]; }
const TupleInfo& info(Tuple tuple) { return kTuples[static_cast<size_t>(tuple)]; }
std::span<const DTypeInfo> allDTypes() { return kDTypes; }

std::optional<DType> findDType(std::string_view name) {
  for (const DTypeInfo& row : kDTypes) {
    if (row.name == name) return row.dtype;
  }
  return std::nullopt;
}

int byteSize(Type type) {
  // A value is padded to the size of its position.
  const DType widest = type.tuple == Tuple::Indexed ? DType::Int64 : type.dtype;
  return info(type.tuple).fields * info(widest).bytes;
}

std::string toString(Type type) { return str(info(type.tuple).prefix, info(type.dtype).name); }

std::string toString(const Number& number) {
  if (const auto* flag = std::get_if<bool>(&number)) return *flag ? "true" : "false";
  if (const auto* whole = std::get_if<int64_t>(&number)) return std::to_string(*whole);
  std::array<char, 32> digits{};
  return {digits.begin(), std::to_chars(digits.begin(), digits.end(), toDouble(number)).ptr};
}

double toDouble(const Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

}  // namespace fuser
