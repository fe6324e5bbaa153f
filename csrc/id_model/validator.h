// A second opinion on the graphs, for tests.
#pragma once

#include "ir/fusion.h"

namespace fuser {

// Throws an InternalError if the exact, almost-exact or permissive graph differs from a naive
// construction, or if, on small extents, a producer's ID and its consumer's that are grouped as
// exact can have different indices. Fusions too large for the naive way are passed over.
void validateGraphs(const Fusion& fusion);

}  // namespace fuser
