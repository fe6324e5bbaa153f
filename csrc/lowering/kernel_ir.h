// A kernel as statements: what lowering makes, and the printer prints.
#pragma once

#include <algorithm>
#include <map>
#include <unordered_map>
#include <vector>

#include "ir/fusion.h"

namespace fuser {

// One element of a tensor's memory. Where `condition` fails, reading gives 0 and writing does
// nothing.
struct TensorIndex {
  const Tensor* tensor = nullptr;
  Expr index;
  Expr condition = 1;
};

// The threads that reduce together.
struct ThreadGroup {
  bool alongX = false;
  bool alongY = false;
  bool acrossCluster = false;

  bool operator==(const ThreadGroup&) const = default;
};

struct Statement {
  enum class Kind : uint8_t {
    For,           // `index` from 0 to `extent`, over `body`, or back if `descends`
    If,            // `condition`, `body`, `otherwise`
    Declare,       // the registers of `target`
    Clear,         // them again, if they are packed
    Bind,          // the symbol `index` stands for the value of the operand from here on
    Assign,        // `target` gets, or accumulates, its tensor's op applied to `operands`
    LoadVector,    // `extent` elements from the operand on, to registers or to shared memory
    AssignVector,  // an Assign for each `index` below `extent`, stored or accumulated at once
    Prefetch,      // of the operand
    GroupReduce,   // each of `operands`, across `group`
    TileReduce,    // the operand, across the threads along K of its `op.tile`, into buffer `index`
    GroupScan,     // the registers of `target`, across `group`, in runs of `extent` elements
    GroupSort,     // likewise
    KeepPacked,    // `target`
    WaitCopies,
    Barrier,
    ClusterWait,
    StartNextKernel,
    WaitForPreviousKernel,
    Multiply  // one step along K of the mainloop that runs this epilogue
  };
  enum class Unroll : uint8_t { Never, Some, Always };

  Kind kind = Kind::Assign;
  TensorIndex target;
  std::vector<TensorIndex> operands;
  // Pad and Cat: whether each operand has the element. Iota: the value. Collect: the element.
  // CheckIndex: the extent, and whether to check. Scan: whether it takes in its last operand.
  std::vector<Expr> formulas;
  Expr index;
  Expr extent;
  Expr condition = 1;
  Unroll unroll = Unroll::Never;
  bool descends = false;
  ThreadGroup group;
  int64_t width = 1;  // of a GroupScan: the columns that a thread scans side by side
  std::vector<Statement> body;
  std::vector<Statement> otherwise;
};

// A tensor's registers, or its piece of shared memory.
struct Allocation {
  int64_t elements = 1;
  bool scalar = false;  // declared where it is assigned
  bool packed = false;  // filled by vector loads
  int64_t sharedOffset = 0;
};

struct KernelIr {
  const Fusion* fusion = nullptr;
  std::vector<Statement> body;
  std::unordered_map<const Tensor*, Allocation> allocations;
  struct Hardware {
    Expr index;  // 0 if it is not used
    Expr launched = 1;
  };
  std::map<Parallel, Hardware> hardware;
  int64_t sharedBytes = 0;
  bool isDependent = false;  // it overlaps the kernels before and after it
  bool wideIndices = false;  // 64 bits, not 32

  int launched(Parallel parallel) const {
    return static_cast<int>(hardware.at(parallel).launched.constant());
  }
};

// Whether the statement, or any inside it, satisfies `test`.
template <class Test>
bool anyStatement(const Statement& statement, const Test& test) {
  const auto inside = [&](const Statement& child) { return anyStatement(child, test); };
  return test(statement) || std::ranges::any_of(statement.body, inside) ||
         std::ranges::any_of(statement.otherwise, inside);
}

}  // namespace fuser
