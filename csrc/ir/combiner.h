// The user's own function for a scan.
#pragma once

#include "ir/fusion.h"

namespace fuser {

// A fusion of pointwise ops on 0-dim tensors. Its inputs are the fields of an earlier element and
// then those of a later one, and it stores the fields of the two combined.
struct Combiner {
  static constexpr int kMostFields = 4;

  Sizes sizes;
  Fusion fusion{sizes};

  int fields() const { return static_cast<int>(fusion.stores.size()); }
};

}  // namespace fuser
