// Short rows by way of shared memory, if their width is odd or they are columns in memory.
//
// A row of 49 floats does not start at a multiple of 16 bytes, but each run of 4 rows does. A block
// moves such runs in whole vectors, and each row's threads take their scalars from shared memory.
// Where a tensor is contiguous across the rows, as the channels of an image are, the block likewise
// loads a tile of it along that other axis.
#pragma once

#include <vector>

#include "scheduler/tools/schedule_builder.h"
#include "scheduler/tools/traffic.h"

namespace fuser {

// How many rows a block may take.
struct Staging {
  int64_t multiple = 1;
  int64_t most = 1;
  bool transposes = false;
};
// For rows along the innermost axis. Empty unless some access is such a run, and it pays and fits.
std::optional<Staging> planStaging(const FlatFusion& flat, const Traffic& traffic,
                                   const Device& device);

// Empty unless every access that threads along a row would not coalesce is such a load.
std::optional<Staging> planTransposing(const FlatFusion& flat, const Traffic& traffic,
                                       const Device& device);

class StagedRows {
 public:
  // Adds the copies to the builder.
  StagedRows(ScheduleBuilder& builder, const FlatFusion& flat, Staging staging);

  // What the rows' threads read in place of this load.
  Tensor* scalarsOf(Tensor* load) const;
  // Whether it runs in the loops that move the run, and not in those of the rows.
  bool moves(const Tensor& tensor) const;

  // The loops that choose a block's run, and the axes within it.
  struct Run {
    std::vector<Reference::Axis> outer;
    Id* row = nullptr;
    Id* column = nullptr;
  };
  void schedule(Reference& loops, const Run& run, int64_t threadsX, int64_t threadsY) const;

 private:
  ScheduleBuilder& builder_;
  int vector_;
  bool transposes_;
  std::vector<Tensor*> movers_;
  std::vector<Tensor*> tiles_;
  std::vector<std::pair<Tensor*, Tensor*>> scalars_;  // by load
};

}  // namespace fuser
