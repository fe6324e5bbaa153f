// A tensor, with the op that computes it and its schedule.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/domain.h"
#include "ir/math.h"
#include "ir/type.h"

namespace fuser {

class Fusion;

enum class OpKind : uint8_t {
  Input,     // a tensor in global memory
  Constant,  // `value`
  Argument,  // the kernel argument at `position`
  Iota,      // `expr`, of the element's indices
  Math,
  Cast,
  Field,       // the field of a tuple at `position`
  CheckIndex,  // the operand; the kernel fails if `condition` holds and it is not in [0, `expr`)
  Reduce,      // over the logical axes of kind Reduction, which consumers see as broadcasts
  Partials,    // each block's partial result, along a new last axis of extent `expr`
  // The rest only move elements.
  Copy,
  Permute,
  Unsqueeze,
  Squeeze,
  Expand,
  Reshape,
  Slice,
  Pad,     // `value` outside the operand
  Cat,     // along the axis at `position`
  Gather,  // operand 0, with the other operands as its indices on the axes that `axes` omits
  Read     // operand 0 at the address `expr` where `condition` holds, else zero
};

// Ops with one operand, all of whose elements come from that operand.
constexpr bool isView(OpKind kind) { return kind >= OpKind::Copy && kind <= OpKind::Slice; }

enum class Reducer : uint8_t { Sum, Prod, Max, Min, Moments, MaxSum, ArgMax, ArgMin };

// What is computed, apart from the operands. A kind uses only the fields that its comment names.
struct Op {
  OpKind kind = OpKind::Copy;
  Math math = Math::Add;
  Reducer reducer = Reducer::Sum;
  Number value = false;
  int position = 0;
  // A Cast to 16 bits that is skipped unless its result is stored.
  bool optional = false;
  Expr expr;
  Expr condition = 1;
  // The symbols in `expr` and `condition`: one for each logical axis, and then one for each of the
  // last operands, whose value it stands for.
  std::vector<Expr> symbols;
  // For each axis of operand 0, the root axis that it is, or -1. Empty means the same position.
  std::vector<int> axes;

  bool operator==(const Op&) const = default;
};

enum class Memory : uint8_t { Local, Shared, Global };

// Where a tensor lies in one of its fusion's buffers. Both count elements.
struct Layout {
  int buffer = -1;
  Expr offset;
  Shape strides;  // by logical axis
};

class Tensor {
 public:
  Tensor(Fusion& owner, int ordinal) : fusion(owner), number(ordinal) {}

  Fusion& fusion;
  const int number;
  Type type;
  Op op;
  std::vector<Tensor*> operands;
  int statement = -1;  // the program statement that it comes from

  Domain root;        // the axes as its producers see them
  Domain logical;     // its shape
  Domain allocation;  // its order in shared or local memory; empty means the loop domain's
  Domain loop;
  Domain extra;  // IDs that the loop domain needs but the tensor does not have
  std::vector<const Transform*> transforms;  // all that connect those

  Memory memory = Memory::Local;
  Layout layout;           // if Global
  int inlinePosition = 0;  // how many of its loops it shares with its consumers
  // Its registers stay packed, and are unpacked again for each use, to keep their number down.
  bool staysPacked = false;
  // A load that asks the L2 cache for what the next iteration of its outermost serial loop will
  // read.
  bool prefetches = false;

  DType dtype() const { return type.dtype; }
  int rank() const { return static_cast<int>(logical.size()); }
  // As consumers see it: 1 for a reduced axis.
  Expr extent(int axis) const;
  Shape shape() const;
  std::string name() const;
  // False for inputs, constants and arguments, which are there without being computed.
  bool hasLoops() const { return op.kind > OpKind::Argument; }
  // Every ID in any domain or transform, in order of creation.
  Domain allIds() const;
  // How many of its loops some producer shares.
  int producerPosition() const;

  // Scheduling. An axis is a position in the loop domain, and may count from the end.
  Id* axis(int position) const;
  void split(int position, const Expr& factor);
  void splitOuter(int position, const Expr& factor);
  void merge(int outer, int inner);
  // Applies a two-input, two-output transform in place.
  void swizzle(int x, int y, const TransformSpec& spec);
  // Position i gets the axis that was at order[i].
  void reorder(const std::vector<int>& order);

  // Derives new IDs from this tensor's, for setLoopDomain and setAllocationDomain.
  Domain derive(const TransformSpec& spec, const Domain& inputs);
  Id* addExtraId(const Id& like);
  // Any domain that covers the logical one exactly once, leaving broadcasts and extra IDs aside.
  void setLoopDomain(Domain domain);
  void setAllocationDomain(Domain domain);

 private:
  int wrapAxis(const char* action, int position) const;
  void replaceAxes(const char* action, const std::vector<int>& positions,
                   const TransformSpec& spec);
};

// For each logical axis of the operand, the consumer's root axis that it is or meets, or -1: an
// axis that is squeezed, gathered or concatenated along has none.
std::vector<int> rootAxes(const Tensor& consumer, int operand);

// What is left over when one domain of a tensor is derived from another.
struct DomainDifference {
  Domain onlyInFirst;
  Domain onlyInSecond;
  Domain repeated;  // IDs that cover what other IDs of their domain cover too

  bool empty() const { return onlyInFirst.empty() && onlyInSecond.empty() && repeated.empty(); }
};
enum class Broadcasts : uint8_t { Ignore, Count };
DomainDifference compareDomains(const Tensor& tensor, const Domain& first, const Domain& second,
                                Broadcasts broadcasts = Broadcasts::Ignore);

}  // namespace fuser
