// From the shape of a product's tiles to its kernel.
#pragma once

#include <vector>

#include "scheduler/scheduler.h"

namespace fuser {

// The roles of the axes in x[tokens, k] times weight[rows, k]. The weight is the larger operand,
// and both have the batch axes. Each list goes from the outermost axis to the innermost.
struct ProductAxes {
  std::vector<int> batch;
  std::vector<int> tokens;
  std::vector<int> rows;
  std::vector<int> k;
};

// A block takes `turns` tiles of rows. For a tile, each thread loads `unroll` runs of `run`
// elements along K at once, for each of its rows, and does so `steps` times.
struct ProductShape {
  ProductTile tile;
  int64_t run = 4;
  int64_t unroll = 1;
  int64_t pairDistance = 1;  // along K, of two weights that go into one register
  Expr steps = 1;
  int64_t turns = 1;
  Expr tokenBlocks = 1;
  int minimumBlocks = 0;
};

// Which of the product's two operands is its weight.
int weightOperand(const FlatFusion& flat, const FlatValue& product);

ScheduledKernel scheduleProducts(const FlatFusion& flat, const ProductAxes& axes,
                                 const ProductShape& shape);

}  // namespace fuser
