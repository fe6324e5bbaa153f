// The values that a small integer of a kernel can take, as far as its formula shows.
#pragma once

#include <optional>

#include "flat/flat_fusion.h"

namespace fuser {

struct IntegerRange {
  int64_t low = 0;
  int64_t high = 0;

  bool isWithin(int64_t least, int64_t most) const { return low >= least && high <= most; }
};

// Nothing for a float or a bool, or if the value may need more than 16 bits.
std::optional<IntegerRange> rangeOf(const FlatFusion& flat, int value);

// Whether its last op is known not to wrap around, so that a wider type would give the same.
bool cannotWrap(const FlatFusion& flat, int value);

}  // namespace fuser
