// Computing a producer inside its consumers' loops.
//
// Inlining stops at the producer's own reduction axis, at a vectorized or unrolled axis, at an axis
// that the two tensors do not share, and at one that must persist: where x feeds both sum(x) and
// x / sum(x), the loop over x cannot also be the loop of the division.
#pragma once

#include <vector>

#include "ir/fusion.h"

namespace fuser {

enum class Invariants : uint8_t {
  Recompute,  // a broadcast is inlined in the loop that it meets
  Hoist       // it stays outside that loop, unless the loop is spread over threads or blocks
};

// How far each tensor can be inlined, by its number. No position exceeds the tensor's entry in
// `limits`, if that is given.
std::vector<int> furthestInlinePositions(const Fusion& fusion,
                                         Invariants invariants = Invariants::Recompute,
                                         const std::vector<int>& limits = {});

void inlineMost(Fusion& fusion, Invariants invariants = Invariants::Recompute);

// Throws a UserError that names the axis if the tensor cannot go that far. -1 is past the last
// axis.
void inlineAt(Tensor& tensor, int position);

}  // namespace fuser
