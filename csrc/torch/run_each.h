// fuser::_run_each, which the FX front end calls for a chain of _foreach ops.
//
//   _run_each(program, written, tensors, scalars, items=3, stacked=[False, True])
//
// Each list holds the operands of the first item, then those of the second, and so on. The program
// runs once for each item, and must give the same for a flattened tensor. The results are those of
// its first `return` for all items, then those of its second, except that one which is `stacked`
// is 0-dim and comes as a single vector.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>
#include <vector>

#include "runtime/executable.h"

namespace fuser {

// As explainCall, with a report for each launch.
std::vector<KernelReport> explainEach(std::string_view text, at::TensorList written,
                                      at::TensorList tensors, c10::ArrayRef<at::Scalar> scalars,
                                      int64_t items, const Target& target);

}  // namespace fuser
