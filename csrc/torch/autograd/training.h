// A call of a program that needs gradients: kernels run forward, and a recorded program backward.
#pragma once

#include "torch/run.h"

namespace fuser {

// The call must write to nothing, and kernels must take its tensors.
std::vector<at::Tensor> runWithGradients(const ProgramCall& call);

}  // namespace fuser
