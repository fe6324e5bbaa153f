// Attention by FMA. A block takes a chunk of the positions into its registers, with lanes along the
// width, and all the queries that share those keys and values.
#pragma once

#include "scheduler/tools/attention_rewriter.h"

namespace fuser {

struct AttentionChunks {
  int64_t vector = 1;
  int64_t lanes = 1;
  int64_t keyVectors = 1;  // in each thread, for one position
  int64_t threadsY = 1;
  int64_t unroll = 1;
  int64_t queriesEach = 1;
  Expr chunks = 1;
  int minimumBlocks = 0;
};

ScheduledKernels scheduleAttention(const FlatFusion& flat, const AttentionAxes& axes,
                                   const AttentionChunks& shape, const Device& device);

}  // namespace fuser
