// From a scheduled fusion to a kernel.
//
// Lowering trusts no schedule. Whenever a tensor reads another from registers or shared memory, it
// proves from their indices that the element is one that this thread, block and iteration has.
// Otherwise it throws a UserError that names the tensor and the axis.
#pragma once

#include "lowering/kernel_ir.h"
#include "support/device.h"

namespace fuser {

KernelIr lower(const Fusion& fusion, const Device& device);

}  // namespace fuser
