// What is known, or can be guessed, about the values of a TorchScript graph.
//
// A guess only decides what is fused. A program gives eager's result on any tensors, with or
// without gradients, so the rewritten graph needs no guards.
#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>

namespace fuser {

namespace jit = torch::jit;

bool isProfile(const jit::Node* node);
// The value that profiling nodes pass on.
jit::Value* unprofiled(jit::Value* value);

// Whether kernels run on the device. Warns once of a GPU on which they cannot.
bool isFusedOn(c10::Device device);

// Whether the graph asks for the gradient of some tensor. That may be one within a region, which
// autograd does not see.
bool asksForGradients(jit::Graph& graph);

class ScriptFacts {
 public:
  explicit ScriptFacts(const std::shared_ptr<jit::Graph>& graph);

  // As profiled. Any part of it may be unknown.
  c10::TensorTypePtr type(jit::Value* value) const;
  // As profiled, or else that of the operands that it comes from.
  std::optional<c10::Device> device(jit::Value* value) const;
  // Whether some op may write to the value, or to an alias of it.
  bool isWritten(jit::Value* value) const { return written_.contains(value->unique()); }
  // Those ops, for a tensor that is read. The pass may have removed some of them since.
  std::vector<const jit::Node*> writers(jit::Value* value) const;

 private:
  // By Value::unique, which outlives the values that the pass removes.
  std::unordered_map<size_t, c10::TensorTypePtr> types_;
  std::unordered_map<size_t, c10::Device> devices_;
  std::unordered_set<size_t> written_;
  std::unordered_map<size_t, std::vector<const jit::Node*>> writers_;
};

// Every node of the block and of the blocks within it, in order.
std::vector<jit::Node*> allNodes(jit::Block* block);

}  // namespace fuser
