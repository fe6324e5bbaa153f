// fuser::uniform and fuser::dropout outside kernels. They draw the numbers that kernels draw.
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

namespace fuser {
namespace {

// Philox4x32-10 in ATen's integer ops, word for word what codegen/device/random.cuh computes. Each
// 32-bit word is held in an int64.
// NOLINTNEXTLINE(performance-unnecessary-value-param): the dispatcher passes it so
at::Tensor uniform(const at::Tensor& seed, c10::SymIntArrayRef size, c10::SymInt stream) {
  TORCH_CHECK(seed.scalar_type() == at::kLong && seed.sym_numel() == 1,
              "fuser::uniform: the seed must be an int64 tensor of one element");
  const at::TensorOptions floats = seed.options().dtype(at::kFloat);
  if (seed.is_meta()) return seed.new_empty_symint(size, floats);

  constexpr int64_t kMask = 0xffffffff;
  const auto low = [](const at::Tensor& x) { return x.bitwise_and(kMask); };
  const auto high = [&](const at::Tensor& x) { return low(x.bitwise_right_shift(32)); };
  const int64_t elements = c10::multiply_integers(C10_AS_INTARRAYREF_SLOW(size));
  const at::Tensor counters = at::arange((elements + 3) / 4, seed.options());
  const at::Tensor streams = seed.new_full({}, stream.guard_int(__FILE__, __LINE__));
  std::vector<at::Tensor> x = {low(counters), high(counters), low(streams), high(streams)};
  at::Tensor firstKey = low(seed.reshape({}));
  at::Tensor secondKey = high(seed.reshape({}));
  for (int round = 0; round < 10; ++round) {
    const at::Tensor first = x[0].mul(int64_t{0xd2511f53});
    const at::Tensor second = x[2].mul(int64_t{0xcd9e8d57});
    x = {high(second).bitwise_xor(x[1]).bitwise_xor(firstKey), low(second),
         high(first).bitwise_xor(x[3]).bitwise_xor(secondKey), low(first)};
    firstKey = low(firstKey.add(int64_t{0x9e3779b9}));
    secondKey = low(secondKey.add(int64_t{0xbb67ae85}));
  }
  const at::Tensor words = at::stack(x, 1).flatten().slice(0, 0, elements);
  return words.view_symint(size).bitwise_right_shift(8).to(floats).mul_(0x1p-24);
}

std::tuple<at::Tensor, at::Tensor> dropout(const at::Tensor& input, const at::Tensor& seed,
                                           double p) {
  TORCH_CHECK(p >= 0 && p <= 1, "fuser::dropout: p must be from 0 to 1, but is ", p);
  const at::Tensor kept = at::empty_like(input, input.options().dtype(at::kBool))
                              .copy_(uniform(seed, input.sym_sizes(), 0).ge(p));
  return {input.mul(kept).mul(p == 1 ? 0 : 1 / (1 - p)), kept};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(fuser, library) {
  library.def("uniform(Tensor seed, SymInt[] size, SymInt stream=0) -> Tensor");
  library.def("dropout(Tensor input, Tensor seed, float p) -> (Tensor, Tensor)");
  library.impl("uniform", c10::DispatchKey::CompositeExplicitAutograd, uniform);
  library.impl("dropout", c10::DispatchKey::CompositeImplicitAutograd, dropout);
}

}  // namespace fuser
