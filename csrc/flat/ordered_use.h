// Which uses of a scan or a sort a kernel can compute.
#pragma once

#include "flat/flat_fusion.h"

namespace fuser {

struct OrderedUse {
  int axis = 0;  // of the kernel
  bool reverse = false;
  bool exclusive = false;
  Indices operandAt;
};

// For the tensor at those indices. A scan may be flipped, shifted or cut short, so long as the
// kernel's axis has its first element. A shift by one is an exclusive scan, so that the operand is
// needed where the rest of the kernel has it. Throws a Refusal for any other use.
OrderedUse describeUse(const FlatFusion& flat, const Tensor& tensor, const Indices& at);

}  // namespace fuser
