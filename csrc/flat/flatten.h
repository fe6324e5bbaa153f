// Sinking views, slices, pads and gathers through pointwise ops, down to the loads.
//
// Each stored tensor is needed at the kernel's axes, and each op turns such an indexed use of its
// result into uses of its operands: y = x[8:] at [i] uses x at [i + 8]. Each distinct use becomes
// one value, so a tensor that is used at two indices is computed twice, up to a budget. That one
// rule also cancels a split against a cat, since only one operand has the element, and leaves the
// math before a repeat independent of the copies.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "flat/flat_fusion.h"

namespace fuser {

// Where a tensor can be loaded from, or nothing if the kernel must compute it.
using BufferLookup = std::function<std::optional<Layout>(const Tensor*)>;

enum class Budget : uint8_t { Limited, Unlimited };

// Throws a Refusal if the stores cannot be one kernel. A single store, with no reduction before it
// but itself, always can if the budget is unlimited.
FlatFusion flatten(Fusion& fusion, const std::vector<Store>& stores, const BufferLookup& bufferOf,
                   Budget budget);

}  // namespace fuser
