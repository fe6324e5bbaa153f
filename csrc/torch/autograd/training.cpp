#include "torch/autograd/training.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <bit>
#include <numeric>

#include "support/containers.h"
#include "support/options.h"
#include "torch/autograd/backward_program.h"
#include "torch/autograd/split.h"
#include "torch/declined.h"
#include "torch/dtypes.h"
#include "torch/interpreter.h"

namespace fuser {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// What is known about the gradients of the calls with one signature.
struct Derivative {
  struct Backward {
    std::string text;  // empty if every gradient is only passed on
    std::vector<at::Scalar> scalars;
    std::vector<int> positions;
    std::vector<BackwardProgram::Gradient> gradients;
  };

  GradientRequest request;  // for all the gradients, so it says which results are differentiable
  std::vector<std::vector<int>> orders;  // of the inputs' axes
  std::vector<int> saved;
  SignatureCache<Backward> backwards;  // by which gradients are given and wanted

  bool isFused = true;
  std::optional<Partition> split;  // if it is not, and one statement is to blame
};

namespace {

// ---- Recording

// From the outermost in memory. An expanded tensor has no order, so its gradient is row-major.
std::vector<int> orderOf(const at::Tensor& tensor) {
  std::vector<int> order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  if (tensor.is_contiguous() || contains(tensor.strides(), 0)) return order;
  std::ranges::stable_sort(order, std::greater(), [&](int axis) { return tensor.stride(axis); });
  return order;
}

Number toNumber(const at::Scalar& scalar) {
  if (scalar.isBoolean()) return scalar.toBool();
  return scalar.isFloatingPoint() ? Number(scalar.toDouble()) : Number(scalar.toLong());
}

CacheKey keyOf(const ProgramCall& call) {
  CacheKey key;
  for (const at::Tensor& tensor : call.tensors) {
    key.insert(key.end(),
               {static_cast<int64_t>(tensor.scalar_type()), tensor.requires_grad(), tensor.dim()});
    appendAll(key, tensor.sizes());
    appendAll(key, tensor.strides());
  }
  for (const at::Scalar& scalar : call.scalars) {
    key.push_back(scalar.isFloatingPoint());
    key.push_back(scalar.isFloatingPoint() ? std::bit_cast<int64_t>(scalar.toDouble())
                                           : scalar.toLong());
  }
  return key;
}

CacheKey keyOf(const GradientRequest& request) {
  CacheKey key = {request.createsGraph};
  appendAll(key, request.wanted);
  appendAll(key, request.hasGradient);
  return key;
}

std::shared_ptr<Derivative::Backward> makeBackward(CachedProgram& cached,
                                                   const Derivative& derivative,
                                                   const Joint& joint) {
  BackwardProgram extracted = extractBackward(joint, derivative.saved, derivative.orders);
  auto backward = std::make_shared<Derivative::Backward>();
  if (!extracted.program.outputs.empty()) {
    for (const Number& number : cached.generalizer.generalize(extracted.program, extracted.types)) {
      std::visit([&](auto content) { backward->scalars.emplace_back(content); }, number);
    }
    backward->text = toString(extracted.program);
  }
  backward->positions = std::move(extracted.positions);
  backward->gradients = std::move(extracted.gradients);
  return backward;
}

std::shared_ptr<Derivative> makeDerivative(const ProgramCall& call) {
  const Program& program = *call.cached->program;
  auto derivative = std::make_shared<Derivative>();
  GradientRequest& request = derivative->request;
  for (const at::Tensor& tensor : call.tensors) {
    request.inputs.push_back({toDType(tensor.scalar_type()).value(), tensor.sizes().vec()});
    request.wanted.push_back(tensor.requires_grad());
    derivative->orders.push_back(orderOf(tensor));
  }
  for (const at::Scalar& scalar : call.scalars) request.scalars.push_back(toNumber(scalar));
  request.hasGradient.assign(program.outputs.size(), true);
  try {
    const Joint joint = recordJoint(program, request);
    derivative->saved = chooseSaved(joint);
    for (int i = 0; i < count(joint.results); ++i) {
      request.hasGradient[i] = joint.resultGradients[i] != Joint::kNone;
    }
    derivative->backwards.find(keyOf(request),
                               [&] { return makeBackward(*call.cached, *derivative, joint); });
  } catch (const NoDerivative& error) {
    debugPrint("program", [&] { return std::string(error.what()); });
    derivative->isFused = false;
    if (error.statement != Joint::kNone) derivative->split = splitAround(program, error.statement);
  }
  return derivative;
}

// ---- The node of autograd's graph

struct SavedState : torch::CustomClassHolder {
  std::shared_ptr<CachedProgram> cached;
  std::shared_ptr<Derivative> derivative;
};

}  // namespace

struct FusedRegion : torch::autograd::Function<FusedRegion> {
  static variable_list forward(AutogradContext* context, at::TensorList inputs,
                               const ProgramCall& call,
                               const std::shared_ptr<Derivative>& derivative) {
    variable_list results;
    {
      const at::AutoDispatchBelowADInplaceOrView withoutAutograd;
      results = runProgram(call);
    }
    variable_list saved;
    for (const int position : derivative->saved) {
      const at::Tensor& tensor =
          position < count(inputs) ? inputs[position] : results[position - count(inputs)];
      // Autograd refuses to save a tensor from inference mode, and eager may not have needed to.
      saved.push_back(tensor.is_inference() ? tensor.clone() : tensor);
    }
    context->save_for_backward(std::move(saved));
    variable_list constants;
    for (int i = 0; i < count(results); ++i) {
      if (!derivative->request.hasGradient[i]) constants.push_back(results[i]);
    }
    context->mark_non_differentiable(constants);
    // Zeros are not the same as no gradient: they turn an infinite slope into NaN.
    context->set_materialize_grads(false);
    auto state = c10::make_intrusive<SavedState>();
    state->cached = call.cached;
    state->derivative = derivative;
    context->saved_data["state"] = c10::IValue::make_capsule(std::move(state));
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto& state = static_cast<SavedState&>(*context->saved_data["state"].toCapsule());
    Derivative& derivative = *state.derivative;
    GradientRequest request = derivative.request;
    request.createsGraph = at::GradMode::is_enabled();
    for (int i = 0; i < count(request.wanted); ++i) {
      request.wanted[i] = request.wanted[i] && context->needs_input_grad(i);
    }
    for (int i = 0; i < count(gradients); ++i) {
      request.hasGradient[i] = request.hasGradient[i] && gradients[i].defined();
    }
    const auto backward = derivative.backwards.find(keyOf(request), [&] {
      return makeBackward(*state.cached, derivative, recordJoint(*state.cached->program, request));
    });

    variable_list byPosition(request.inputs.size() + gradients.size());
    appendAll(byPosition, gradients);
    variable_list saved = context->get_saved_variables();
    for (int i = 0; i < count(saved); ++i) byPosition[derivative.saved[i]] = std::move(saved[i]);
    variable_list results;
    if (!backward->text.empty()) {
      variable_list tensors;
      for (const int position : backward->positions) tensors.push_back(byPosition[position]);
      // Through the dispatcher, as the gradients may be batched or need gradients themselves.
      results = dispatchRun(backward->text, tensors, backward->scalars);
    }

    constexpr int kOtherArguments = 2;
    variable_list found(request.inputs.size() + kOtherArguments);
    for (int i = 0; i < count(backward->gradients); ++i) {
      const auto [result, position] = backward->gradients[i];
      if (result != Joint::kNone) found[i] = results[result];
      if (position != Joint::kNone) found[i] = byPosition[position];
    }
    return found;
  }
};

std::vector<at::Tensor> runWithGradients(const ProgramCall& call) {
  const std::shared_ptr<Derivative> derivative =
      call.cached->derivatives.find(keyOf(call), [&] { return makeDerivative(call); });
  if (derivative->isFused) return FusedRegion::apply(call.tensors, call, derivative);
  std::vector<at::Tensor> results =
      derivative->split ? runSplit(call, *derivative->split)
                        : interpret(*call.cached->program, {}, call.tensors, call.scalars);
  countDeclined();
  return results;
}

}  // namespace fuser
