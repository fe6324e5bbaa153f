// Runs a program op by op through PyTorch's dispatcher.
//
// This is at once the fallback, the CPU kernel, the fake kernel, the tests' reference, and the path
// of a call that needs gradients.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "program/program.h"

namespace fuser {

// The arguments must fit the program's inputs. Sizes and scalars may be symbolic.
std::vector<at::Tensor> interpret(const Program& program, at::TensorList written,
                                  at::TensorList tensors, c10::ArrayRef<at::Scalar> scalars);

}  // namespace fuser
