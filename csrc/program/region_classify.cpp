// Decides which nodes are fused, which are free, and why the others are left to PyTorch.
#include <algorithm>
#include <numeric>

#include "program/op_table.h"
#include "program/region_analysis.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int kUnused = Program::Statement::kUnused;

bool isWrite(const OpGraph::Node& node) { return node.op == "aten.copy_.default"; }

bool hasOnlyPlainStrings(const Operand& operand) {
  if (const auto* list = operand.as<Operand::List>()) {
    return std::ranges::all_of(*list, hasOnlyPlainStrings);
  }
  const auto* text = operand.as<std::string>();
  return !text || std::ranges::all_of(
                      *text, [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; });
}

class Classifier {
 public:
  explicit Classifier(const OpGraph& graph) : graph_(graph) {
    facts_.nodes.resize(graph.nodes.size());
    facts_.producers.assign(graph.values.size(), -1);
    facts_.bases.resize(graph.values.size());
    std::iota(facts_.bases.begin(), facts_.bases.end(), 0);
    for (const OpGraph::Value& value : graph.values) {
      facts_.isTensor.push_back(value.kind == ValueKind::Tensor);
    }
  }

  GraphFacts run() {
    for (int node = 0; node < count(graph_.nodes); ++node) classify(node);
    findFreeNodes();
    return std::move(facts_);
  }

 private:
  void classify(int position) {
    const OpGraph::Node& node = graph_.nodes[position];
    NodeFacts& facts = facts_.nodes[position];
    const auto read = [&](int value) { facts.reads.push_back(checked(value)); };
    for (const Operand& operand : node.operands) forEachValue(operand, read);
    for (const auto& keyword : node.keywords) forEachValue(keyword.second, read);

    facts.op = OpTable::instance().find(node.op);
    facts.isView = node.aliases || (facts.op && facts.op->mayReturnView() && !node.copies);
    facts.reason = refusal(node, facts);
    if (facts.reason.empty()) facts.use = isWrite(node) ? NodeUse::Write : NodeUse::Fused;
    // One that waits for a region needs a slot of its own, so that a later region can read it.
    const auto isAvailable = [&](int value) {
      const int producer = facts_.producers[value];
      return producer < 0 || !facts_.nodes[producer].reason.empty();
    };
    if (node.trivial && !facts.reason.empty() && std::ranges::all_of(facts.reads, isAvailable)) {
      facts.use = NodeUse::Free;
    }
    facts.isBarrier = node.barrier || (isWrite(node) && facts.use == NodeUse::Outside);
    facts.leads = node.leads;

    const bool hasDevice = facts.isInRegion() && !facts.isView && !node.device.empty();
    if (node.startsSpan || (hasDevice && !device_.empty() && node.device != device_)) ++span_;
    if (hasDevice) device_ = node.device;
    facts.span = span_;
    if (facts.isBarrier) ++span_;

    for (int result : node.results) {
      if (result == kUnused) continue;
      facts_.producers[checked(result)] = position;
      if (facts.isView && !facts.reads.empty()) facts_.bases[result] = facts_.bases[facts.reads[0]];
    }
  }

  int checked(int value) const {
    FUSER_CHECK(value >= 0 && value < count(graph_.values), "the graph has no value ", value);
    return value;
  }

  // Empty if the node is fusible, and then its operands are bound.
  std::string refusal(const OpGraph::Node& node, NodeFacts& facts) const {
    if (!node.refusal.empty()) return node.refusal;
    if (node.barrier) return "it has side effects";
    if (!facts.op && !isWrite(node)) return "it is not in the table of ops";
    const auto isForeign = [&](int value) {
      return value != kUnused && !graph_.values[checked(value)].kind;
    };
    if (std::ranges::any_of(facts.reads, isForeign) ||
        std::ranges::any_of(node.results, isForeign)) {
      return "an operand or result has a type that kernels lack";
    }
    if (isWrite(node)) return writeRefusal(node, facts);
    const auto holdsFloat8 = [&](int value) {
      const std::optional<DType> dtype =
          value == kUnused ? std::nullopt : graph_.values[value].dtype;
      return dtype && isFloat8(*dtype);
    };
    if (!facts.op->takesFloat8 && (std::ranges::any_of(facts.reads, holdsFloat8) ||
                                   std::ranges::any_of(node.results, holdsFloat8))) {
      return "kernels only move and convert float8";
    }

    try {
      facts.operands = bindOperands(*facts.op, node.operands, node.keywords);
    } catch (const UserError& error) {
      return error.what();
    }
    if (!facts.op->updated(facts.operands).empty()) return "it updates an operand in place";
    if (!std::ranges::all_of(facts.operands, hasOnlyPlainStrings)) return "it takes an odd string";
    const int expected = facts.op->resultCount;
    if (node.results.empty() ||
        (expected != OpDefinition::kList && expected != count(node.results))) {
      return "its results are not taken apart";
    }
    const bool indexes = node.op == "aten.index.Tensor" || node.op == "aten.index_put.default";
    if (indexes && hasMask(facts.operands[1])) {
      return "a mask as an index gives a size that depends on the data";
    }
    if (node.op == "aten.view.dtype" && regroupsMemory(node, facts)) {
      return "it views memory at another width, which costs PyTorch nothing";
    }
    return "";
  }

