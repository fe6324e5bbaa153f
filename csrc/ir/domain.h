// Iteration domains (IDs), and the transforms that derive one from another.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "ir/expr.h"

namespace fuser {

enum class IdKind : uint8_t { Iteration, Reduction, Broadcast };

enum class Parallel : uint8_t {
  Serial,
  BlockX,
  BlockY,
  Cluster,  // the blocks of one thread-block cluster
  ThreadX,
  ThreadY,
  Unroll,     // nothing is inlined into this loop, so its loads are issued together
  Vectorize,  // an innermost loop whose memory accesses are as wide as can be proved safe
  Unswitch    // one test chooses between a body with predicates and a body without
};

constexpr bool isBlock(Parallel p) {
  return p == Parallel::BlockX || p == Parallel::BlockY || p == Parallel::Cluster;
}
constexpr bool isThread(Parallel p) { return p == Parallel::ThreadX || p == Parallel::ThreadY; }
constexpr bool isHardware(Parallel p) { return isBlock(p) || isThread(p); }

// One axis.
struct Id {
  int number = 0;  // unique in a fusion, in order of creation
  Expr extent;
  IdKind kind = IdKind::Iteration;
  Parallel parallel = Parallel::Serial;
  const Id* cloneOf = nullptr;  // exactly mapped with this ID of another tensor

  bool isBroadcast() const { return kind == IdKind::Broadcast; }
  bool isReduction() const { return kind == IdKind::Reduction; }
};

using Domain = std::vector<Id*>;

enum class TransformKind : uint8_t {
  Split,      // in = outer * extent(inner) + inner
  Merge,      // out = outer * extent(inner) + inner
  Resize,     // in = out * step + offset: a slice, a pad or a flip
  Swizzle,    // (x, y) -> (x, y ^ (x / factor % extent(y))), against bank conflicts
  Swizzle2D,  // (x, y) -> (x, y, backward where x is odd): tiles in a snake's order
  Align       // (x, y) -> (x, y + (x * step + offset) % factor): each row starts on a vector
};

// A transform, apart from the IDs that it is applied to. Equal ones on equal IDs give equal IDs.
struct TransformSpec {
  TransformKind kind = TransformKind::Split;
  Expr factor;  // Split: the extent of one output. Resize: the extent of the output.
  bool factorIsOuter = false;
  // The extent of a Split's other output, where guards know more than the symbols show.
  std::optional<Expr> rest;
  Expr offset;
  Expr step = 1;
  bool movesData = true;  // false for a swizzle that only reorders loops

  bool operator==(const TransformSpec&) const = default;
};

struct Transform : TransformSpec {
  Domain inputs;
  Domain outputs;

  // Whether a Split has no iterations to spare.
  bool divides() const;
};

// Owns IDs and transforms. Their addresses never change.
class IdPool {
 public:
  explicit IdPool(int firstNumber = 0) : next_(firstNumber) {}

  Id* make(const Expr& extent, IdKind kind);
  // Applies the transform to `inputs`, making its outputs.
  const Transform* replay(const TransformSpec& spec, const Domain& inputs);
  // Applies `like` so that it yields `outputs`, making inputs with the extents of its own.
  const Transform* replayBackward(const Transform& like, const Domain& outputs);
  // Records a transform between IDs that exist.
  const Transform* connect(const TransformSpec& spec, Domain inputs, Domain outputs);

  int nextNumber() const { return next_; }

 private:
  int next_;
  std::deque<Id> ids_;
  std::deque<Transform> transforms_;
};

// A transform, walked in one direction.
struct Step {
  const Transform* transform = nullptr;
  bool forward = true;

  const Domain& from() const { return forward ? transform->inputs : transform->outputs; }
  const Domain& to() const { return forward ? transform->outputs : transform->inputs; }
};

// Every step that can be taken from `start`, in an order in which each has its sources.
std::vector<Step> walk(const std::vector<const Transform*>& transforms, const Domain& start);
// Only the steps that lead to `goal`. IDs of `goal` that cannot be reached are passed over.
std::vector<Step> path(const std::vector<const Transform*>& transforms, const Domain& start,
                       const Domain& goal);

std::string toString(Parallel parallel);
std::string name(const Id& id);      // "i3", "r4", "b5"
std::string toString(const Id& id);  // "i3{128}@thread_x"
std::string toString(const Domain& domain);
std::string toString(const TransformSpec& spec);
std::string toString(const Transform& transform);

}  // namespace fuser
