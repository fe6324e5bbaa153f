// Staging a tensor in registers or in shared memory. Both copies start with the logical domain.
#pragma once

#include "id_model/id_graph.h"
#include "ir/fusion.h"

namespace fuser {

// A copy of the tensor that all its consumers read instead.
Tensor* cacheAfter(Tensor& tensor, Memory memory);
// A copy of one operand that only this consumer reads.
Tensor* cacheOperand(Tensor& consumer, int operand, Memory memory);

// Routes a load or a store through a tile of shared memory, so that the threads that touch global
// memory need not be those that compute with the element.
struct SharedTile {
  Tensor* tile = nullptr;    // for a load, the load itself
  Tensor* reader = nullptr;  // copies from the tile to registers
};
SharedTile routeThroughShared(Tensor& access);

// The tensor's own ID for each of `like`, or null: what its allocation domain is made from.
Domain idsLike(const Tensor& tensor, const Domain& like, const IdGraph& exact);

}  // namespace fuser
