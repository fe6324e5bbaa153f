// What values a tensor can hold, as far as its formula shows. An index that is known to be in range
// needs no check, and 64-bit conversions of small numbers can take 32.
#pragma once

#include "ir/tensor.h"

namespace fuser {

// Both ends are included. They are infinite if nothing is known, or if an element may be NaN.
struct Bounds {
  double low = 0;
  double high = 0;

  bool isWithin(double least, double most) const { return low >= least && high <= most; }
};

Bounds boundsOf(const Tensor& tensor);

}  // namespace fuser
