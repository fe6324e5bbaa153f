// Cutting a fusion into kernels.
//
// Each materialization point starts as a kernel of its own, so this cannot fail. Neighbours, which
// feed each other or read the same memory, are then merged wherever a scheduler accepts the two
// together and expects them to be faster. A kernel merges once a round, so a chain takes log n
// rounds. Last, small kernels of one size merge though they share nothing, to save their launches.
//
// A product first takes what follows it. At the end, what only products read is computed by each of
// them where that is cheaper, and siblings.h lets kernels share a launch.
#pragma once

#include <string>
#include <vector>

#include "scheduler/scheduler.h"

namespace fuser {

struct Segment {
  FlatFusion flat;
  Proposal proposal;
  std::vector<std::string> cuts;  // why it is not merged with the segments that feed it
  bool isSibling = false;         // it may run in one launch with the segment before it
};

// In an order in which they can run.
std::vector<Segment> segment(Fusion& fusion, const Device& device);

}  // namespace fuser
