// Programmatic dependent launch. A kernel lets the next one start, loads its first weights into
// registers, and only then waits for the one before, so memory stays busy between them.
//
// Several kernels are then resident at once, and temporaries share memory. So only steady buffers
// are loaded before the wait, and every kernel of the chain waits.
#pragma once

#include "lowering/kernel_ir.h"

namespace fuser {

// With `startsNextLate` it lets the next one start only after its own wait, so at most one waits.
void overlapWithNeighbours(KernelIr& kernel, bool startsNextLate);

}  // namespace fuser
