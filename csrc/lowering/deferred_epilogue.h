// Lets a large matmul's epilogue run beside the tensor cores, which are at the next tile by then.
#pragma once

#include "lowering/kernel_ir.h"

namespace fuser {

// Has each iteration of the loop over the pieces start a step along K. One with loads also
// prefetches the next one's, and starts a second step while it waits. Buffer `staged` is in shared
// memory.
void interleaveWithMainloop(KernelIr& epilogue, int staged);

}  // namespace fuser
