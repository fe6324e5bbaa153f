// The TorchScript pass, and the switch that turns it on.
//
// It is a pre-pass: it sees the profiled graph before NNC does, and NNC takes what it leaves.
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/pass_manager.h>
#include <torch/csrc/jit/runtime/profiling_record.h>
#include <torch_fuser/torch_fuser.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <ranges>

#include "program/op_table.h"
#include "support/containers.h"
#include "support/options.h"
#include "torch/script/block_graph.h"
#include "torch/script/region_op.h"
#include "torch/script/sizes.h"
#include "torch/script/whole_graph.h"

namespace fuser {
namespace {

std::atomic<bool> passEnabled{false};

// Appends each step to the end of the block, and then removes what was left behind.
class Rewriter {
 public:
  Rewriter(jit::Block* block, BlockGraph described, const ScriptFacts& facts)
      : block_(block), graph_(*block->owningGraph()), described_(std::move(described)) {
    for (jit::Value* value : described_.values) {
      writers_.push_back(value ? facts.writers(value) : std::vector<const jit::Node*>());
    }
  }

  void run(const Partition& partition) {
    const std::vector<jit::Node*> original(block_->nodes().begin(), block_->nodes().end());
    const jit::WithInsertPoint atEnd(block_);
    for (const Partition::Step& step : partition.steps) {
      if (step.region >= 0) {
        appendRegion(partition.regions[step.region]);
        continue;
      }
      for (jit::Node* node : described_.nodes[step.node]) append(node);
    }
    appendGlue(block_->outputs().vec());
    for (jit::Node* node : original | std::views::reverse) {
      const bool isKept = node->kind() == c10::prim::Constant || appended_.contains(node);
      if (!isKept) node->destroy();
    }
  }

 private:
  void appendGlue(const std::vector<jit::Value*>& values) {
    for (jit::Value* value : values) {
      jit::Node* node = value->node();
      if (described_.glue.contains(node) && !appended_.contains(node)) append(node);
    }
  }

  void append(jit::Node* node) {
    appendGlue(valuesRead(node));
    node->moveBefore(block_->return_node());
    appended_.insert(node);
  }

  jit::Value* list(const c10::TypePtr& element, const std::vector<int>& ids) {
    std::vector<jit::Value*> items;
    items.reserve(ids.size());
    for (const int id : ids) items.push_back(described_.values[id]);
    jit::Node* node = graph_.create(c10::prim::ListConstruct, items);
    return graph_.insertNode(node)->output()->setType(c10::ListType::create(element));
  }

  // A write that has been appended comes earlier, unless the block is in a loop.
  std::vector<int64_t> overwrittenLater(const Region& region) const {
    const auto mayComeLater = [&](const jit::Node* writer) {
      return !described_.rewritten.contains(writer) &&
             (block_->owningNode() || !appended_.contains(writer));
    };
    std::vector<int64_t> positions;
    for (int i = 0; i < count(region.tensors); ++i) {
      if (std::ranges::any_of(writers_[region.tensors[i]], mayComeLater)) positions.push_back(i);
    }
    return positions;
  }

  void appendRegion(const Region& region) {
    jit::Node* call = graph_.create(
        c10::Symbol::fromQualString("fuser::run"),
        {graph_.insertConstant(region.program), list(c10::TensorType::get(), region.tensors),
         list(c10::NumberType::get(), region.scalars),
         graph_.insertConstant(overwrittenLater(region))});
    graph_.insertNode(call)->output()->setType(c10::ListType::ofTensors());
    jit::Node* results =
        graph_.insertNode(graph_.createListUnpack(call->output(), region.outputs.size()));
    for (size_t i = 0; i < region.outputs.size(); ++i) {
      jit::Value*& value = described_.values[region.outputs[i]];
      if (value) value->replaceAllUsesWith(results->output(i));
      value = results->output(i);
    }
  }

  jit::Block* block_;
  jit::Graph& graph_;
  BlockGraph described_;
  std::vector<std::vector<const jit::Node*>> writers_;  // by the described graph's value
  std::unordered_set<const jit::Node*> appended_;
};

void fuseBlock(jit::Block* block, const ScriptFacts& facts) {
  for (jit::Node* node : block->nodes()) {
    for (jit::Block* inner : node->blocks()) fuseBlock(inner, facts);
  }
  BlockGraph described = describeBlock(block, facts);
  const Partition partition = findRegions(described.graph);
  if (!partition.regions.empty()) Rewriter(block, std::move(described), facts).run(partition);
}

void fuseGraph(std::shared_ptr<jit::Graph>& graph) {
  if (!passEnabled || asksForGradients(*graph)) return;
  std::shared_ptr<jit::Graph> untouched = graph->copy();
  try {
    simplifySizes(*graph);
    fuseBlock(graph->block(), ScriptFacts(graph));
  } catch (const std::exception& error) {
    if (strictEnabled()) throw;
    ++stats().fallbacks;
    // Not warn(): the executor holds a lock here, under which Python's must not be taken.
    TORCH_WARN("torch_fuser failed on a TorchScript graph, so it is not fused. The cause: ",
               error.what());
    graph = std::move(untouched);
  }
}

// By itself PyTorch profiles only what NNC fuses.
bool wantsProfile(const jit::Node* node) {
  return passEnabled && OpTable::instance().findForScript(tableName(node));
}

}  // namespace
}  // namespace fuser

namespace torch_fuser {

// The pass is never removed: PyTorch's list of passes has no lock, and other threads may be in it.
void enable() {
  static std::once_flag registered;
  std::call_once(registered, [] {
    fuser::registerRegionOp();
    fuser::showWholeGraphs();
    torch::jit::registerPrePass(fuser::fuseGraph);
    torch::jit::RegisterProfilingNode(fuser::wantsProfile);
  });
  fuser::passEnabled = true;
}

void disable() { fuser::passEnabled = false; }
bool isEnabled() { return fuser::passEnabled; }
std::int64_t launchCount() { return fuser::stats().launches; }

}  // namespace torch_fuser
