// Between PyTorch's dtypes and ours.
#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

#include "ir/type.h"

namespace fuser {

inline c10::ScalarType toScalarType(DType dtype) {
  return static_cast<c10::ScalarType>(info(dtype).scalarType);
}

// Empty for the types that kernels lack.
inline std::optional<DType> toDType(c10::ScalarType type) {
  for (const DTypeInfo& row : allDTypes()) {
    if (row.scalarType == static_cast<int>(type)) return row.dtype;
  }
  return std::nullopt;
}

}  // namespace fuser
