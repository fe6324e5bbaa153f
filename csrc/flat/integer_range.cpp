#include "flat/integer_range.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace fuser {
namespace {

using Known = std::optional<IntegerRange>;

constexpr int kDeepest = 12;  // a value that is used twice is visited twice

Known find(const FlatFusion& flat, int index, int depth);

Known ofMath(Math function, Known a, Known b) {
  const auto isNatural = [](Known range) { return range && range->low >= 0; };
  if (function == Math::And && (isNatural(a) || isNatural(b))) {
    const auto most = [&](Known range) { return isNatural(range) ? range->high : INT64_MAX; };
    return IntegerRange{0, std::min(most(a), most(b))};
  }
  if (function == Math::ShiftRight && a) {
    const int64_t places = isNatural(b) ? std::min<int64_t>(b->low, 16) : 0;
    return IntegerRange{std::min<int64_t>(a->low >> places, 0),
                        std::max<int64_t>(a->high >> places, 0)};
  }
  if (!a || !b) return std::nullopt;
  const int64_t highest = std::max(a->high, b->high);
  if (function == Math::Where) return IntegerRange{std::min(a->low, b->low), highest};
  if (function == Math::Add) return IntegerRange{a->low + b->low, a->high + b->high};
  if (function == Math::Sub) return IntegerRange{a->low - b->high, a->high - b->low};
  if (!isNatural(a) || !isNatural(b)) return std::nullopt;
  if (function == Math::ShiftLeft && b->high < 16)
    return IntegerRange{a->low << b->low, a->high << b->high};
  if (function != Math::Or && function != Math::Xor) return std::nullopt;
  return IntegerRange{0, static_cast<int64_t>(std::bit_ceil<uint64_t>(highest + 1)) - 1};
}

IntegerRange limitsOf(DType dtype) {
  if (dtype == DType::UInt8) return {0, UINT8_MAX};
  return dtype == DType::Int8 ? IntegerRange{INT8_MIN, INT8_MAX}
                              : IntegerRange{INT16_MIN, INT16_MAX};
}

bool isInteger(const FlatValue& value) {
  return value.type.tuple == Tuple::None && !isFloating(value.type.dtype) &&
         value.type != DType::Bool;
}

// What its operands give, unless that may wrap around.
Known derive(const FlatFusion& flat, int index, int depth) {
  const FlatValue& value = flat.values[index];
  if (depth > kDeepest || !isInteger(value)) return std::nullopt;
  const auto fromLast = [&](int back) {
    return find(flat, value.operands.end()[-back], depth + 1);
  };
  Known range;
  if (value.op.kind == OpKind::Constant && std::abs(toDouble(value.op.value)) <= INT16_MAX) {
    const auto number = static_cast<int64_t>(toDouble(value.op.value));
    range = IntegerRange{number, number};
  } else if (value.op.kind == OpKind::Cast) {
    range = fromLast(1);
  } else if (value.op.kind == OpKind::Math && value.operands.size() > 1) {
    range = ofMath(value.op.math, fromLast(2), fromLast(1));
  }
  const IntegerRange limits = limitsOf(value.type.dtype);
  return range && range->isWithin(limits.low, limits.high) ? range : std::nullopt;
}

Known find(const FlatFusion& flat, int index, int depth) {
  const FlatValue& value = flat.values[index];
  const Known range = derive(flat, index, depth);
  return !range && isInteger(value) && byteSize(value.type) == 1 ? limitsOf(value.type.dtype)
                                                                 : range;
}

}  // namespace

std::optional<IntegerRange> rangeOf(const FlatFusion& flat, int value) {
  return find(flat, value, 0);
}

bool cannotWrap(const FlatFusion& flat, int value) { return derive(flat, value, 0).has_value(); }

}  // namespace fuser
