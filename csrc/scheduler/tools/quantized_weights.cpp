#include "scheduler/tools/quantized_weights.h"

#include <array>
#include <bit>
#include <cmath>

#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kTopBit = 128;  // of a byte
constexpr int64_t kByte = 255;
constexpr int64_t kLanes = 0x10001;  // times a byte, it is that byte in both halves of a word

bool isMath(const FlatValue& value, Math function) {
  return value.op.kind == OpKind::Math && value.op.math == function;
}

int beforeCastsToFloat(const FlatFusion& flat, int index) {
  while (flat.values[index].op.kind == OpKind::Cast && flat.values[index].type == DType::Float)
    index = flat.values[index].operands[0];
  return index;
}

// A whole number of at most 128 is the same in every type that a cast of it is written to.
std::optional<int64_t> smallConstant(const FlatFusion& flat, int index) {
  const FlatValue& value = flat.values[index];
  if (value.op.kind == OpKind::Cast && value.type != DType::Bool && !isFloat8(value.type.dtype)) {
    const std::optional<int64_t> number = smallConstant(flat, value.operands[0]);
    return number >= 0 && number < kTopBit ? number : std::nullopt;
  }
  const double number = toDouble(value.op.value);
  if (value.op.kind != OpKind::Constant || number != std::round(number) ||
      std::abs(number) > kTopBit)
    return std::nullopt;
  return static_cast<int64_t>(number);
}

// Whether it is an integer from 0 to 127.
bool isSmall(const FlatFusion& flat, int index) {
  const FlatValue& value = flat.values[index];
  const auto small = [&](int operand) { return isSmall(flat, value.operands[operand]); };
  if (isFloating(value.type.dtype)) return false;
  if (const auto number = smallConstant(flat, index)) return *number >= 0 && *number < kTopBit;
  if (value.op.kind == OpKind::Cast) return small(0);
  if (isMath(value, Math::And)) return small(0) || small(1);
  if (isMath(value, Math::Where)) return small(1) && small(2);
  return isMath(value, Math::ShiftRight) &&
         (small(0) || (value.type == DType::UInt8 && smallConstant(flat, value.operands[1]) > 0));
}

bool isCode(const FlatFusion& flat, int index) {
  const Type type = flat.values[index].type;
  return type == DType::Int8 || type == DType::UInt8 || isSmall(flat, index);
}

// Whether `dtype` holds the value. Either 16-bit float holds the sixteenths up to 16.
bool fits(const FlatFusion& flat, int index, DType dtype) {
  const FlatValue& value = flat.values[beforeCastsToFloat(flat, index)];
  const double sixteenths = 16 * toDouble(value.op.value);
  const bool isShort = value.op.kind == OpKind::Constant && sixteenths == std::round(sixteenths) &&
                       std::abs(sixteenths) <= 2 * kTopBit;
  return value.type == dtype || isShort || smallConstant(flat, index);
}

// `isNarrow` says that the user's own arithmetic is in `dtype`, so that eager rounds each step.
std::optional<PairedWeight> parse(const FlatFusion& flat, int index, DType dtype, bool& isNarrow) {
  const FlatValue& value = flat.values[index];
  if (isMath(value, Math::Sub) && value.type != DType::UInt8 && isSmall(flat, value.operands[0])) {
    const std::optional<int64_t> zero = smallConstant(flat, value.operands[1]);
    if (zero >= 0 && zero < kTopBit) return PairedWeight{value.operands[0], -*zero};
  }
  if (isCode(flat, index)) return PairedWeight{index};
  if (value.op.kind == OpKind::Cast && (value.type == dtype || value.type == DType::Float)) {
    std::optional<PairedWeight> weight = parse(flat, value.operands[0], dtype, isNarrow);
    isNarrow |= weight && weight->steps.empty() && value.type == dtype;
    return weight;
  }
  const Math function = value.op.math;
  if (value.op.kind != OpKind::Math || value.type != DType::Float ||
      !contains(std::array{Math::Add, Math::Sub, Math::Mul}, function))
    return std::nullopt;
  const auto size = [&](int side) { return flat.estimate(flat.values[value.operands[side]].axes); };
  const int own = function != Math::Sub && size(1) > size(0) ? 1 : 0;
  const int other = value.operands[1 - own];
  std::optional<PairedWeight> weight = parse(flat, value.operands[own], dtype, isNarrow);
  if (!weight) return std::nullopt;
  const std::optional<int64_t> number = smallConstant(flat, other);
  const int64_t offset = weight->offset + number.value_or(0) * (function == Math::Sub ? -1 : 1);
  if (number && function != Math::Mul && weight->steps.empty() && offset <= 0 &&
      offset >= -kTopBit) {
    weight->offset = offset;
    return weight;
  }
  if (!fits(flat, other, dtype) || (!isNarrow && !weight->steps.empty())) return std::nullopt;
  weight->steps.push_back({function, other});
  return weight;
}

}  // namespace

