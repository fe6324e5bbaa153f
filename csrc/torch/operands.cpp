#include "torch/operands.h"

#include <ATen/core/Tensor.h>

#include "support/containers.h"
#include "torch/dtypes.h"

namespace fuser {
namespace {

using c10::TypeKind;

// An IValue holds dtypes, layouts and memory formats as integers.
std::optional<Operand> integerOperand(int64_t number, TypeKind kind) {
  if (kind == TypeKind::ScalarTypeType) {
    const std::optional<DType> dtype = toDType(static_cast<c10::ScalarType>(number));
    return dtype ? std::optional(Operand{*dtype}) : std::nullopt;
  }
  if (kind == TypeKind::LayoutType) {
    return number == 0 ? std::optional(Operand{"strided"}) : std::nullopt;
  }
  if (kind != TypeKind::MemoryFormatType) return Operand{number};
  const char* formats[] = {"contiguous_format", "preserve_format", "channels_last",
                           "channels_last_3d"};
  return number >= 0 && number < count(formats) ? std::optional(Operand{formats[number]})
                                                : std::nullopt;
}

}  // namespace

std::optional<Operand> constantOperand(const c10::IValue& value, TypeKind kind) {
  if (value.isNone()) return Operand{};
  if (value.isBool()) return Operand{value.toBool()};
  if (value.isInt()) return integerOperand(value.toInt(), kind);
  if (value.isDouble()) return Operand{value.toDouble()};
  if (value.isString()) return Operand{value.toStringRef()};
  if (value.isDevice()) return Operand{value.toDevice().str()};
  // A trace holds the 2 of `x * 2` as a tensor that promotes like a number.
  if (value.isTensor() && value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
    return constantOperand(value.toTensor().item(), TypeKind::NumberType);
  }
  if (!value.isList()) return std::nullopt;
  Operand::List items;
  for (const c10::IValue& item : value.toListRef()) {
    const std::optional<Operand> converted = constantOperand(item, TypeKind::NumberType);
    if (!converted) return std::nullopt;
    items.push_back(*converted);
  }
  return Operand{items};
}

}  // namespace fuser
