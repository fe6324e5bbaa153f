#include "torch/script/sizes.h"

#include <torch/csrc/jit/ir/constants.h>

#include <algorithm>

namespace fuser {
namespace {

namespace aten = c10::aten;

// The op on integers that does what the node does on 0-dim tensors.
std::optional<c10::Symbol> integerOp(jit::Node* node) {
  const c10::Symbol kind = node->kind();
  const size_t operands = node->inputs().size();
  if (operands == 2 && (kind == aten::mul || kind == aten::remainder)) return kind;
  if (operands == 2 && kind == aten::floor_divide) return aten::floordiv;
  if (operands != 3) return std::nullopt;
  const std::optional<c10::IValue> last = jit::toIValue(unprofiled(node->input(2)));
  if ((kind == aten::add || kind == aten::sub) && last == c10::IValue(1)) return kind;
  if (kind == aten::div && last == c10::IValue("floor")) return aten::floordiv;
  return std::nullopt;
}

class SizeSimplifier {
 public:
  explicit SizeSimplifier(jit::Graph& graph) : graph_(graph) {}

  void visit(jit::Node* node) {
    if (node->inputs().empty() || node->outputs().size() != 1) return;
    const jit::WithInsertPoint before(node);
    jit::Value* first = unprofiled(node->input(0));
    if (node->kind() == aten::Int) {
      if (jit::Value* integer = wrapped(first)) node->output()->replaceAllUsesWith(integer);
    } else if (node->kind() == aten::__getitem__ && isUnchangedSize(first, node)) {
      node->output()->replaceAllUsesWith(
          graph_.insert(aten::size, {first->node()->input(), node->input(1)}));
    } else if (node->kind() == c10::prim::NumToTensor && isInteger(first)) {
      integers_[node->output()] = first;
    } else if (const auto op = integerOp(node);
               op && node->output()->type()->cast<c10::TensorType>()) {
      jit::Value* second = unprofiled(node->input(1));
      if (!integers_.contains(first) && !integers_.contains(second)) return;
      jit::Value* a = wrapped(first);
      jit::Value* b = isInteger(second) ? second : wrapped(second);
      if (a && b) integers_[node->output()] = graph_.insert(*op, {a, b});
    }
  }

 private:
  static bool isInteger(const jit::Value* value) {
    return value->type()->kind() == c10::TypeKind::IntType;
  }

  // Whether the list is the size of a tensor, and neither can have changed when `reader` runs.
  static bool isUnchangedSize(const jit::Value* list, const jit::Node* reader) {
    if (list->node()->kind() != aten::size ||
        list->node()->owningBlock() != reader->owningBlock()) {
      return false;
    }
    constexpr int kFarthest = 16;
    const jit::Node* node = list->node();
    for (int distance = 0; distance < kFarthest && node != reader;
         ++distance, node = node->next()) {
      const c10::FunctionSchema* schema = node->maybeSchema();
      const bool isPure = schema && !schema->is_mutable() && !node->hasSideEffects();
      if (!isPure && !isProfile(node) && node->kind() != c10::prim::Constant) return false;
    }
    return node == reader;
  }

  // The integer in a 0-dim tensor, or null if it is not known to hold one that never changes.
  jit::Value* wrapped(jit::Value* tensor) {
    if (isMutated(tensor)) return nullptr;
    if (const auto found = integers_.find(tensor); found != integers_.end()) return found->second;
    const std::optional<at::Tensor> constant = jit::constant_as<at::Tensor>(tensor);
    if (!constant || constant->dim() != 0 || constant->scalar_type() != at::kLong) return nullptr;
    return graph_.insertConstant(constant->item<int64_t>());
  }

  // `size += 1` in traced code writes to the tensor.
  static bool isMutated(const jit::Value* value) {
    return std::ranges::any_of(value->uses(), [](const jit::Use& use) {
      if (isProfile(use.user)) return isMutated(use.user->output());
      const c10::FunctionSchema* schema = use.user->maybeSchema();
      return schema && use.offset < schema->arguments().size() &&
             schema->arguments()[use.offset].alias_info();
    });
  }

  jit::Graph& graph_;
  std::unordered_map<const jit::Value*, jit::Value*> integers_;  // by the tensor that holds each
};

}  // namespace

void simplifySizes(jit::Graph& graph) {
  SizeSimplifier simplifier(graph);
  for (jit::Node* node : allNodes(graph.block())) simplifier.visit(node);
}

}  // namespace fuser
