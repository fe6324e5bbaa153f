// Sinking views, slices, pads and gathers through pointwise ops, down to the loads.
//
// Each stored tensor is asked for its element at the kernel's axes, and each op passes the question
// on to its operands. A tensor that is asked at two indices is computed twice, up to a budget. That
// one rule also cancels a split against a cat, because only one operand can answer, and leaves the
// math before a repeat independent of the copies.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "passes/flat_fusion.h"

namespace fuser {

// Where a tensor can be loaded from, or nothing if the kernel must compute it.
using Whereabouts = std::function<std::optional<Layout>(const Tensor*)>;

enum class Budget : uint8_t { Limited, Unlimited };

// Throws a Refusal if the stores cannot be one kernel. A single store, with no reduction before it
// but itself, always can if the budget is unlimited.
FlatFusion flatten(Fusion& fusion, const std::vector<Store>& stores, const Whereabouts& whereabouts,
                   Budget budget);

}  // namespace fuser