  // A kernel would load the parts one by one, and not in vectors. It still takes a view as 16-bit
  // floats, since only a program with a bit cast keeps the bits of their NaNs.
  bool regroupsMemory(const OpGraph::Node& node, const NodeFacts& facts) const {
    if (facts.reads.empty() || node.results[0] == kUnused) return false;
    const std::optional<DType> from = graph_.values[facts.reads[0]].dtype;
    const std::optional<DType> to = graph_.values[node.results[0]].dtype;
    if (!from || !to || byteSize(*from) == byteSize(*to)) return false;
    const int producer = facts_.producers[facts_.bases[facts.reads[0]]];
    const bool isInMemory = producer < 0 || !facts_.nodes[producer].reason.empty();
    // A region cannot take a tensor that it writes to under a second name.
    const Operand base{Operand::Value{facts_.bases[facts.reads[0]]}};
    const bool isWritten = std::ranges::any_of(graph_.nodes, [&](const OpGraph::Node& other) {
      return isWrite(other) && !other.operands.empty() && other.operands[0] == base;
    });
    return isInMemory && !isWritten && !(isFloating(*to) && byteSize(*to) == 2);
  }

  bool hasMask(const Operand& indices) const {
    bool found = false;
    forEachValue(indices, [&](int value) {
      const std::optional<DType> dtype = graph_.values[value].dtype;
      found = found || dtype == DType::Bool || dtype == DType::UInt8;
    });
    return found;
  }

  std::string writeRefusal(const OpGraph::Node& node, NodeFacts& facts) const {
    const auto isTensor = [&](int value) { return facts_.isTensor[value]; };
    if (count(facts.reads) != 2 || !std::ranges::all_of(facts.reads, isTensor)) {
      return "it does not copy one tensor to another";
    }
    if (std::ranges::any_of(node.results, [](int result) { return result != kUnused; })) {
      return "its result is read";
    }
    for (int value = facts.reads[0]; facts_.producers[value] >= 0;) {
      const NodeFacts& producer = facts_.nodes[facts_.producers[value]];
      if (!producer.reason.empty()) break;
      if (producer.op->role != OpRole::View) return "it writes to the result of a fused op";
      value = producer.reads[0];
    }
    return "";
  }

  bool isWideningCast(const OpGraph::Node& node, const NodeFacts& facts) const {
    if (facts.op->role != OpRole::Cast && facts.op->role != OpRole::MaybeView) return false;
    if (facts.reads.size() != 1 || node.results[0] == kUnused) return false;
    const std::optional<DType> from = graph_.values[facts.reads[0]].dtype;
    const std::optional<DType> to = graph_.values[node.results[0]].dtype;
    return from && to && byteSize(*from) < byteSize(*to);
  }

  // A value escapes if it must exist in memory. A factory or a cast that does is no longer free.
  void findFreeNodes() {
    const size_t values = graph_.values.size();
    std::vector<bool> live(values);
    std::vector<bool> escapes(values);
    std::vector<bool> written(values);
    for (int value : graph_.outputs) live[checked(value)] = escapes[value] = true;
    for (const NodeFacts& facts : facts_.nodes) {
      if (facts.use == NodeUse::Write) written[facts_.bases[facts.reads[0]]] = true;
    }

    for (int position = count(graph_.nodes) - 1; position >= 0; --position) {
      const OpGraph::Node& node = graph_.nodes[position];
      NodeFacts& facts = facts_.nodes[position];
      const auto anyResult = [&](const std::vector<bool>& flags) {
        return std::ranges::any_of(node.results, [&](int v) { return v != kUnused && flags[v]; });
      };
      if (facts.use == NodeUse::Fused) {
        const auto isWritten = [&](int value) { return written[facts_.bases[value]]; };
        const bool isCheap =
            facts.op->role == OpRole::Factory || ((node.cheap || isWideningCast(node, facts)) &&
                                                  std::ranges::none_of(facts.reads, isWritten));
        if (facts.isView || facts.op->role == OpRole::Scalar || (isCheap && !anyResult(escapes))) {
          facts.use = NodeUse::Free;
        }
        if (!anyResult(live)) facts.use = NodeUse::Dead;
      }
      if (node.trivial && !anyResult(live)) facts.use = NodeUse::Dead;
      if (facts.use == NodeUse::Dead) continue;
      const bool runsOutside =
          !facts.reason.empty() || (facts.use == NodeUse::Free && anyResult(escapes));
      for (int value : facts.reads) {
        const int producer = facts_.producers[value];
        live[value] = true;
        if (runsOutside || (producer >= 0 && facts_.nodes[producer].span != facts.span)) {
          escapes[value] = true;
        }
      }
    }
  }

  const OpGraph& graph_;
  GraphFacts facts_;
  std::string device_;  // of the last fused node
  int span_ = 0;
};

}  // namespace

GraphFacts classifyNodes(const OpGraph& graph) { return Classifier(graph).run(); }

}  // namespace fuser
