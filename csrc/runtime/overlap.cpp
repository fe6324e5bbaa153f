#include "runtime/overlap.h"

#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

std::pair<uintptr_t, uintptr_t> bytesOf(const TensorArgument& tensor) {
  int64_t span = 1;
  for (int i = 0; i < count(tensor.sizes); ++i) {
    if (tensor.sizes[i] == 0) return {};
    span += (tensor.sizes[i] - 1) * tensor.strides[i];
  }
  const auto first = reinterpret_cast<uintptr_t>(tensor.data);
  return {first, first + span * byteSize(tensor.dtype)};
}

}  // namespace

// In order of address, a tensor overlaps an earlier one if it starts before the farthest that they
// reach.
void requireNoOverlap(std::span<const TensorArgument> tensors, std::span<const int> written) {
  if (written.empty()) return;
  struct Interval {
    uintptr_t first = 0;
    uintptr_t last = 0;
    int position = -1;
    bool isWritten = false;
  };
  thread_local std::vector<Interval> intervals;
  intervals.clear();
  for (int i = 0; i < count(tensors); ++i) {
    const auto [first, last] = bytesOf(tensors[i]);
    intervals.push_back({first, last, i});
  }
  for (const int position : written) intervals[position].isWritten = true;
  std::ranges::sort(intervals, {}, &Interval::first);

  Interval farthest;
  Interval farthestWritten;
  for (const Interval& interval : intervals) {
    const Interval& earlier = interval.isWritten ? farthest : farthestWritten;
    FUSER_SUPPORTED(earlier.last <= interval.first, "tensor ",
                    (interval.isWritten ? interval : earlier).position,
                    " is written to, and shares memory with tensor ",
                    (interval.isWritten ? earlier : interval).position);
    if (interval.last > farthest.last) farthest = interval;
    if (interval.isWritten) farthestWritten = interval;
  }
}

}  // namespace fuser
