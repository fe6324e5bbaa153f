// Registers fuser::run and fuser::run_ with PyTorch's dispatcher.
//
// The kernels of run and run_ are boxed, which lets them read the program and the lists in place.
#include <ATen/LegacyBatchedTensorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_add_batch_dim.h>
#include <ATen/ops/_remove_batch_dim.h>
#include <ATen/ops/stack.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/library.h>

#include <algorithm>

#include "support/containers.h"
#include "torch/autograd/training.h"
#include "torch/declined.h"
#include "torch/donation.h"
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
  c10::SmallVector<bool, 16> donated;
  for (const c10::IValue& item : arguments.tensors) {
    const at::Tensor& tensor = item.toTensor();
    donated.push_back(ownsList && isDonated(tensor) &&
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
  call.donated = donated;
  std::vector<at::Tensor> results = runner(call);
  torch::jit::drop(stack, arguments.all.size());
  stack.emplace_back(std::move(results));
}

std::vector<at::Tensor> interpretCall(const ProgramCall& call) {
  return interpret(*call.cached->program, call.written, call.tensors, call.scalars);
}

// For a call that needs PyTorch's own ops. Tracing it, as on fake tensors, is no run.
std::vector<at::Tensor> declineCall(const ProgramCall& call) {
  std::vector<at::Tensor> results = interpretCall(call);
  const auto isReal = [](const at::Tensor& tensor) {
    return !tensor.key_set().has_any(c10::python_ks) && runsKernels(tensor.device());
  };
  if (std::ranges::any_of(call.tensors, isReal) || std::ranges::any_of(call.written, isReal)) {
    countDeclined();
  }
  return results;
}

// The batching of `is_grads_batched` lacks rules for many ops, so kernels run on one example at a
// time. This takes the innermost level of batching, and the calls that it makes take the others.
std::vector<at::Tensor> runEachExample(const ProgramCall& call) {
  int64_t level = -1;
  int64_t size = 0;
  const auto levelOf = [](const at::Tensor& tensor) {
    const at::BatchedTensorImpl* batched = at::maybeGetBatchedImpl(tensor);
    return batched ? batched->bdims().back().level() : -1;
  };
  for (const at::Tensor& tensor : call.tensors) {
    if (levelOf(tensor) <= level) continue;
    const at::BatchedTensorImpl* batched = at::unsafeGetBatchedImpl(tensor);
    level = levelOf(tensor);
    size = batched->value().size(batched->bdims().back().dim());
  }
  const auto isOfLevel = [&](const at::Tensor& tensor) { return levelOf(tensor) == level; };
  if (size == 0 || !std::ranges::all_of(call.written, isOfLevel)) return declineCall(call);

  static const c10::OperatorHandle runInPlace =
      c10::Dispatcher::singleton().findSchemaOrThrow("fuser::run_", "");
  std::vector<std::vector<at::Tensor>> columns(call.cached->program->outputs.size());
  for (int64_t index = 0; index < size; ++index) {
    const auto example = [&](at::TensorList batch) {
      std::vector<at::Tensor> tensors = batch.vec();
      for (at::Tensor& tensor : tensors) {
        if (isOfLevel(tensor)) tensor = at::_remove_batch_dim(tensor, level, size, 0)[index];
      }
      return tensors;
    };
    Stack stack = {call.cached->text, example(call.written), example(call.tensors), call.scalars};
    runInPlace.callBoxed(stack);
    const std::vector<at::Tensor> results = stack.front().toTensorVector();
    for (int i = 0; i < count(results); ++i) columns[i].push_back(results[i]);
  }
  std::vector<at::Tensor> results;
  results.reserve(columns.size());
  for (const auto& column : columns) {
    results.push_back(at::_add_batch_dim(at::stack(column), 0, level));
  }
  return results;
}

template <Runner kRunner>
void boxed(const c10::OperatorHandle& op, Stack* stack) {
  callWith(kRunner, op, *stack);
}

bool needsGradient(const c10::IValue& item) {
  const at::Tensor& tensor = item.toTensor();
  return tensor.defined() && ((tensor.requires_grad() && c10::GradMode::is_enabled()) ||
                              tensor._fw_grad(/*level=*/0).defined());
}

// A recorded backward knows neither tangents nor writes, cannot hand a gradient to the host, and
// hides its ops from a dispatch mode. There autograd records the interpreter's ops like any others.
std::vector<at::Tensor> differentiate(const ProgramCall& call) {
  const bool onGpu = std::ranges::any_of(call.tensors, &at::Tensor::is_cuda);
  const auto needsInterpreter = [&](const at::Tensor& tensor) {
    return tensor._fw_grad(/*level=*/0).defined() ||
           (onGpu && tensor.is_cpu() && tensor.requires_grad());
  };
  const bool isFused = call.written.empty() && kernelsTake(call) &&
                       std::ranges::none_of(call.tensors, needsInterpreter) &&
                       !c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::Python);
  return isFused ? runWithGradients(call) : declineCall(call);
}

void autogradBoxed(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const StackArguments arguments(op, *stack);
  if (std::ranges::any_of(arguments.written, needsGradient) ||
      std::ranges::any_of(arguments.tensors, needsGradient)) {
    return boxed<differentiate>(op, stack);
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

std::vector<at::Tensor> dispatchRun(std::string_view text, at::TensorList tensors,
                                    c10::ArrayRef<at::Scalar> scalars) {
  static const c10::OperatorHandle run =
      c10::Dispatcher::singleton().findSchemaOrThrow("fuser::run", "");
  Stack stack = {text, tensors, scalars};
  run.callBoxed(stack);
  return stack.front().toTensorVector();
}

// A fragment, so that Python can add the user's ops to the namespace.
TORCH_LIBRARY_FRAGMENT(fuser, library) {
  library.def("run(str program, Tensor[] tensors, Scalar[] scalars) -> Tensor[]");
  library.def(
      "run_(str program, Tensor(a!)[] written, Tensor[] tensors, Scalar[] scalars) -> Tensor[]");
  library.def(
      "_interpret(str program, Tensor(a!)[] written, Tensor[] tensors, Scalar[] scalars) -> "
      "Tensor[]");
}

TORCH_LIBRARY_IMPL(fuser, CUDA, library) { implementBoth<boxed<runProgram>>(library); }
TORCH_LIBRARY_IMPL(fuser, CPU, library) { implementBoth<boxed<runProgram>>(library); }
TORCH_LIBRARY_IMPL(fuser, Autograd, library) { implementBoth<autogradBoxed>(library); }

// This key serves every other back end, and calls without tensors. A BackendSelect kernel could
// take those too, but every call would pass through it.
TORCH_LIBRARY_IMPL(fuser, CompositeExplicitAutograd, library) {
  implementBoth<boxed<runProgram>>(library);
}

// torch.vmap batches the interpreter's ops.
TORCH_LIBRARY_IMPL(fuser, FuncTorchBatchedDecomposition, library) {
  implementBoth<boxed<declineCall>>(library);
}
TORCH_LIBRARY_IMPL(fuser, Batched, library) { implementBoth<boxed<runEachExample>>(library); }

TORCH_LIBRARY_IMPL(fuser, CompositeImplicitAutograd, library) {
  library.impl("_interpret", torch::CppFunction::makeFromBoxedFunction<boxed<interpretCall>>());
}

}  // namespace fuser
