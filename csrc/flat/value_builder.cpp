#include "flat/value_builder.h"

#include <bit>

#include "support/containers.h"

namespace fuser {
namespace {

// Zeros of either sign are equal as numbers, but not as constants.
uint64_t bitsOf(const Number& number) { return std::bit_cast<uint64_t>(toDouble(number)); }

bool sameValue(const FlatValue& a, const FlatValue& b) {
  return a.op == b.op && bitsOf(a.op.value) == bitsOf(b.op.value) && a.type == b.type &&
         a.operands == b.operands && a.buffer == b.buffer && a.reduced == b.reduced &&
         a.ordered == b.ordered && (a.ordered == 0 || a.axes == b.axes);
}

}  // namespace

bool isPositiveZero(const Number& number) { return bitsOf(number) == 0; }

int ValueBuilder::add(FlatValue value) {
  size_t hash =
      value.op.expr.hash() + value.op.condition.hash() + value.buffer + bitsOf(value.op.value);
  // A scan or a sort keeps the axes that it is given, even if its operands lack them.
  if (value.ordered == 0) value.axes = 0;
  value.axes |= flat_.axesOf(value.op.expr) | flat_.axesOf(value.op.condition);
  for (const int operand : value.operands) {
    value.axes |= flat_.values[operand].axes;
    hash = hash * 31 + operand;
  }
  value.axes &= ~value.reduced;
  value.statement = statement;
  for (auto [entry, end] = byHash_.equal_range(hash); entry != end; ++entry) {
    if (sameValue(flat_.values[entry->second], value)) return entry->second;
  }
  flat_.values.push_back(std::move(value));
  return byHash_.emplace(hash, count(flat_.values) - 1)->second;
}

int ValueBuilder::constant(Number number, Type type) {
  const int value =
      add({.op = {.kind = OpKind::Constant, .value = number}, .type = computeType(type.dtype)});
  if (!isNarrowFloat(type.dtype) || (toDouble(number) == 0 && hasZero(type.dtype))) return value;
  return add({.op = {.kind = OpKind::Cast}, .type = type, .operands = {value}});
}

int ValueBuilder::truth(const Expr& condition) {
  return add({.op = {.kind = OpKind::Iota, .expr = condition}, .type = DType::Bool});
}

int ValueBuilder::math(Math function, std::vector<int> operands, Type type) {
  return add({.op = {.kind = OpKind::Math, .math = function},
              .type = computeType(type.dtype),
              .operands = std::move(operands)});
}

}  // namespace fuser
