// The loops that tensors really run in.
//
// An [N, 1] that is inlined in an [N, M], both merged and split by 128, runs N * M / 128 times and
// not N / 128. Promotion finds that by laying the two loop IDs' histories over each other:
//
//   split(merge(n, b))  with  split(merge(N, M))  gives  split(merge(n, M'))
//
// where M' is an extra ID cloned from M. The inner part of that split is then promoted too,
// although it is not inlined, by replaying what was done to it. Loops are settled from the outside
// in. The fusion is not changed: each tensor gets a Nest, which is the loop domain it would have
// been given by a scheduler that spelled everything out.
#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "id_model/id_graph.h"
#include "ir/fusion.h"

namespace fuser {

// One loop of the kernel.
struct Loop {
  int number = 0;
  const Id* promotion = nullptr;  // the ID whose extent it has
  Parallel parallel = Parallel::Serial;
  std::vector<const Tensor*> members;

  // It has the index 0, and no `for`.
  bool isTrivial() const { return promotion->isBroadcast() || promotion->extent == 1; }
};

struct Nest {
  Domain ids;  // the promoted loop domain
  std::vector<const Loop*> loops;
  Domain extra;
  std::vector<const Transform*> transforms;  // connect the tensor's own IDs with those
};

class LoopPromotion {
 public:
  // Throws a UserError for tensors that cannot share the loops that they are said to.
  explicit LoopPromotion(const Fusion& fusion);

  const Nest& nest(const Tensor& tensor) const { return nests_.at(tensor.number); }
  const std::deque<Loop>& loops() const { return loops_; }
  // The almost-exact-split graph, with the IDs that promotion made.
  const IdGraph& graph() const { return graph_; }

 private:
  using Replaced = std::unordered_map<const Id*, Id*>;

  void promote(Loop& loop, int depth);
  void widenLoop(const Tensor& tensor, int depth, const Id* other);
  Id* widen(Nest& nest, Replaced& replaced, Id* own, const Id* other);
  Id* refresh(Nest& nest, Replaced& replaced, Id* own);
  Id* replayOn(Nest& nest, Replaced& replaced, Id* own, const Domain& inputs);
  const Transform* replay(Nest& nest, const TransformSpec& spec, const Domain& inputs);
  Id* cloneInto(Nest& nest, const Id* id);

  const Transform* definition(const Id* id) const;
  int realSources(const Id* id) const;
  bool compatible(const Id* a, const Id* b);
  bool inLockstep(const Id* a, const Id* b);
  int forwardedInput(const Id* merged, const Id* other);

  IdGraph graph_;
  IdPool pool_;
  std::vector<Nest> nests_;
  std::deque<Loop> loops_;
  std::unordered_map<const Id*, const Transform*> definitions_;
  std::map<std::pair<int, int>, bool> compatible_;
};

std::string toString(const LoopPromotion& promotion);

}  // namespace fuser
