#include "scheduler/tools/quantized_weights.h"

#include <array>
#include <bit>
#include <cmath>

#include "flat/integer_range.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kTopBit = 128;  // of a byte
constexpr int64_t kByte = 255;
constexpr int64_t kExact = 256;      // either 16-bit float holds each integer up to here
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

bool isWithin(const FlatFusion& flat, int index, int64_t least, int64_t most) {
  const std::optional<IntegerRange> range = rangeOf(flat, index);
  return range && range->isWithin(least, most);
}

bool hasSevenBits(const FlatFusion& flat, int index) {
  return isWithin(flat, index, 0, kTopBit - 1) ||
         isWithin(flat, index, -kTopBit / 2, kTopBit / 2 - 1);
}

bool isCode(const FlatFusion& flat, int index) {
  const Type type = flat.values[index].type;
  return type == DType::Int8 || type == DType::UInt8 || hasSevenBits(flat, index);
}

// The integer that the value is, or is an exact cast of.
std::optional<int> smallInteger(const FlatFusion& flat, int index) {
  const auto isWide = [](const FlatValue& value) { return byteSize(value.type) > 1; };
  while (flat.values[index].op.kind == OpKind::Cast && isFloating(flat.values[index].type.dtype) &&
         isWide(flat.values[index]))
    index = flat.values[index].operands[0];
  return isWithin(flat, index, -kExact, kExact) ? std::optional(index) : std::nullopt;
}

// Whether `dtype` holds the value. Either 16-bit float holds the sixteenths up to 16.
bool fits(const FlatFusion& flat, int index, DType dtype) {
  const FlatValue& value = flat.values[beforeCastsToFloat(flat, index)];
  const double sixteenths = 16 * toDouble(value.op.value);
  const bool isShort = value.op.kind == OpKind::Constant && sixteenths == std::round(sixteenths) &&
                       std::abs(sixteenths) <= 2 * kTopBit;
  return value.type == dtype || isShort || smallConstant(flat, index);
}

// Joins a sum with a constant or a zero point to the code, if no rounding can come of it.
bool addExactly(const FlatFusion& flat, PairedWeight& weight, Math function, int other) {
  if (function == Math::Mul || !weight.steps.empty() || weight.zero) return false;
  if (const std::optional<int64_t> number = smallConstant(flat, other)) {
    const int64_t offset = weight.offset + (function == Math::Sub ? -*number : *number);
    if (offset > 0 || offset < -kTopBit) return false;
    weight.offset = offset;
    return true;
  }
  const std::optional<int> zero = smallInteger(flat, other);
  if (function != Math::Sub || !zero) return false;
  const IntegerRange code = rangeOf(flat, weight.code).value_or(IntegerRange());
  if (!isWithin(flat, *zero, code.high + weight.offset - kExact, code.low + weight.offset + kExact))
    return false;
  weight.zero = zero;
  return true;
}

// `isNarrow` says that the user's own arithmetic is in `dtype`, so that eager rounds each step.
std::optional<PairedWeight> parse(const FlatFusion& flat, int index, DType dtype, bool& isNarrow);

std::optional<PairedWeight> parseArithmetic(const FlatFusion& flat, int index, DType dtype,
                                            bool& isNarrow) {
  const FlatValue& value = flat.values[index];
  const Math function = value.op.math;
  const bool isFloat = value.type == DType::Float;
  if (value.op.kind != OpKind::Math || !(isFloat || cannotWrap(flat, index)) ||
      !contains(std::array{Math::Add, Math::Sub, Math::Mul}, function))
    return std::nullopt;
  const auto size = [&](int side) { return flat.estimate(flat.values[value.operands[side]].axes); };
  const int own = function != Math::Sub && size(1) > size(0) ? 1 : 0;
  const int other = value.operands[1 - own];
  if (!isFloat && size(1 - own) >= size(own)) return std::nullopt;
  std::optional<PairedWeight> weight = parse(flat, value.operands[own], dtype, isNarrow);
  if (!weight || addExactly(flat, *weight, function, other)) return weight;
  if (!isFloat || !fits(flat, other, dtype)) return std::nullopt;
  if (isNarrow || weight->steps.empty()) {
    weight->steps.push_back({function, {other}});
    return weight;
  }
  // In float32 eager rounds once, at the end, and so does an Fma.
  PairedWeight::Step& last = weight->steps.back();
  if (last.math != Math::Mul || function == Math::Mul) return std::nullopt;
  last = {Math::Fma, {last.operands[0], other}, function == Math::Sub};
  return weight;
}

