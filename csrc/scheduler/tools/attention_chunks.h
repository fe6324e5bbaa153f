// From the shape of attention's chunks to its kernels.
#pragma once

#include <vector>

#include "scheduler/scheduler.h"

namespace fuser {

struct AttentionShape {
  int mean = 0;  // the value
  std::vector<int> batch;
  std::vector<int> queries;  // that the logits have and the values lack
  std::vector<int> positions;
  std::vector<int> keyWidth;  // that the reductions before the softmax run along
  std::vector<int> valueWidth;

  int64_t vector = 1;
  int64_t lanes = 1;
  int64_t keyVectors = 1;  // in each thread, for one position
  int64_t threadsY = 1;
  int64_t unroll = 1;
  int64_t queriesEach = 1;
  Expr chunks = 1;
  int minimumBlocks = 0;
};

ScheduledKernels scheduleAttention(const FlatFusion& flat, const AttentionShape& shape,
                                   const Device& device);

}  // namespace fuser
