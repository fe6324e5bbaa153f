#include "torch/script/whole_graph.h"

#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/runtime/logging.h>
#include <torch_fuser/torch_fuser.h>

#include <algorithm>
#include <mutex>

#include "torch/script/facts.h"

namespace fuser {
namespace {

// It ends with the node that counts the profiled runs.
bool isBeingProfiled(jit::Graph& graph) {
  const jit::Node* last = graph.return_node()->prev();
  return last->kind() == c10::prim::profile && last->inputs().empty();
}

c10::TensorTypePtr profiledType(const jit::Node* node) {
  if (node->kind() != c10::prim::profile || !node->hasAttribute(c10::attr::profiled_type)) {
    return nullptr;
  }
  return node->ty(c10::attr::profiled_type)->cast<c10::TensorType>();
}

// Another thread may be copying the graph, to optimize it. So the attribute stays where it is, and
// its new type keeps the old one alive. That thread then fuses less, but reads nothing freed.
void hideGradient(jit::Node* node) {
  const c10::TensorTypePtr seen = profiledType(node);
  const auto both = std::make_shared<std::pair<c10::TensorTypePtr, c10::TensorTypePtr>>(
      seen, seen->withRequiresGrad(false));
  const_cast<c10::TypePtr&>(node->ty(c10::attr::profiled_type)) =
      c10::TensorTypePtr(both, both->second.get());
}

void hideGradients(jit::Graph& graph) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  std::vector<jit::Node*> nodes = allNodes(graph.block());
  std::erase_if(nodes, [](const jit::Node* node) {
    const c10::TensorTypePtr seen = profiledType(node);
    return !seen || seen->requiresGrad() != true;
  });
  const auto isFused = [](const jit::Node* node) {
    const std::optional<c10::Device> device = profiledType(node)->device();
    return device && isFusedOn(*device);
  };
  if (std::ranges::any_of(nodes, isFused)) std::ranges::for_each(nodes, hideGradient);
}

// Each executor tells the logger of a call before it chooses a plan. No other hook runs between the
// call that profiles a graph and the one that optimizes it.
class CallWatcher : public jit::logging::LoggerBase {
 public:
  void addStatValue(const std::string& name, int64_t value) override {
    next_->addStatValue(name, value);
    if (!torch_fuser::isEnabled() ||
        name != jit::logging::runtime_counters::GRAPH_EXECUTOR_INVOCATIONS) {
      return;
    }
    const std::shared_ptr<jit::Graph> graph = jit::lastExecutedOptimizedGraph();
    if (graph && isBeingProfiled(*graph)) hideGradients(*graph);
  }

 private:
  jit::logging::LoggerBase* next_ = jit::logging::getLogger();
};

}  // namespace

void showWholeGraphs() { jit::logging::setLogger(new CallWatcher); }

}  // namespace fuser
