#include "torch/autograd/joint.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>

#include <algorithm>
#include <future>
#include <map>

#include "program/op_table.h"
#include "support/containers.h"
#include "torch/autograd/recorder.h"
#include "torch/dtypes.h"
#include "torch/interpreter.h"

namespace fuser {
namespace {

namespace autograd = torch::autograd;

class JointRecorder {
 public:
  JointRecorder(const Program& program, const GradientRequest& request)
      : program_(program), request_(request), recorder_(program.defaultDType) {}

  Joint run() {
    try {
      recordForward();
      recordBackward();
    } catch (const c10::Error& error) {
      // The rest of the dispatcher's message lists every backend.
      fail(error.msg().substr(0, error.msg().find(" with arguments from")));
    } catch (const std::exception& error) {
      fail(error.what());
    }
    joint_.program = recorder_.builder.program;
    joint_.program.eagerRounding = program_.eagerRounding;
    for (int value = 0; value < joint_.program.valueCount; ++value) {
      joint_.types.push_back(recorder_.builder.typeOf(value));
    }
    return std::move(joint_);
  }

 private:
  [[noreturn]] void fail(const std::string& reason) const {
    const std::string subject =
        statement_ == Joint::kNone ? "this program" : program_.statements[statement_].op->name;
    throw NoDerivative(statement_,
                       "torch_fuser cannot record the backward of " + subject + ": " + reason);
  }

  void recordForward() {
    for (int i = 0; i < count(request_.inputs); ++i) {
      inputs_.push_back(recorder_.addInput(request_.inputs[i]));
      inputs_.back().set_requires_grad(request_.wanted[i]);
      joint_.inputs.push_back(recorder_.valueOf(inputs_.back()));
    }
    std::vector<at::Scalar> scalars;
    for (const Number& number : request_.scalars) {
      std::visit([&](auto content) { scalars.emplace_back(content); }, number);
    }
    Interpreter interpreter(program_, {}, inputs_, scalars);
    std::vector<Program::Statement>& recorded = recorder_.builder.program.statements;
    for (statement_ = 0; statement_ < count(program_.statements); ++statement_) {
      const Program::Statement& statement = program_.statements[statement_];
      const size_t first = recorded.size();
      firstNodes_.push_back(at::sequence_number::peek());
      interpreter.execute(statement);
      if (recorded.size() > first) recorded.back().rounded = statement.rounded;
    }
    statement_ = Joint::kNone;
    firstNodes_.push_back(at::sequence_number::peek());
    for (const Program::Output& output : program_.outputs) {
      const at::Tensor& value = interpreter.tensor(output.value);
      results_.push_back(output.dtype ? value.to(toScalarType(*output.dtype)) : value);
      joint_.results.push_back(recorder_.valueOf(results_.back()));
    }
    joint_.forwardStatements = count(recorded);
  }

  // As autograd's engine does, but without its threads, its hooks and Python's lock.
  void recordBackward() {
    const at::AutoGradMode gradMode(request_.createsGraph);
    for (int i = 0; i < count(results_); ++i) {
      joint_.resultGradients.push_back(Joint::kNone);
      if (!results_[i].requires_grad() || !request_.hasGradient[i]) continue;
      const at::Tensor gradient = recorder_.addInput(recorder_.builder.typeOf(joint_.results[i]));
      joint_.resultGradients.back() = recorder_.valueOf(gradient);
      send(autograd::impl::gradient_edge(results_[i]), gradient);
    }
    while (!pending_.empty()) {
      const uint64_t number = pending_.begin()->first;
      auto [node, gradients] = std::move(pending_.begin()->second);
      pending_.erase(pending_.begin());
      statement_ = statementOf(number);
      autograd::variable_list sent = (*node)(std::move(gradients));
      // This also sums a gradient to the size of a broadcast operand, and casts it.
      autograd::validate_outputs(node->next_edges(), sent, std::identity());
      for (int i = 0; i < count(sent); ++i) send(node->next_edge(i), sent[i]);
    }
    statement_ = Joint::kNone;
    for (const at::Tensor& input : inputs_) {
      const auto found = arrived_.find(autograd::impl::try_get_grad_accumulator(input).get());
      joint_.inputGradients.push_back(found == arrived_.end() ? Joint::kNone
                                                              : recorder_.valueOf(found->second));
    }
  }

  void send(const autograd::Edge& edge, const at::Tensor& gradient) {
    if (!edge.is_valid() || !gradient.defined()) return;
    edges_.push_back(edge);
    autograd::Node* node = edge.function.get();
    const bool isInput = node->next_edges().empty();
    at::Tensor& sum = isInput ? arrived_[node]
                              : pending_.try_emplace(node->sequence_nr(), node, node->num_inputs())
                                    .first->second.second[edge.input_nr];
    sum = sum.defined() ? sum.add(gradient) : gradient;
  }

  int statementOf(uint64_t node) const {
    const auto next = std::ranges::upper_bound(firstNodes_, node);
    return next == firstNodes_.end() ? Joint::kNone
                                     : static_cast<int>(next - firstNodes_.begin()) - 1;
  }

  const Program& program_;
  const GradientRequest& request_;
  Recorder recorder_;
  Joint joint_;
  int statement_ = Joint::kNone;  // whose forward or backward is being recorded
  std::vector<at::Tensor> inputs_;
  std::vector<at::Tensor> results_;
  std::vector<uint64_t> firstNodes_;  // by statement, the sequence number of its first node

  // A node's consumers are all newer than it, so the newest has all its gradients.
  std::map<uint64_t, std::pair<autograd::Node*, autograd::variable_list>, std::greater<>> pending_;
  std::map<const autograd::Node*, at::Tensor> arrived_;  // at an input
  std::vector<autograd::Edge> edges_;                    // an input holds its node only weakly
};

}  // namespace

// A new thread has none of the caller's state: no modes, no hooks on saved tensors, and no backward
// in progress, which would tell the nodes that none of their gradients is needed.
Joint recordJoint(const Program& program, const GradientRequest& request) {
  return std::async(std::launch::async, [&] { return JointRecorder(program, request).run(); })
      .get();
}

}  // namespace fuser
