// Giving tensors the loops of a reference.
#pragma once

#include <vector>

#include "id_model/id_graph.h"
#include "ir/fusion.h"

namespace fuser {

enum class StartFrom : uint8_t {
  Logical,
  LoopDomain  // update_loop_domain_only: what is scheduled already is kept
};

// Gives each tensor a loop domain that `graph` maps with `reference`, position by position. IDs
// that the tensor has are reused, and the transforms that it lacks are replayed, forward or
// backward. An axis that only the reference has becomes an extra ID: a real one if it is merged
// with the tensor's axes, else a broadcast, which costs no loop. Axes that only the tensor has go
// last.
//
// With the reference split(merge(N, M), 32), a tensor [n] gets split(merge(n, M'), 32).
//
// `graph` defaults to the exact one.
void scheduleLoopDomainsLike(const std::vector<Tensor*>& tensors, const Domain& reference,
                             StartFrom start = StartFrom::Logical, const IdGraph* graph = nullptr);

// Copies the parallel types of the reference's loop IDs, position by position.
void parallelizeLike(const std::vector<Tensor*>& tensors, const Domain& reference);

}  // namespace fuser
