// Which tensors a call of fuser::run may overwrite with its results.
//
// That nobody else holds a tensor is not enough: another stream or process may still read its
// memory. So a call overwrites only what its caller donates, and a plain call donates nothing.
#pragma once

#include <ATen/core/ivalue.h>

#include <functional>
#include <vector>

namespace fuser {

using BoxedCall = std::function<void(std::vector<c10::IValue>&)>;

// Wraps a call of fuser::run or fuser::run_. `donated` has a flag for each item of its `tensors`.
BoxedCall donating(BoxedCall call, std::vector<bool> donated);

// Whether the innermost such call on this thread donates the tensor.
bool isDonated(const at::Tensor& tensor);

}  // namespace fuser
