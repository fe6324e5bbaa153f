// Kernels that do not read each other share a launch: products of the same tensor, as for queries,
// keys and values, and short pointwise kernels.
#pragma once

#include <map>
#include <vector>

#include "segmenter/group_order.h"
#include "segmenter/segmenter.h"

namespace fuser {

// `segments` is by group. The siblings of each launch become one group, whose parts this returns.
std::map<int, std::vector<int>> joinSiblings(std::vector<Segment>& segments, GroupOrder& order,
                                             const Device& device);

}  // namespace fuser
