// From PyTorch's constants to a program's.
#pragma once

#include <ATen/core/ivalue.h>

#include <optional>

#include "program/program.h"

namespace fuser {

// `kind` is that of the schema's parameter. Empty for what a program cannot say.
std::optional<Operand> constantOperand(const c10::IValue& value, c10::TypeKind kind);

}  // namespace fuser
