#include "torch/tensors.h"

#include <ATen/ops/empty_permuted.h>

#include "support/containers.h"

namespace fuser {

using c10::DispatchKey;

bool isPlain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kPlain = c10::DispatchKeySet(
      {DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::ADInplaceOrView,
       DispatchKey::AutogradFunctionality, DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA});
  return (tensor.key_set() | kPlain) == kPlain;
}

bool mayBeBatch(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kWrappers(
      {DispatchKey::Batched, DispatchKey::FuncTorchBatched, DispatchKey::FuncTorchGradWrapper});
  return tensor.key_set().has_any(kWrappers);
}

at::Tensor copyInOrder(const at::Tensor& tensor, c10::IntArrayRef order, c10::ScalarType dtype) {
  if (!mayBeBatch(tensor)) {
    return at::empty_permuted_symint(tensor.sym_sizes(), order, tensor.options().dtype(dtype))
        .copy_(tensor);
  }
  // A new tensor has no batch axis, so a batch cannot be copied into one.
  std::vector<int64_t> inverse(order.size());
  for (int i = 0; i < count(order); ++i) inverse.at(order[i]) = i;
  return tensor.to(dtype).permute(order).clone(c10::MemoryFormat::Contiguous).permute(inverse);
}

}  // namespace fuser
