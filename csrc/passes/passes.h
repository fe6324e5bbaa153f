// Rewrites of a whole fusion, before it is cut into kernels.
//
// Dead code and empty tensors need no pass: only what a store needs is ever looked at, and the
// factories of ir/ops.h never let an empty tensor reach one.
#pragma once

#include <vector>

#include "ir/fusion.h"
#include "support/device.h"

namespace fuser {

// Runs the passes below, in order.
void runPasses(Fusion& fusion, const Device& device);

// Turns cat([x, x]) into a repeat, and moves each repeat past the math that does not tell its
// copies apart: sin(repeat(x)) becomes repeat(sin(x)).
void moveRepeats(Fusion& fusion);

// Makes one reduction over a tuple out of two that follow each other, the maximum and the sum of a
// softmax or the mean and the variance of a norm, where a block cannot hold what they reduce.
void mergeReductions(Fusion& fusion, const Device& device);

// The order in memory that suits each tensor, by its number: that of the inputs it comes from.
// Each lists axes from the outermost to the innermost.
std::vector<std::vector<int>> naturalOrders(const Fusion& fusion);

}  // namespace fuser
