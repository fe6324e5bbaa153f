// Rewrites of one kernel's flat IR.
#pragma once

#include "flat/flat_fusion.h"
#include "support/device.h"

namespace fuser {

// Runs the passes below in order, and in strict mode the verifier after each. Throws a Refusal if
// the kernel would overwrite an input too early.
void runFlatPasses(FlatFusion& flat, const Device& device);

// Turns a choice between two like computations on masked loads into one computation.
void mergeBranches(FlatFusion& flat);

// Orders the axes as the largest accesses lie in memory, and joins neighbours that nothing tells
// apart, so that a contiguous [2, 3, 4] is one axis of 24.
void arrangeAxes(FlatFusion& flat);

// Marks the divisions whose divisor is the same all along the innermost axis, as a row's norm is,
// or along the reduced axes.
void shareDivisors(FlatFusion& flat);

// A table that is too large for the cache to keep, such as an attention bias that every batch adds,
// is taken a tile at a time. The tiles become the outermost axis, so its readers run together. A
// table whose rows are gathered or scattered is likewise taken a few columns at a time.
void tileForReuse(FlatFusion& flat, int64_t cacheBytes);

// Splits the axes of a product where masks change, and unrolls one along which its sums repeat.
void pairRows(FlatFusion& flat);

}  // namespace fuser
