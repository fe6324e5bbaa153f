// One block of a TorchScript graph, as the region finder sees it.
#pragma once

#include <unordered_set>
#include <vector>

#include "program/regions.h"
#include "torch/script/facts.h"

namespace fuser {

struct BlockGraph {
  OpGraph graph;
  std::vector<jit::Value*> values;  // by the graph's value; null for one that the block lacks
  // By the graph's node: what to run if it is left to PyTorch. A split comes with its ListUnpack.
  std::vector<std::vector<jit::Node*>> nodes;
  // Profiling nodes and lists, which the graph looks through. Each is needed only just before a
  // reader that is left to PyTorch.
  std::unordered_set<const jit::Node*> glue;
  std::unordered_set<const jit::Node*> rewritten;  // in-place ops that became pure
};

// May add nodes to the block, none of which changes what it computes.
BlockGraph describeBlock(jit::Block* block, const ScriptFacts& facts);

// The node's inputs, and what the blocks within it read from outside them.
std::vector<jit::Value*> valuesRead(jit::Node* node);

// The name that the table of ops has, or would have, for the node's op.
std::string tableName(const jit::Node* node);

}  // namespace fuser
