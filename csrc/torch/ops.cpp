// Registers fuser::run and fuser::run_ with PyTorch's dispatcher.
//
// The kernels of run and run_ are boxed, which lets them read the program and the lists in place.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/variable.h>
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
  // The stack's list is dropped after the call, and with it whatever only that list holds.
  const bool ownsList = arguments.all[arguments.all.size() - 2].use_count() == 1;
  c10::SmallVector<bool, 16> expiring;
  for (const c10::IValue& item : arguments.tensors) {
    const at::Tensor& tensor = item.toTensor();
    expiring.push_back(ownsList && tensor.defined() &&
                       torch::autograd::impl::is_tensor_stealable(tensor));
  }
  c10::SmallVector<at::Tensor, 16> tensors;
  for (const c10::IValue& item : arguments.written) tensors.push_back(item.toTensor());
  for (const c10::IValue& item : arguments.tensors) tensors.push_back(item.toTensor());
  c10::SmallVector<at::Scalar, 4> scalars;
  for (const c10::IValue& item : arguments.all.back().toListRef()) {
    scalars.push_back(item.toScalar());
  }
  const at::TensorList list = tensors;
  const size_t written = arguments.written.size();
  ProgramCall call(op.operator_name().name, arguments.all[0].toStringView(), list.slice(0, written),
                   list.slice(written), scalars);
  call.expiring = expiring;
  std::vector<at::Tensor> results = runner(call);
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
}

TORCH_LIBRARY_IMPL(fuser, CUDA, library) { implementBoth<runBoxed>(library); }
TORCH_LIBRARY_IMPL(fuser, CPU, library) { implementBoth<runBoxed>(library); }
TORCH_LIBRARY_IMPL(fuser, Autograd, library) { implementBoth<autogradBoxed>(library); }

// This key serves every other back end, and calls without tensors. A BackendSelect kernel could
// take those too, but every call would pass through it.
TORCH_LIBRARY_IMPL(fuser, CompositeExplicitAutograd, library) { implementBoth<runBoxed>(library); }

// torch.vmap batches the interpreter's ops.
TORCH_LIBRARY_IMPL(fuser, FuncTorchBatchedDecomposition, library) {
  implementBoth<interpretBoxed>(library);
}

TORCH_LIBRARY_IMPL(fuser, CompositeImplicitAutograd, library) {
  library.impl("_interpret", torch::CppFunction::makeFromBoxedFunction<interpretBoxed>());
}

}  // namespace fuser
