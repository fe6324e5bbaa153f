// Staging a tensor in registers or in shared memory. Both copies start with the logical domain.
#pragma once

#include "id_model/id_graph.h"
#include "ir/fusion.h"

namespace fuser {

// A copy of the tensor that all its consumers read instead.
Tensor* cacheAfter(Tensor& tensor, Memory memory);
// A copy of one operand that only this consumer reads.
Tensor* cacheOperand(Tensor& consumer, int operand, Memory memory);

// The tensor's own ID for each of `like`, or null: what its allocation domain is made from.
Domain idsLike(const Tensor& tensor, const Domain& like, const IdGraph& exact);

}  // namespace fuser
