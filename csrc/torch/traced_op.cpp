#include "torch/traced_op.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>
#include <torch/library.h>

#include <bit>

#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"
#include "torch/signature_cache.h"

namespace fuser {
namespace {

using Stack = GraphRunner::Stack;

void describe(const c10::IValue& value, CacheKey& key) {
  key.push_back(value.isNone() + 2 * value.isInt() + 4 * value.isDouble());
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    key.insert(key.end(), {static_cast<int64_t>(tensor.scalar_type()), tensor.get_device(),
                           tensor.is_cpu() && emulationEnabled(), tensor.dim()});
    appendAll(key, tensor.sizes());
    appendAll(key, tensor.strides());
  } else if (value.isDouble()) {
    key.push_back(std::bit_cast<int64_t>(value.toDouble()));
  } else if (value.isInt() || value.isBool()) {
    key.push_back(value.toScalar().toLong());
  } else if (value.isList()) {
    key.push_back(count(value.toListRef()));
    for (const c10::IValue& item : value.toListRef()) describe(item, key);
  } else if (!value.isNone()) {
    const std::string text = fuser::str(value);
    key.push_back(count(text));
    appendAll(key, text);
  }
}

Stack popArguments(const c10::OperatorHandle& op, Stack& stack) {
  const auto first = stack.end() - count(op.schema().arguments());
  Stack arguments(std::make_move_iterator(first), std::make_move_iterator(stack.end()));
  stack.erase(first, stack.end());
  return arguments;
}

void pushResults(Stack results, Stack& stack) {
  for (c10::IValue& result : results) stack.push_back(std::move(result));
}

class DeviceKernel : public c10::OperatorKernel {
 public:
  explicit DeviceKernel(TracedOp op) : op_(std::move(op)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
    Stack arguments = popArguments(op, *stack);
    const auto graph = graphFor(arguments);
    pushResults(graph->run(std::move(arguments)), *stack);
  }

 private:
  std::shared_ptr<const GraphRunner> graphFor(const Stack& arguments) {
    CacheKey key;
    key.reserve(64);
    key.push_back(static_cast<int64_t>(c10::get_default_dtype_as_scalartype()));
    for (const c10::IValue& argument : arguments) describe(argument, key);
    return graphs_.find(std::move(key), [&] { return op_.trace(arguments); });
  }

  TracedOp op_;
  SignatureCache<const GraphRunner> graphs_;
};

class AutogradKernel : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(TracedOp op) : op_(std::move(op)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const auto needsGradient = [](const c10::IValue& value) {
      if (!value.isTensor() || !value.toTensor().defined()) return false;
      const at::Tensor& tensor = value.toTensor();
      return (tensor.requires_grad() && c10::GradMode::is_enabled()) ||
             tensor._fw_grad(/*level=*/0).defined();
    };
    const auto first = stack->end() - count(op.schema().arguments());
    if (keys.has(c10::DispatchKey::Python) || std::any_of(first, stack->end(), needsGradient)) {
      Stack values = popArguments(op, *stack);
      op_.differentiate(values);
      pushResults(std::move(values), *stack);
    } else {
      const at::AutoDispatchBelowAutograd belowAutograd;
      op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
  }

 private:
  TracedOp op_;
};

template <class Kernel>
torch::CppFunction kernelOf(const TracedOp& op) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(op));
}

}  // namespace

std::shared_ptr<void> implementTracedOp(const std::string& name, const TracedOp& op) {
  auto library = std::make_shared<torch::Library>(torch::Library::FRAGMENT, "fuser", std::nullopt,
                                                  __FILE__, __LINE__);
  library->impl(name.c_str(), c10::DispatchKey::CUDA, kernelOf<DeviceKernel>(op));
  library->impl(name.c_str(), c10::DispatchKey::CPU, kernelOf<DeviceKernel>(op));
  if (op.differentiate) {
    library->impl(name.c_str(), c10::DispatchKey::Autograd, kernelOf<AutogradKernel>(op));
  }
  return library;
}

}  // namespace fuser
