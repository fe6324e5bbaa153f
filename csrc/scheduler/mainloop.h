// What the mainloop of a large matmul, device/matmul.cuh, is told. Buffers are the whole program's.
#pragma once

#include <vector>

#include "ir/expr.h"
#include "ir/type.h"

namespace fuser {

// All in elements.
struct MatmulOperand {
  int buffer = 0;
  Expr offset;
  Expr lines;
  Expr length;  // of a line, whose elements are adjacent
  Expr stride;  // between lines
  bool isAlongK = true;
};

struct MatmulBias {
  int product = 0;
  int buffer = 0;
  Expr offset;
  Expr stride;
};

struct Mainloop {
  static constexpr int kThreads = 384;
  static constexpr int kSharedBytes = 231'584;
  static constexpr int64_t kTileSide = 256;  // of a cluster. Its products share the columns.

  DType dtype = DType::BFloat16;
  Expr m;
  Expr n;
  Expr k;
  MatmulOperand a;
  std::vector<MatmulOperand> b;  // one for each product
  std::vector<MatmulBias> biases;
  Expr clusters;
  int counter = 0;  // the buffer that counts the tiles taken
  int staged = 0;   // the one that stands for shared memory in the epilogue, and is never allocated
  bool defers = false;  // the epilogue, into the next tile's steps along K
  // Whether a warp shows the epilogue half of its rows at once, or else half of its columns.
  bool showsWholeRows = false;
};

}  // namespace fuser
