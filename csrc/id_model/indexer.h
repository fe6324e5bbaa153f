// Every index and predicate of a kernel.
//
// Each loop has an index. A tensor's own transforms carry those to its logical and root domains,
// its op carries them on to a producer's logical domain, and the producer's transforms to the axes
// that it is stored by. The graphs are asked only where an extra ID stands: x + rotate_half(x)
// makes a cycle in them, and the shortest path around it gives the wrong index.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "id_model/loop_promotion.h"
#include "ir/indices.h"

namespace fuser {

// Where a tensor is while its loops run.
struct Position {
  std::vector<const Loop*> loops;
  Indices logical;
  Indices root;
  Expr predicate = 1;  // the loops have not run past the tensor
  Expr first = 1;      // of the iterations that visit this element, this is the first

  struct Move {
    Step step;
    Indices from;
    Indices to;
  };
  std::vector<Move> moves;                      // how the indices came about
  std::vector<std::pair<const Id*, Expr>> ids;  // the index of each ID on the way
  Domain unbounded;  // those of them that may be past their end where `predicate` holds
};

class Indexer {
 public:
  explicit Indexer(const LoopPromotion& promotion);

  // 0 for a trivial loop. All loops of one hardware type have the same index.
  const Expr& index(const Loop& loop) const { return loopIndices_[loop.number]; }
  // The symbol of a hardware type, or 0 if it is not used, and how many of it are launched.
  Expr index(Parallel hardware) const;
  Expr launched(Parallel hardware) const;
  // False in the threads or blocks that are launched past the end of the loop.
  Expr takesPart(const Loop& loop) const;

  const Position& position(const Tensor& tensor);
  // The indices that the producer's IDs `goal` had when it computed its element `logical`, as seen
  // from `reader`. One that only an extra ID decides, and that the reader does not have, is empty.
  std::vector<std::optional<Expr>> locate(const Tensor& producer, const Indices& logical,
                                          const Domain& goal, const Position& reader);

 private:
  struct Carried {
    const Transform* transform = nullptr;
    bool forward = true;
    Indices from;
    Indices to;
    Expr predicate;
  };
  const Carried& carryOnce(const Step& step, const Indices& from);
  // The reader's own loop indices, if the producer computed its element `logical` at those.
  std::optional<Indices> inStep(const Tensor& producer, const Indices& logical,
                                const Position& reader);

  const LoopPromotion& promotion_;
  std::map<Parallel, Expr> launched_;
  std::vector<Expr> loopIndices_;
  std::unordered_map<const Tensor*, Position> positions_;
  // Most tensors of a kernel are scheduled alike, so most steps have been taken before.
  std::unordered_multimap<size_t, Carried> carried_;
};

}  // namespace fuser