std::optional<PairedWeight> findPairedWeight(const FlatFusion& flat, int value, DType dtype) {
  bool isNarrow = false;
  return parse(flat, value, dtype, isNarrow);
}

std::optional<Dequantizer::Codes> Dequantizer::paired(const PairedWeight& weight, DType dtype,
                                                      int pairAxis) {
  const auto constant = [&](int64_t number) {
    return builder_.constant(static_cast<double>(number), DType::Float);
  };
  const std::optional<int> word = inLanes(weight.code, pairAxis);
  Codes codes{.arePairs = word.has_value()};
  if (isSmall(old_, weight.code)) {
    const int64_t base = dtype == DType::Half ? 1024 : 128;
    codes.value = word ? bits(Math::And, *word, (kTopBit - 1) * kLanes) : widened(weight.code);
    codes.steps = {{Math::Sub, constant(base - weight.offset)}};
  } else if (word) {
    // A signed byte is its low bits less its top bit. An unsigned one is made signed first.
    const bool isSigned = old_.values[weight.code].type == DType::Int8;
    const int flipped = isSigned ? *word : bits(Math::Xor, *word, kTopBit * kLanes);
    codes.value = bits(Math::And, flipped, (kTopBit - 1) * kLanes);
    codes.steps = {{Math::Sub, bits(Math::And, flipped, kTopBit * kLanes)}};
    const int64_t offset = weight.offset + (isSigned ? 0 : kTopBit);
    if (offset != 0) codes.steps.push_back({Math::Add, constant(offset)});
  } else {
    return std::nullopt;
  }
  for (const auto& [math, operand] : weight.steps)
    codes.steps.push_back({math, side_.value(operand)});
  return codes;
}

// The low bytes of the integer for both weights of a pair, each at the start of a half of a word.
std::optional<int> Dequantizer::inLanes(int index, int pairAxis) {
  const FlatValue& old = old_.values[index];
  const int copy = side_.value(index);
  if (isFloating(old.type.dtype)) return std::nullopt;
  if ((flat_.values[copy].axes & only(pairAxis)) == 0) return inBothLanes(widened(index));
  if (old.op.kind == OpKind::Read) {
    const Expr address = flat_.values[copy].op.expr;
    // Registers follow memory, so the pair's axis must come right after one of two neighbours.
    const auto stride = [&](int axis) { return flat_.stride(address, axis); };
    const std::vector<int> axes = members(flat_.values[copy].axes);
    const auto innermost = std::ranges::find(axes, Expr(1), stride);
    if (byteSize(old.type) != 1 || old.type == DType::Bool || !old.operands.empty() ||
        stride(pairAxis) != 2 || std::ranges::count(axes, Expr(1), stride) != 1 ||
        std::ranges::count(axes, Expr(2), stride) != 1 || flat_.extent(*innermost) != 2)
      return std::nullopt;
    return builder_.add(
        {.op = {.kind = OpKind::PairBytes}, .type = DType::Int32, .operands = {copy}});
  }
  if (old.op.kind == OpKind::Cast)
    return old.type == DType::Bool ? std::nullopt : inLanes(old.operands[0], pairAxis);
  if (old.op.kind != OpKind::Math || old.operands.size() < 2) return std::nullopt;
  const auto isShared = [&](int operand) {
    return (flat_.values[side_.value(old.operands[operand])].axes & only(pairAxis)) == 0;
  };
  const Math function = old.op.math;
  const int first = function == Math::Where ? 1 : 0;
  const std::optional<int> a = inLanes(old.operands[first], pairAxis);
  if (a && (function == Math::ShiftLeft || function == Math::ShiftRight))
    return isShared(1) ? shiftedInLanes(old, *a) : std::nullopt;
  const std::optional<int> b = inLanes(old.operands[first + 1], pairAxis);
  if (!a || !b) return std::nullopt;
  if (function == Math::Where && isShared(0))
    return builder_.math(function, {side_.value(old.operands[0]), *a, *b}, DType::Int32);
  if (contains(std::array{Math::And, Math::Or, Math::Xor}, function))
    return builder_.math(function, {*a, *b}, DType::Int32);
  if (function != Math::Add && function != Math::Sub) return std::nullopt;
  // The ninth bit is there to be borrowed.
  const int left = bits(Math::Or, bits(Math::And, *a, kByte * kLanes), (kByte + 1) * kLanes);
  return builder_.math(function, {left, bits(Math::And, *b, kByte * kLanes)}, DType::Int32);
}

