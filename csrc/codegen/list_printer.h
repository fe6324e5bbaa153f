// A kernel whose blocks each look up an item of a list in a table, and run one block's work on it.
//
//   FUSER_DEVICE void work(float* b0, const float* __restrict__ b1, Index n0) { ... }
//   struct Item { ListPlace place; float* b0; };
//   FUSER_KERNEL(256, 0) fuser_mul(FUSER_IN_PLACE ListTable<Item, 255> table, const float* b1) {
//     const Item& item = table.itemOfBlock();
//     const Index chunk = blockIdx.x - item.place.firstBlock;
//     const Index length = lengthOfChunk<8192>(item.place, chunk);
//     work(item.b0 + 8192 * chunk, b1, length);
//   }
#pragma once

#include <string>
#include <vector>

#include "codegen/printer.h"

namespace fuser {

// A buffer or an argument of the block's work. Each takes 8 bytes, in an item or after the table.
struct ListParameter {
  std::string type;
  bool isShared = false;  // by all items, so it is not in the table
  int64_t step = 0;       // elements from one chunk to the next
};

struct ListKernelText {
  std::string name;
  int threads = 1;
  int minimumBlocks = 0;
  int capacity = 1;   // of the table
  int64_t chunk = 0;  // with 0, an item has one block
  Expr length;        // the symbol for the elements that a block has
  std::vector<ListParameter> buffers;
  std::vector<ListParameter> arguments;
};

constexpr const char* kListWork = "work";  // the name that `work` must be printed with

std::string printListKernel(const PrintedKernel& work, const ListKernelText& kernel);

}  // namespace fuser
