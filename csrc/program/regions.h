// The region finder: which ops of a front end's graph become which programs.
//
// Unfused ops keep their order. The fusible ops between two of them form one region, which is
// therefore convex. A fusible op may first move past a few unfused ones, to join its neighbours.
// Views, scalar arithmetic, factories and widening casts cost nothing in a kernel, so each region
// has its own copy of those it reads.
#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "program/program.h"

namespace fuser {

// A straight line of ops, in the order in which they run. A value that no node yields is an input.
struct OpGraph {
  struct Value {
    // Empty for what no program can take: an object, a tuple, a complex or sparse tensor.
    std::optional<ValueKind> kind;
    std::optional<DType> dtype;  // recorded if the value is an output of a region
    // Likewise. Axes from the outermost in memory. Without it, an output gets eager's order.
    std::optional<std::vector<int>> order;
    bool dynamic = false;          // an integer that is expected to change
    std::vector<int> dynamicAxes;  // a tensor's sizes that are
  };

  struct Node {
    // "aten.add.Tensor", "aten.relu.default", "scalar.mul", "fuser.uniform.default". A write is
    // "aten.copy_.default"(destination, source) with no results; later nodes read the destination.
    std::string op;
    // Operand::Value holds a position in `values`. A node that is not fusible only has to list the
    // values that it reads.
    std::vector<Operand> operands;
    std::vector<std::pair<std::string, Operand>> keywords;
    // One for each tensor of a tuple or list, in order; Program::Statement::kUnused for none.
    std::vector<int> results;
    std::string device;    // of its results; ops on different devices never share a region
    std::string refusal;   // if not empty, why the front end leaves the node to PyTorch
    bool barrier = false;  // it has side effects: it is left to PyTorch, and nothing moves past it
    bool aliases = false;  // it is left to PyTorch, and a result may be a view of its first operand
    bool copies = false;   // an op that may return a view (reshape, contiguous, to) does not here
    // It is left to PyTorch, is pure, and costs nothing, so it may run as early as it can.
    bool trivial = false;
    bool cheap = false;    // each region that reads it should compute it, rather than load it
    bool rounded = false;  // its 16-bit results are rounded for all their readers
    // It starts a kernel, as a large matmul does, so it goes with its readers, not its operands.
    bool leads = false;
    bool startsSpan = false;  // no node before it shares a region with it, or with one after it
  };

  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<int> outputs;  // the values that are needed afterwards
  bool eagerRounding = false;
  bool dtypesMayChange = false;  // they are only what was seen so far, so no program records them
};

// outputs = run_(program, written, tensors, scalars), or run(...) if nothing is written.
struct Region {
  std::string program;
  std::vector<int> written;  // these four hold values of the graph
  std::vector<int> tensors;
  std::vector<int> scalars;
  std::vector<int> outputs;
  std::vector<int> nodes;  // the node that each statement comes from
  std::string device;
};

struct Partition {
  // One of the two is -1.
  struct Step {
    int node = -1;
    int region = -1;
  };
  struct Unfused {
    int node = 0;
    std::string reason;
  };

  std::vector<Region> regions;
  std::vector<Step> steps;       // the new graph, in order; a node that is not here is not needed
  std::vector<Unfused> unfused;  // views and scalar arithmetic aside
};

Partition findRegions(const OpGraph& graph);

// The names of the ops in the table, sorted.
std::vector<std::string> supportedOps();

}  // namespace fuser
