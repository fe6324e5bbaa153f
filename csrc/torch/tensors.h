// What the ops and the graph runner ask of a tensor that may be a wrapper, such as vmap's.
#pragma once

#include <ATen/core/Tensor.h>

namespace fuser {

// Whether the tensor is no more than strided memory on a CPU or a GPU: no subclass, wrapper or lazy
// negation stands between its memory and its values.
bool isPlain(const at::Tensor& tensor);

// Whether it may hide a batch axis, of either vmap.
bool mayBeBatch(const at::Tensor& tensor);

// A dense copy whose axes lie in memory in `order`, from the outermost.
at::Tensor copyInOrder(const at::Tensor& tensor, c10::IntArrayRef order, c10::ScalarType dtype);

}  // namespace fuser