std::optional<PairedWeight> parse(const FlatFusion& flat, int index, DType dtype, bool& isNarrow) {
  const FlatValue& value = flat.values[index];
  if (std::optional<PairedWeight> weight = parseArithmetic(flat, index, dtype, isNarrow))
    return weight;
  const bool keepsValue =
      value.type == dtype || value.type == DType::Float || cannotWrap(flat, index);
  if (value.op.kind == OpKind::Cast && keepsValue) {
    std::optional<PairedWeight> weight = parse(flat, value.operands[0], dtype, isNarrow);
    isNarrow |= weight && weight->steps.empty() && value.type == dtype;
    if (weight) return weight;
  }
  return isCode(flat, index) ? std::optional(PairedWeight{index}) : std::nullopt;
}

}  // namespace

std::optional<PairedWeight> findPairedWeight(const FlatFusion& flat, int value, DType dtype) {
  bool isNarrow = false;
  std::optional<PairedWeight> weight = parse(flat, value, dtype, isNarrow);
  if (weight) weight->isNarrow = isNarrow;
  return weight;
}

std::optional<Dequantizer::Codes> Dequantizer::paired(const PairedWeight& weight, DType dtype,
                                                      int pairAxis) {
  const std::optional<int> word = inLanes(weight.code, pairAxis);
  std::optional<Codes> codes;
  if (hasSevenBits(old_, weight.code)) {
    codes = ofSevenBits(weight, dtype, word);
  } else if (word) {
    codes = ofByte(weight, *word);
  }
  if (!codes) return std::nullopt;
  for (PairedWeight::Step step : weight.steps) {
    for (int& operand : step.operands) operand = side_.value(operand);
    if (step.subtracts)
      step.operands[1] = builder_.math(Math::Neg, {step.operands[1]}, DType::Float);
    codes->steps.push_back(std::move(step));
  }
  return codes;
}

std::optional<Dequantizer::Codes> Dequantizer::ofSevenBits(const PairedWeight& weight, DType dtype,
                                                           std::optional<int> word) {
  const IntegerRange range = rangeOf(old_, weight.code).value_or(IntegerRange());
  // Flipping the sign bit of a signed code adds this to it.
  const auto widest = static_cast<uint64_t>(std::max(-range.low, range.high + 1));
  const int64_t bias = range.low < 0 ? static_cast<int64_t>(std::bit_ceil(widest)) : 0;
  const int64_t base = dtype == DType::Half ? 1024 : 128;
  const int64_t excess = base + bias - weight.offset;
  if (excess > 2 * base) return std::nullopt;
  Codes codes{.arePairs = word.has_value()};
  if (bias == 0) {
    codes.value = word ? bits(Math::And, *word, (kTopBit - 1) * kLanes) : widened(weight.code);
  } else {
    codes.value =
        word ? bits(Math::And, bits(Math::Xor, *word, bias * kLanes), (2 * bias - 1) * kLanes)
             : bits(Math::Add, widened(weight.code), bias);
  }
  codes.steps = {{Math::Sub, {number(excess)}}};
  if (!weight.zero) return codes;
  const int zero = smallAsFloat(*weight.zero);
  if (isWithin(old_, *weight.zero, -excess, 2 * base - excess)) {
    codes.steps[0].operands = {builder_.math(Math::Add, {zero, number(excess)}, DType::Float)};
  } else {
    codes.steps.push_back({Math::Sub, {zero}});
  }
  return codes;
}

