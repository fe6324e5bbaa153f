// From a program to fusion IR, once its inputs are known.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "ir/fusion.h"

namespace fuser {

struct Program;

// An integer is a size. A float or a bool is a 0-dim Argument tensor, of float64 or bool.
using ScalarInput = std::variant<Expr, Tensor*>;

// Adds the program's ops, outputs and writes to the fusion, setting `fusion.statement` as it goes.
// A tensor is an Input, whose layout has its strides, or an Argument for a 0-dim tensor on the
// host. Throws Unsupported for whatever PyTorch should run, which includes all that eager refuses.
void translate(const Program& program, Fusion& fusion, const std::vector<Tensor*>& tensors,
               const std::vector<ScalarInput>& scalars);

// Whether the front end expects a size, or an integer scalar, to change between calls.
bool isDynamicSize(const Program& program, int tensor, int axis);
bool isDynamicScalar(const Program& program, int scalar);

// The op's name without namespace or overload, such as "rsqrt". Empty for a view.
std::string statementName(const Program& program, int statement);

}  // namespace fuser
