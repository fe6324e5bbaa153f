// Registers fuser::run, fuser::run_ and fuser::uniform with PyTorch's dispatcher.
//
// The kernels of run and run_ are boxed, which lets them read the program and the lists in place.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

#include <algorithm>

#include "torch/interpreter.h"
#include "torch/run.h"

namespace fuser {
namespace {

using torch::jit::Stack;
using Runner = std::vector<at::Tensor> (*)(const ProgramCall&);

// (program, tensors, scalars), or (program, written, tensors, scalars).
struct StackArguments {
  StackArguments(const c10::OperatorHandle& op, const Stack& stack)
      : all(torch::jit::last(stack, op.schema().arguments().size())),
        written(all.size() == 4 ? all[1].toListRef() : c10::ArrayRef<c10::IValue>()),
        tensors(all[all.size() - 2].toListRef()) {}

  c10::ArrayRef<c10::IValue> all;
  c10::ArrayRef<c10::IValue> written;
  c10::ArrayRef<c10::IValue> tensors;
};

void callWith(Runner runner, const c10::OperatorHandle& op, Stack& stack) {
  const StackArguments arguments(op, stack);
  c10::SmallVector<at::Tensor, 16> tensors;
  for (const c10::IValue& item : arguments.written) tensors.push_back(item.toTensor());
  for (const c10::IValue& item : arguments.tensors) tensors.push_back(item.toTensor());
  c10::SmallVector<at::Scalar, 4> scalars;
  for (const c10::IValue& item : arguments.all.back().toListRef()) {
    scalars.push_back(item.toScalar());
  }
  const at::TensorList list = tensors;
  const size_t written = arguments.written.size();
  std::vector<at::Tensor> results =
      runner({op.operator_name().name, arguments.all[0].toStringView(), list.slice(0, written),
              list.slice(written), scalars});
  torch::jit::drop(stack, arguments.all.size());
  stack.emplace_back(std::move(results));
}

std::vector<at::Tensor> interpretCall(const ProgramCall& call) {
  return interpret(*call.cached->program, call.written, call.tensors, call.scalars);
}

void runBoxed(const c10::OperatorHandle& op, Stack* stack) { callWith(runProgram, op, *stack); }

void interpretBoxed(const c10::OperatorHandle& op, Stack* stack) {
  callWith(interpretCall, op, *stack);
}

bool needsGradient(const c10::IValue& item) {
  const at::Tensor& tensor = item.toTensor();
  return tensor.defined() && ((tensor.requires_grad() && c10::GradMode::is_enabled()) ||
                              tensor._fw_grad(/*level=*/0).defined());
}

// Autograd records the interpreter's ops like any others.
void autogradBoxed(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const StackArguments arguments(op, *stack);
  if (std::ranges::any_of(arguments.written, needsGradient) ||
      std::ranges::any_of(arguments.tensors, needsGradient)) {
    return interpretBoxed(op, stack);
  }
  for (const c10::IValue& item : arguments.written) {
    if (item.toTensor().defined()) item.toTensor().unsafeGetTensorImpl()->bump_version();
  }
  const at::AutoDispatchBelowADInplaceOrView guard;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

// Philox4x32-10 in ATen's integer ops, word for word what codegen/device/random.cuh computes. Each
// 32-bit word is held in an int64.
at::Tensor uniform(const at::Tensor& seed, c10::SymIntArrayRef size, const c10::SymInt& stream) {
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

template <auto kKernel>
void implementBoth(torch::Library& library) {
  library.impl("run", torch::CppFunction::makeFromBoxedFunction<kKernel>());
  library.impl("run_", torch::CppFunction::makeFromBoxedFunction<kKernel>());
}

}  // namespace

// A fragment, so that Python can add the user's ops to the namespace.
TORCH_LIBRARY_FRAGMENT(fuser, library) {
  library.def("run(str program, Tensor[] tensors, Scalar[] scalars) -> Tensor[]");
  library.def(
      "run_(str program, Tensor(a!)[] written, Tensor[] tensors, Scalar[] scalars) -> Tensor[]");
  library.def(
      "_interpret(str program, Tensor(a!)[] written, Tensor[] tensors, Scalar[] scalars) -> "
      "Tensor[]");
  library.def("uniform(Tensor seed, SymInt[] size, SymInt stream=0) -> Tensor");
}

TORCH_LIBRARY_IMPL(fuser, CUDA, library) { implementBoth<runBoxed>(library); }
TORCH_LIBRARY_IMPL(fuser, CPU, library) { implementBoth<runBoxed>(library); }
TORCH_LIBRARY_IMPL(fuser, Autograd, library) { implementBoth<autogradBoxed>(library); }

// This key serves every other back end, and calls without tensors. A BackendSelect kernel could
// take those too, but every call would pass through it.
TORCH_LIBRARY_IMPL(fuser, CompositeExplicitAutograd, library) {
  implementBoth<runBoxed>(library);
  library.impl("uniform", [](const at::Tensor& seed, c10::SymIntArrayRef size, c10::SymInt stream) {
    return uniform(seed, size, stream);
  });
}

TORCH_LIBRARY_IMPL(fuser, CompositeImplicitAutograd, library) {
  library.impl("_interpret", torch::CppFunction::makeFromBoxedFunction<interpretBoxed>());
}

}  // namespace fuser