std::optional<int> Dequantizer::shiftedInLanes(const FlatValue& shift, int word) {
  const std::optional<int64_t> places = smallConstant(old_, shift.operands[1]);
  const bool isWithinByte = places >= 0 && places < 8;
  if (shift.op.math == Math::ShiftLeft) {
    if (!isWithinByte) return std::nullopt;
    return bits(Math::And, bits(Math::ShiftLeft, word, *places),
                (kByte << *places & kByte) * kLanes);
  }
  const auto withZeros = [&](int unsignedWord) {
    const int distance = widened(shift.operands[1]);
    const auto shifted = [&](int value) {
      return builder_.math(Math::ShiftRight, {value, distance}, DType::Int32);
    };
    const int kept = inBothLanes(shifted(builder_.constant(kByte, DType::Int32)));
    return builder_.math(Math::And, {shifted(unsignedWord), kept}, DType::Int32);
  };
  int source = shift.operands[0];
  while (old_.values[source].op.kind == OpKind::Cast && byteSize(old_.values[source].type) > 1)
    source = old_.values[source].operands[0];
  if (old_.values[source].type == DType::UInt8 && (isWithinByte || byteSize(shift.type) <= 4))
    return withZeros(word);
  if (shift.type != DType::Int8 || !isWithinByte) return std::nullopt;
  return bits(Math::Add, withZeros(bits(Math::Xor, word, kTopBit * kLanes)),
              (kByte + 1 - (kTopBit >> *places)) * kLanes);
}

int Dequantizer::inBothLanes(int byte) {
  return bits(Math::Mul, bits(Math::And, byte, kByte), kLanes);
}

std::optional<int> Dequantizer::cast(int index) {
  const FlatValue& old = old_.values[index];
  if (old.op.kind == OpKind::Cast && old.type == DType::Int64 && isSmall(old_, index))
    return builder_.add({.op = old.op, .type = old.type, .operands = {widened(index)}});
  // A 16-bit float holds every value of one byte, so there is nothing to round.
  if (old.op.kind != OpKind::Cast || computeType(old.type.dtype) != DType::Float ||
      isFloat8(old.type.dtype))
    return std::nullopt;
  const int source = beforeCastsToFloat(old_, old.operands[0]);
  const DType from = old_.values[source].type.dtype;
  if (from == DType::Float8E4M3 || from == DType::Float8E5M2) return side_.value(source);
  if (!isCode(old_, source)) return std::nullopt;
  const int code = widened(source);
  builder_.statement = old.statement;
  // The low bits of 1.5 * 2^23 count in ones.
  constexpr float kBase = 0x1.8p23F;
  const int word =
      bits(from == DType::Int8 ? Math::Add : Math::Or, code, std::bit_cast<int32_t>(kBase));
  const int sum = builder_.add({.op = {.kind = OpKind::BitCast, .source = DType::Int32},
                                .type = DType::Float,
                                .operands = {word}});
  return builder_.math(Math::Sub, {sum, builder_.constant(double{kBase}, DType::Float)},
                       DType::Float);
}

int Dequantizer::bits(Math function, int word, int64_t constant) {
  return builder_.math(function, {word, builder_.constant(constant, DType::Int32)}, DType::Int32);
}

// The integer as an int32. A nibble is cut from a byte at that width too, in fewer instructions.
int Dequantizer::widened(int index) {
  const FlatValue& old = old_.values[index];
  if (old.op.kind == OpKind::Cast && isSmall(old_, index)) return widened(old.operands[0]);
  if (isMath(old, Math::Where)) {
    return builder_.math(
        Math::Where,
        {side_.value(old.operands[0]), widened(old.operands[1]), widened(old.operands[2])},
        DType::Int32);
  }
  if (isMath(old, Math::And) || (isMath(old, Math::ShiftRight) && byteSize(old.type) <= 4))
    return builder_.math(old.op.math, {widened(old.operands[0]), widened(old.operands[1])},
                         DType::Int32);
  return builder_.add(
      {.op = {.kind = OpKind::Cast}, .type = DType::Int32, .operands = {side_.value(index)}});
}

}  // namespace fuser
