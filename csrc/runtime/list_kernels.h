// Compiling the two kernels of a ListPlan.
#pragma once

#include "runtime/list_plan.h"

namespace fuser {

constexpr int64_t kListChunk = 8192;

struct ListKernel {
  // What a parameter is given: a column, or past the columns the partial results of a reduction.
  struct Operand {
    int column = 0;
    int elementBytes = 0;  // 0 for an argument
    bool isRead = false;
    bool isWritten = false;
    bool isShared = false;

    int accesses() const { return (isRead ? 1 : 0) + (isWritten ? 1 : 0); }
  };

  bool takesChunks = false;
  std::vector<Operand> operands;  // the buffers, and then the arguments
  int itemSlots = 1;
  int capacity = 1;  // of its table, in items
  KernelSource source;
  std::shared_ptr<const Kernel> kernel;
  std::vector<int> statements;
};

struct ListKernels {
  std::vector<ListColumn> columns;  // the inputs, and then the results
  int reductions = 0;
  std::vector<ListKernel> kernels;
};

ListKernels compileListKernels(const Program& program, std::span<const ListColumn> inputs,
                               bool isAligned, const Target& target);

}  // namespace fuser
