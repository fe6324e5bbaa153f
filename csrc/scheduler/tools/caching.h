// Staging a tensor in registers or in shared memory. Both copies start with the logical domain.
#pragma once

#include "ir/fusion.h"

namespace fuser {

// A copy of the tensor that all its consumers read instead.
Tensor* cacheAfter(Tensor& tensor, Memory memory);
// A copy of one operand that only this consumer reads.
Tensor* cacheOperand(Tensor& consumer, int operand, Memory memory);

}  // namespace fuser
