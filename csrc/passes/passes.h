// Rewrites of a whole fusion, before it is cut into kernels.
//
// Dead code and empty tensors need no pass: only what a store needs is ever looked at, and the
// factories of ir/ops.h never let an empty tensor reach one.
#pragma once

#include <vector>

#include "ir/fusion.h"
#include "support/device.h"

namespace fuser {

// A cat with up to this many parts can be one kernel that takes them side by side, if each is at
// least this long in memory.
constexpr int kFewParts = 8;
constexpr int64_t kShortestPart = 8;

// Runs the passes below, in order.
void runPasses(Fusion& fusion, const Device& device);

// Turns cat([x, x]) into a repeat, and moves each repeat past the math that does not tell its
// copies apart: sin(repeat(x)) becomes repeat(sin(x)).
void moveRepeats(Fusion& fusion);

// Makes one reduction of a softmax and the product that it weights, as in attention.
void mergeSoftmaxProducts(Fusion& fusion);

// On Hopper, makes a Matmul of each 16-bit product that has no batch and more than 32 rows and
// columns. Those with fewer are bound by memory.
void markLargeProducts(Fusion& fusion, const Device& device);

// Computes a mean and a variance in two passes, where a block can hold what they reduce.
void splitMoments(Fusion& fusion, const Device& device);

// Makes one reduction over a tuple out of two that follow each other, the maximum and the sum of a
// softmax or a mean and a variance that the user wrote out, where a block cannot hold the elements.
void mergeReductions(Fusion& fusion, const Device& device);

// Turns a reduction of a cat along another axis into a cat of reductions, so that the gradient of a
// gated unit's bias is summed by the kernel that makes the two halves.
void reduceParts(Fusion& fusion);

// Spells out a reduction over a small window, such as a pooling's 2 x 2 or a point's coordinates,
// as math on slices. A thread then takes a whole vector of windows.
void unrollWindows(Fusion& fusion);

// ---- What the passes and the segmenter ask about tensors

std::vector<int> reducedAxes(const Tensor& tensor);
// Whether it is a reduction, and no contraction.
bool isPlainReduction(const Tensor& tensor);

// How many elements are reduced together, and how many of those lie side by side in this order.
struct ReducedExtents {
  Expr size = 1;
  Expr run = 1;
  Expr span = 1;  // the elements of the outermost reduced axis and of all axes inside it
};
ReducedExtents reducedExtents(const Tensor& reduction, const std::vector<int>& order);
// Whether one block can keep those elements between two passes over them.
bool fitsInBlock(const Tensor& reduction, const std::vector<int>& order, const Device& device);

// The order in memory that suits each tensor, by its number: that of the inputs it comes from.
// Each lists axes from the outermost to the innermost.
std::vector<std::vector<int>> naturalOrders(const Fusion& fusion);

}  // namespace fuser
