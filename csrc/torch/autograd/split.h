// Runs a program with one statement left to PyTorch, and the rest as programs around it.
//
// Backward of an embedding is a scatter, which kernels lack. That must not unfuse the norm behind
// it.
#pragma once

#include "program/regions.h"
#include "torch/run.h"

namespace fuser {

Partition splitAround(const Program& program, int statement);

// Autograd sees each step.
std::vector<at::Tensor> runSplit(const ProgramCall& call, const Partition& partition);

}  // namespace fuser
