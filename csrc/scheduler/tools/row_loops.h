// The loops of a kernel that reduces along rows, for both schedulers that make one.
//
//   [batches: blocks] [rows: blocks, threads y, serial] [nested: cluster, threads y, serial]
//   [columns: split, cluster, threads x, steps, unroll, vector]
//
// Most of these are absent from any one kernel.
#pragma once

#include <vector>

#include "scheduler/tools/reductions.h"
#include "scheduler/tools/staging.h"
#include "scheduler/tools/traffic.h"

namespace fuser {

struct RowShape {
  std::string scheduler;
  int vector = 1;
  std::optional<TransformSpec> align;  // shifts each row so that its vectors are aligned
  std::optional<Staging> staging;      // or passes a block's rows through shared memory
  int64_t fewestThreads = 8;           // for a row, or their accesses would not fill sectors
  int64_t threadsX = 1;
  int64_t unroll = 1;  // vectors that a thread loads at once
  // The row is walked in steps, and read again by each pass. Otherwise `unroll` covers it.
  bool streams = false;
  int64_t cluster = 1;
  int64_t threadsY = 1;
  bool clusterIsNested = false;  // its blocks divide the nested axes, and not the row
  // Blocks that leave partial results: along a row, or if there are column sums, across the rows.
  int64_t splitFactor = 1;

  Memory persistentIn = Memory::Local;  // the full-size loads, unless the row streams
  bool recomputes = false;              // each pass starts again from those
  bool prefetches = false;
  int minimumBlocks = 0;
};

// Whether rows of odd width get whole vectors, by `align` or `staging`, or are read as scalars.
enum class OddRows : uint8_t { Widen, Scalar };
// Sets the vector width, and the alignment or the staging. Returns the vectors in a row.
int64_t describeRows(const FlatFusion& flat, const Reductions& reductions, const Traffic& traffic,
                     const Device& device, RowShape& shape, OddRows odd = OddRows::Widen);

// Sets threadsX and unroll to cover `vectors` with few idle threads, and with unroll near `wanted`.
// Returns false if the limits do not allow that.
struct Cover {
  int64_t vectors = 1;
  int64_t wanted = 1;
  int64_t mostUnroll = 1;
  int64_t mostThreads = 1;
};
bool coverRow(const Cover& cover, RowShape& shape);

// How many of the `rows` a block of up to `threads` takes side by side. If their number is symbolic
// the answer does not depend on it, so that one kernel serves every batch size.
int64_t rowsTogether(const FlatFusion& flat, AxisSet rows, const RowShape& shape, int64_t threads);

ScheduledKernels scheduleRows(const FlatFusion& flat, const RowShape& shape, const Device& device);

}  // namespace fuser
