// What a flat fusion moves, how wide its accesses can be, and what that should cost.
#pragma once

#include <algorithm>
#include <vector>

#include "flat/accesses.h"
#include "support/device.h"

namespace fuser {

class Traffic {
 public:
  explicit Traffic(const FlatFusion& flat);

  const std::vector<Access>& accesses() const { return accesses_; }
  int64_t bytes() const { return (moved_.read + moved_.written).constant(); }
  int64_t readBytes() const { return moved_.read.constant(); }
  int elementBytes(const Access& access) const;
  // Whether it is large enough to decide the time. A bias or a row's statistic is not.
  bool isHeavy(const Access& access) const;
  // The axis along which its elements are adjacent, or -1.
  int unitAxis(const Access& access) const;
  // Whether it is heavy, and threads along the innermost axis would not coalesce.
  bool isScattered(const Access& access) const;

  // How many elements a thread should take at once along the merged `axes`. It fills 16 bytes of
  // the widest heavy type, unless too few of the accesses could use that.
  int vectorElements(AxisSet axes) const;
  // The most that it could be, were every access aligned.
  int fullVector() const;

  // Rows of odd width start anywhere in a vector. If the full-size tensors agree on where, this
  // shifts each row along the innermost axis so that all but its first and last vector are whole.
  // It applies to all the other axes, merged, and that one.
  std::optional<TransformSpec> rowAlignment() const;

  // The extra bytes where a block's accesses come in runs of this many elements.
  double lostToRuns(int64_t elements) const;
  // The time of one kernel, as Proposal counts it. It moves `extraBytes` beyond the least, and
  // has `inFlight` bytes on their way at a time, from that many `blocks`. `tiled` is for kernels
  // that transpose on the chip.
  struct Usage {
    double extraBytes = 0;
    double inFlight = 1e18;
    double blocks = 1e18;
    bool tiled = false;
  };
  double cost(const Device& device, const Usage& usage) const;

 private:
  const FlatFusion& flat_;
  std::vector<Access> accesses_;
  BytesMoved moved_;
  int64_t mostElements_ = 0;
};

// Whether it reduces a smaller tensor, so that threads along the other axes each do it again.
bool isRepeatedReduction(const FlatFusion& flat, const FlatValue& value);

// Whether it gathers or scatters rows that are whole vectors. One index then serves a vector.
bool movesWholeRows(const FlatFusion& flat, int vector);
double launchCost(const Device& device);
// The time of so many instructions, counted for each thread, as Proposal counts it.
double arithmeticCost(double instructions);
// The threads that the whole GPU holds at once.
int64_t residentThreads(const Device& device);
// How many times `each` fits in `budget`, and at least once.
constexpr int64_t timesWithin(int64_t budget, int64_t each) {
  return std::max<int64_t>(budget / std::max<int64_t>(each, 1), 1);
}

}  // namespace fuser
