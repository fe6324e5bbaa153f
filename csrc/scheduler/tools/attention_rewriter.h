// What the two layouts of attention share: skipping what a mask hides, and combining the chunks of
// a softmax in a second kernel.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "flat/reindex.h"
#include "scheduler/scheduler.h"

namespace fuser {

// The roles of the axes. Each list goes from the outermost to the innermost.
struct AttentionAxes {
  int mean = 0;  // the value
  std::vector<int> batch;
  std::vector<int> queries;  // that the logits have and the values lack
  std::vector<int> positions;
  std::vector<int> keyWidth;  // that the reductions before the softmax run along
  std::vector<int> valueWidth;
};

// The floating-point value that casts were applied to.
int withoutCasts(const FlatFusion& flat, int value);

class AttentionRewriter {
 public:
  AttentionRewriter(const FlatFusion& old, const AttentionAxes& axes)
      : old_(old), axes_(axes), mean_(old.values[axes.mean]), flat_{old.source} {}
  virtual ~AttentionRewriter() = default;

 protected:
  // A maximum, the sum of the exponentials below it, and the values weighted by those.
  using Sums = std::array<int, 3>;
  // Where a thread is, in the result of one of `chunks`.
  struct Chunk {
    Expr chunks;
    Expr index;
    Expr isWithinResult;
    Expr storesTotals;  // which have no axis of the values' width
  };

  int constant(double number) { return builder_.constant(number, DType::Float); }
  int math(Math function, std::vector<int> operands);
  Sums weigh(int logits, int values, AxisSet axes);

  // Whether a position's logit may be above -inf, as far as is known before any key is loaded.
  int isVisible(Reindexer& side, const Expr& isWithin);
  int toAnyQuery(int visible, AxisSet queries);
  bool hasMask() const { return hasMask_; }
  // A copy of the old value that is loaded only if `wanted`, if it is a key or a value.
  std::optional<int> loadIf(Reindexer& side, int index, int wanted);
  int hiddenUnless(int visible, int logits);
  // The mean's values, which are 0 unless `wanted`.
  int maskedValues(Reindexer& side, int wanted, const Expr& isWithin);

  // `side` makes the stores. With several chunks, it stores the sums for a second kernel.
  ScheduledKernels finish(Reindexer& side, const Sums& sums, const Chunk& chunk,
                          const Device& device);
  virtual ScheduledKernel scheduleLoops() = 0;

  bool isKeyOrValue(const FlatValue& value) const;

  const FlatFusion& old_;
  const AttentionAxes& axes_;
  const FlatValue& mean_;
  FlatFusion flat_;
  ValueBuilder builder_{flat_};

 private:
  void findMasks(Reindexer& side, int logit, const std::vector<bool>& needsKeys,
                 std::vector<int>& masks);
  FlatFusion storeAndCombine(Reindexer& side, const Sums& sums, const Chunk& own);

  bool hasMask_ = false;
};

}  // namespace fuser
