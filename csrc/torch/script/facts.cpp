#include "torch/script/facts.h"

#include <torch/csrc/jit/ir/alias_analysis.h>

#include <algorithm>

#include "runtime/kernel.h"
#include "support/options.h"

namespace fuser {
namespace {

bool isMutable(const jit::Node* node) {
  const c10::FunctionSchema* schema = node->maybeSchema();
  return (schema && schema->is_mutable()) || (!isProfile(node) && node->hasSideEffects());
}

void collect(jit::Block* block, std::vector<jit::Node*>& nodes) {
  for (jit::Node* node : block->nodes()) {
    nodes.push_back(node);
    for (jit::Block* inner : node->blocks()) collect(inner, nodes);
  }
}

}  // namespace

bool isProfile(const jit::Node* node) {
  return (node->kind() == c10::prim::profile || node->kind() == c10::prim::profile_ivalue) &&
         node->outputs().size() == 1;
}

jit::Value* unprofiled(jit::Value* value) {
  while (isProfile(value->node())) value = value->node()->input();
  return value;
}

bool isFusedOn(c10::Device device) {
  if (!device.is_cuda()) return device.is_cpu() && emulationEnabled();
  // Asking PyTorch for its current GPU would start CUDA in a process that may never use it.
  const std::string& refusal = gpuRefusal(std::max<int>(device.index(), 0));
  if (!refusal.empty()) {
    TORCH_WARN_ONCE("torch_fuser cannot run kernels, so it leaves TorchScript graphs unfused: ",
                    refusal);
  }
  return refusal.empty();
}

std::vector<jit::Node*> allNodes(jit::Block* block) {
  std::vector<jit::Node*> nodes;
  collect(block, nodes);
  return nodes;
}

bool asksForGradients(jit::Graph& graph) {
  return std::ranges::any_of(allNodes(graph.block()), [](const jit::Node* node) {
    const std::string_view kind = node->kind().toQualString();
    return kind == "aten::grad" || kind == "aten::retain_grad";
  });
}

ScriptFacts::ScriptFacts(const std::shared_ptr<jit::Graph>& graph) {
  const std::vector<jit::Node*> nodes = allNodes(graph->block());
  for (jit::Node* node : nodes) {
    c10::TensorTypePtr seen;
    if (node->kind() == c10::prim::profile && node->hasAttribute(c10::attr::profiled_type)) {
      seen = node->ty(c10::attr::profiled_type)->cast<c10::TensorType>();
    } else if (node->kind() == c10::prim::Constant) {
      const std::optional<c10::IValue> value = jit::toIValue(node->output());
      if (value && value->isTensor()) seen = c10::TensorType::create(value->toTensor());
    }
    // A branch that never ran has seen nothing.
    if (!seen || !seen->device()) continue;
    const size_t id = unprofiled(node->output())->unique();
    types_.emplace(id, seen);
    devices_.emplace(id, *seen->device());
  }

  for (jit::Node* node : nodes) {
    std::optional<c10::Device> guess;
    for (jit::Value* input : node->inputs()) {
      if (!guess || guess->is_cpu()) guess = device(input) ? device(input) : guess;
    }
    if (!guess) continue;
    for (const jit::Value* output : node->outputs()) devices_.emplace(output->unique(), *guess);
  }

  std::vector<jit::Node*> mutations;
  std::ranges::copy_if(nodes, std::back_inserter(mutations), isMutable);
  if (mutations.empty()) return;
  const jit::AliasDb aliases(graph);
  for (jit::Node* node : nodes) {
    for (const jit::Value* output : node->outputs()) {
      if (aliases.hasWriters(output)) written_.insert(output->unique());
    }
    for (jit::Value* input : node->inputs()) {
      input = unprofiled(input);
      if (!input->type()->cast<c10::TensorType>() || !aliases.hasWriters(input)) continue;
      const auto [entry, isNew] = writers_.try_emplace(input->unique());
      if (!isNew) continue;
      const jit::ValueSet values = {input};
      for (jit::Node* mutation : mutations) {
        if (aliases.writesToAlias(mutation, values)) entry->second.push_back(mutation);
      }
    }
  }
}

std::vector<const jit::Node*> ScriptFacts::writers(jit::Value* value) const {
  const auto found = writers_.find(unprofiled(value)->unique());
  return found == writers_.end() ? std::vector<const jit::Node*>() : found->second;
}

c10::TensorTypePtr ScriptFacts::type(jit::Value* value) const {
  const auto found = types_.find(unprofiled(value)->unique());
  return found == types_.end() ? c10::TensorType::get() : found->second;
}

std::optional<c10::Device> ScriptFacts::device(jit::Value* value) const {
  const auto found = devices_.find(unprofiled(value)->unique());
  return found == devices_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace fuser
