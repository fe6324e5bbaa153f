// A tensor, with the op that computes it and its schedule.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/domain.h"
#include "ir/op.h"

namespace fuser {

class Fusion;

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
  Layout layout;           // if Global; only the buffer, if the op has its own address
  int inlinePosition = 0;  // how many of its loops it shares with its consumers
  // Its 16-bit elements stay two to a register, and are converted again for each use.
  bool staysPacked = false;
  // A load that asks the L2 cache for what the next iteration of its outermost serial loop will
  // read.
  bool prefetches = false;
  bool isReadOnce = false;  // a load whose vectors pass by the L1 cache
  // Of a scan or a sort: the positions of the loops along its axis, from the one with the longest
  // steps to the one with the shortest.
  std::vector<int> orderedLoops;

  DType dtype() const { return type.dtype; }
  int rank() const { return static_cast<int>(logical.size()); }
  // As consumers see it: 1 for a reduced axis.
  Expr extent(int axis) const;
  Shape shape() const;
  std::string name() const;
  // False for inputs, constants and arguments, which are there without being computed.
  bool hasLoops() const { return !has(op.kind, kLeaf); }
  bool contracts() const { return op.contraction != Contraction::None; }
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
// axis that is squeezed, gathered, scattered or concatenated along has none.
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