// A signed byte is its low bits less its top bit. An unsigned one is made signed first.
Dequantizer::Codes Dequantizer::ofByte(const PairedWeight& weight, int word) {
  const bool isSigned = old_.values[weight.code].type == DType::Int8;
  const int flipped = isSigned ? word : bits(Math::Xor, word, kTopBit * kLanes);
  Codes codes{bits(Math::And, flipped, (kTopBit - 1) * kLanes), true};
  codes.steps = {{Math::Sub, {bits(Math::And, flipped, kTopBit * kLanes)}}};
  const int64_t offset = weight.offset + (isSigned ? 0 : kTopBit);
  if (offset != 0) codes.steps.push_back({Math::Add, {number(offset)}});
  if (weight.zero) codes.steps.push_back({Math::Sub, {smallAsFloat(*weight.zero)}});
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
  if (old.op.kind != OpKind::Cast) return std::nullopt;
  if (old.type == DType::Int64 && cannotWrap(old_, index))
    return builder_.add({.op = old.op, .type = old.type, .operands = {widened(index)}});
  // A 16-bit float holds every value of one byte, so there is nothing to round.
  if (computeType(old.type.dtype) != DType::Float || isFloat8(old.type.dtype)) return std::nullopt;
  const int source = beforeCastsToFloat(old_, old.operands[0]);
  const DType from = old_.values[source].type.dtype;
  if (from == DType::Float8E4M3 || from == DType::Float8E5M2) return side_.value(source);
  if (!isWithin(old_, source, -kExact, kExact)) return std::nullopt;
  builder_.statement = old.statement;
  return smallAsFloat(source);
}

int Dequantizer::smallAsFloat(int index) {
  // The low bits of 1.5 * 2^23 count in ones.
  constexpr float kBase = 0x1.8p23F;
  const int word = bits(isWithin(old_, index, 0, kExact) ? Math::Or : Math::Add, widened(index),
                        std::bit_cast<int32_t>(kBase));
  const int sum = builder_.add({.op = {.kind = OpKind::BitCast, .source = DType::Int32},
                                .type = DType::Float,
                                .operands = {word}});
  return builder_.math(Math::Sub, {sum, builder_.constant(double{kBase}, DType::Float)},
                       DType::Float);
}

int Dequantizer::number(int64_t value) {
  return builder_.constant(static_cast<double>(value), DType::Float);
}

int Dequantizer::bits(Math function, int word, int64_t constant) {
  return builder_.math(function, {word, builder_.constant(constant, DType::Int32)}, DType::Int32);
}

// The integer's low 32 bits. Narrow arithmetic is done at that width too, in fewer instructions.
int Dequantizer::widened(int index) {
  const FlatValue& old = old_.values[index];
  const auto operand = [&](int position) { return widened(old.operands[position]); };
  if (old.op.kind == OpKind::Cast && cannotWrap(old_, index)) return operand(0);
  if (isMath(old, Math::Where)) {
    return builder_.math(Math::Where, {widenedCondition(old.operands[0]), operand(1), operand(2)},
                         DType::Int32);
  }
  const bool isShift = isMath(old, Math::ShiftRight) && byteSize(old.type) <= 4;
  const bool isSum = (isMath(old, Math::Add) || isMath(old, Math::Sub)) && cannotWrap(old_, index);
  if (isMath(old, Math::And) || isShift || isSum)
    return builder_.math(old.op.math, {operand(0), operand(1)}, DType::Int32);
  return builder_.add(
      {.op = {.kind = OpKind::Cast}, .type = DType::Int32, .operands = {side_.value(index)}});
}

int Dequantizer::widenedCondition(int index) {
  const FlatValue& old = old_.values[index];
  const auto isSmall = [&](int operand) { return rangeOf(old_, operand).has_value(); };
  if (old.op.kind != OpKind::Math || old.operands.size() != 2 ||
      !std::ranges::all_of(old.operands, isSmall))
    return side_.value(index);
  return builder_.math(old.op.math, {widened(old.operands[0]), widened(old.operands[1])},
                       DType::Bool);
}

}  // namespace fuser
