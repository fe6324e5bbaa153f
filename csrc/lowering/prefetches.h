// Asking the L2 cache for what a kernel will load, at a time when it cannot load it yet.
#pragma once

#include <functional>
#include <vector>

#include "lowering/kernel_ir.h"

namespace fuser {

// For the vectors of each wanted load whose addresses and masks come from steady buffers alone,
// in the first iteration of each loop that is not unrolled.
std::vector<Statement> prefetchesOf(const Fusion& fusion, const std::vector<Statement>& statements,
                                    const std::function<bool(const Tensor&)>& wanted);

}  // namespace fuser
