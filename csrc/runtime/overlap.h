// Kernels take their inputs to be distinct memory.
#pragma once

#include "runtime/executable.h"

namespace fuser {

// Throws Unsupported if a tensor at one of the `written` positions shares memory with another.
void requireNoOverlap(std::span<const TensorArgument> tensors, std::span<const int> written);

}  // namespace fuser
