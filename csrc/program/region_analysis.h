// The first two steps of the region finder: what each node is to it, and where each one goes.
#pragma once

#include <string>
#include <vector>

#include "program/regions.h"

namespace fuser {

enum class NodeUse : uint8_t {
  Dead,     // fusible, but nothing reads it
  Outside,  // left to PyTorch
  Fused,    // in exactly one region
  Write,    // likewise
  Free      // copied into each region that reads it, and kept outside too if it is needed there
};

struct NodeFacts {
  NodeUse use = NodeUse::Outside;
  std::string reason;  // why no region can hold it, if none can
  const OpDefinition* op = nullptr;
  std::vector<Operand> operands;  // if there is no `reason`, one for each parameter
  std::vector<int> reads;         // values
  bool isView = false;
  bool isBarrier = false;
  bool leads = false;
  // Which span between side effects it is in. Nothing moves from one to another. A change of
  // device starts one too, and so may the front end.
  int span = 0;

  bool isInRegion() const { return use == NodeUse::Fused || use == NodeUse::Write; }
};

struct GraphFacts {
  std::vector<NodeFacts> nodes;
  std::vector<int> producers;  // by value: a node, or -1
  std::vector<int> bases;      // by value: the value whose memory it is a view of, or itself
  std::vector<bool> isTensor;  // by value
};

GraphFacts classifyNodes(const OpGraph& graph);

// The slot of each node, in the order in which slots run. A node left to PyTorch runs right after
// the region of its slot.
std::vector<int> placeNodes(const GraphFacts& facts);

}  // namespace fuser
