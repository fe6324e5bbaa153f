// Between PyTorch's dtypes and ours.
#pragma once

#include <c10/core/ScalarType.h>

#include <iterator>
#include <optional>

#include "ir/type.h"

namespace fuser {

// By DType.
inline constexpr c10::ScalarType kScalarTypes[] = {
    c10::kBool, c10::kByte, c10::kChar,     c10::kShort, c10::kInt,
    c10::kLong, c10::kHalf, c10::kBFloat16, c10::kFloat, c10::kDouble};

inline c10::ScalarType toScalarType(DType dtype) { return kScalarTypes[static_cast<int>(dtype)]; }

// Empty for the types that kernels lack.
inline std::optional<DType> toDType(c10::ScalarType type) {
  for (int i = static_cast<int>(std::size(kScalarTypes)) - 1; i >= 0; --i) {
    if (kScalarTypes[i] == type) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace fuser
