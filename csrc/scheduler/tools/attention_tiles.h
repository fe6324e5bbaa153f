// Attention on the tensor cores: see codegen/device/attention.cuh. The warps of a cluster, and
// those of further chunks, take the positions in turn, so a half-filled cache keeps them all busy.
#pragma once

#include "scheduler/tools/attention_rewriter.h"

namespace fuser {

struct AttentionTiles {
  static constexpr int64_t kPositions = 16;  // that a warp takes at a time
  static constexpr int64_t kMostQueries = 8;
  static constexpr int64_t kVector = 8;
  // The width that one vector in each lane covers.
  static constexpr int64_t kKeyWidth = 4 * kVector;
  static constexpr int64_t kValueWidth = 8 * kVector;

  int scores = 0;  // the product of the queries and the keys
  int keys = 0;    // which of its operands those are
  DType dtype = DType::BFloat16;
  int64_t queriesEach = 1;
  int64_t keyVectors = 1;  // in each lane, for one position
  int64_t valueVectors = 1;
  int64_t unroll = 1;
  int64_t warps = 1;
  int64_t clusterBlocks = 1;
  int64_t chunks = 1;
  int minimumBlocks = 0;

  ProductTile softmaxTile() const;
};

ScheduledKernels scheduleAttention(const FlatFusion& flat, const AttentionAxes& axes,
                                   const AttentionTiles& shape, const Device& device);

}  // namespace fuser
