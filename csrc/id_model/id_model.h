// Which axes are the same axis. Each function builds one graph, and changes nothing in the fusion.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "id_model/id_graph.h"
#include "ir/fusion.h"

namespace fuser {

enum class Mapping : uint8_t {
  Exact,  // a producer's axis with its consumer's, and clones; never a broadcast with a real axis
  AlmostExact,       // and an axis with itself split by 1, or merged with an axis of extent 1
  AlmostExactSplit,  // exact, and axes that other splits and merges give the same index
  Broadcast,         // exact, and a broadcast with the axis that it meets
  Permissive,        // and a merge that has a broadcast input with its other input
  Loop               // the axes that share a loop; nothing spreads
};

// A swizzle that only reorders loops maps its inputs with its outputs, unless the graph is to be
// used for replaying it.
enum class LoopSwizzles : uint8_t { LookThrough, Keep };

IdGraph buildGraph(const Fusion& fusion, Mapping mapping,
                   LoopSwizzles swizzles = LoopSwizzles::LookThrough);

// The permissive graph of one producer and one consumer, in which nothing that a third tensor does
// can map two axes that this op keeps apart. `exact` places the producer's extra IDs.
IdGraph buildPairGraph(const Tensor& producer, const Tensor& consumer, const IdGraph& exact);

// The split-split rule and its kin. With x split by 20 and the inner part by 5, and elsewhere x
// split by 5 and the outer part by 4, both give x / 20, x / 5 % 4 and x % 5: those are mapped.
void mapEqualIndices(IdGraph& graph);

// Two axes of one tensor in one group, as in y + y.t(): y is needed at two indices at once.
struct SelfMapping {
  const Tensor* tensor = nullptr;
  const Id* first = nullptr;
  const Id* second = nullptr;
};
std::optional<SelfMapping> findSelfMapping(const Fusion& fusion, const IdGraph& exact);

std::string toString(Mapping mapping);

}  // namespace fuser
