// Turns the nodes of each slot into a program, and lists the steps of the new graph.
#include "program/regions.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "program/op_table.h"
#include "program/region_analysis.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int kUnused = Program::Statement::kUnused;

Operand renumbered(Operand operand, const std::unordered_map<int, int>& numbers) {
  if (auto* value = std::get_if<Operand::Value>(&operand.content)) {
    value->number = numbers.at(value->number);
  }
  if (auto* list = std::get_if<Operand::List>(&operand.content)) {
    for (Operand& item : *list) item = renumbered(std::move(item), numbers);
  }
  return operand;
}

class Partitioner {
 public:
  explicit Partitioner(const OpGraph& graph)
      : graph_(graph),
        facts_(classifyNodes(graph)),
        slots_(placeNodes(facts_)),
        needed_(graph.values.size()),
        kept_(graph.nodes.size()) {}

  Partition run() {
    std::map<int, Draft> drafts;  // by slot
    for (int node = 0; node < count(graph_.nodes); ++node) {
      if (facts_.nodes[node].isInRegion()) drafts[slots_[node]].nodes.insert(node);
    }
    for (auto& [slot, draft] : drafts) complete(slot, draft);
    findKeptNodes();

    std::map<int, std::vector<int>> keptBySlot;
    for (int node = 0; node < count(graph_.nodes); ++node) {
      if (kept_[node]) keptBySlot[slots_[node]].push_back(node);
    }
    for (const auto& entry : drafts) keptBySlot.try_emplace(entry.first);
    for (const auto& [slot, nodes] : keptBySlot) {
      const auto draft = drafts.find(slot);
      addSteps(nodes, draft == drafts.end() ? nullptr : &draft->second);
    }
    return std::move(partition_);
  }

 private:
  struct Draft {
    std::set<int> nodes;
    std::vector<int> inputs;  // in order of first use
  };

  // Whether the region of `slot` has its own copy of a free node. A size of a tensor from elsewhere
  // is read outside, or the tensor would stay alive just to be measured.
  bool isCopied(int node, int slot, int span) const {
    const NodeFacts& facts = facts_.nodes[node];
    if (facts.use != NodeUse::Free || !facts.reason.empty() || facts.span != span) return false;
    if (facts.op->role != OpRole::Scalar || facts.reads.empty()) return true;
    if (!facts_.isTensor[facts.reads[0]]) return true;
    const int producer = facts_.producers[facts.reads[0]];
    if (producer < 0) return false;
    const NodeFacts& source = facts_.nodes[producer];
    if (source.use == NodeUse::Free) return source.reason.empty();
    return source.isInRegion() && slots_[producer] == slot;
  }

  // Adds the free nodes that the region reads, and finds its inputs.
  void complete(int slot, Draft& draft) {
    const int span = facts_.nodes[*draft.nodes.begin()].span;
    std::vector<int> pending(draft.nodes.begin(), draft.nodes.end());
    while (!pending.empty()) {
      const int node = pending.back();
      pending.pop_back();
      for (int value : facts_.nodes[node].reads) {
        const int producer = facts_.producers[value];
        if (producer < 0 || draft.nodes.contains(producer)) continue;
        if (isCopied(producer, slot, span)) {
          draft.nodes.insert(producer);
          pending.push_back(producer);
        }
      }
    }
    std::set<int> seen;
    for (int node : draft.nodes) {
      for (int value : facts_.nodes[node].reads) {
        if (draft.nodes.contains(facts_.producers[value]) || !seen.insert(value).second) continue;
        draft.inputs.push_back(value);
        needed_[value] = true;
      }
    }
  }

  void findKeptNodes() {
    for (int value : graph_.outputs) needed_[value] = true;
    const auto isNeeded = [&](int value) { return value != kUnused && needed_[value]; };
    for (int node = count(graph_.nodes) - 1; node >= 0; --node) {
      const NodeFacts& facts = facts_.nodes[node];
      kept_[node] =
          facts.use == NodeUse::Outside ||
          (facts.use == NodeUse::Free && std::ranges::any_of(graph_.nodes[node].results, isNeeded));
      if (!kept_[node]) continue;
      for (int value : facts.reads) needed_[value] = true;
    }
  }

  // The steps of one slot: the free nodes that its region reads, the region, and then the rest.
  void addSteps(const std::vector<int>& nodes, const Draft* draft) {
    std::set<int> after;
    for (int node : nodes) {
      const auto comesLater = [&](int value) {
        const int producer = facts_.producers[value];
        return producer >= 0 && (after.contains(producer) || (facts_.nodes[producer].isInRegion() &&
                                                              slots_[producer] == slots_[node]));
      };
      const NodeFacts& facts = facts_.nodes[node];
      if (facts.use == NodeUse::Outside || std::ranges::any_of(facts.reads, comesLater)) {
        after.insert(node);
      } else {
        addNodeStep(node);
      }
    }
    if (draft) {
      partition_.steps.push_back({.region = count(partition_.regions)});
      partition_.regions.push_back(build(*draft));
    }
    for (int node : after) {
      if (facts_.nodes[node].use == NodeUse::Free) addNodeStep(node);
    }
    for (int node : after) {
      if (facts_.nodes[node].use == NodeUse::Outside) addNodeStep(node);
    }
  }

  void addNodeStep(int node) {
    partition_.steps.push_back({.node = node});
    const NodeFacts& facts = facts_.nodes[node];
    if (facts.use != NodeUse::Outside || facts.isView || graph_.nodes[node].trivial) return;
    if (facts.op && facts.op->role == OpRole::Scalar) return;
    partition_.unfused.push_back({node, facts.reason});
  }

  // The inputs that the region's writes land in.
  std::set<int> writtenInputs(const Draft& draft) const {
    std::set<int> written;
    for (int node : draft.nodes) {
      if (facts_.nodes[node].use != NodeUse::Write) continue;
      int value = facts_.nodes[node].reads[0];
      while (draft.nodes.contains(facts_.producers[value])) {
        value = facts_.nodes[facts_.producers[value]].reads[0];
      }
      written.insert(value);
    }
    return written;
  }

  Region build(const Draft& draft) const {
    Region region;
    const std::set<int> written = writtenInputs(draft);
    for (int value : draft.inputs) {
      std::vector<int>& others = facts_.isTensor[value] ? region.tensors : region.scalars;
      (written.contains(value) ? region.written : others).push_back(value);
    }

    Program program{.eagerRounding = graph_.eagerRounding, .writtenCount = count(region.written)};
    std::unordered_map<int, int> numbers;
    const auto define = [&](int value) {
      return value == kUnused ? kUnused : numbers[value] = program.valueCount++;
    };
    for (const std::vector<int>* inputs : {&region.written, &region.tensors, &region.scalars}) {
      for (int value : *inputs) {
        const OpGraph::Value& input = graph_.values[value];
        (facts_.isTensor[value] ? program.tensors : program.scalars)
            .push_back({.value = define(value),
                        .kind = input.kind.value_or(ValueKind::Tensor),
                        .dynamic = input.dynamic && input.kind == ValueKind::Int,
                        .dynamicAxes = input.dynamicAxes});
      }
    }

    for (int position : draft.nodes) {
      const OpGraph::Node& node = graph_.nodes[position];
      const NodeFacts& facts = facts_.nodes[position];
      if (facts.isInRegion()) region.device = node.device;
      if (facts.use == NodeUse::Write) {
        program.writes.push_back({numbers.at(facts.reads[0]), numbers.at(facts.reads[1])});
        continue;
      }
      Program::Statement statement{.op = facts.op, .rounded = node.rounded};
      for (const Operand& operand : facts.operands) {
        statement.operands.push_back(renumbered(operand, numbers));
      }
      for (int value : node.results) {
        statement.results.push_back(define(value));
        if (value == kUnused || facts.use == NodeUse::Free || !needed_[value]) continue;
        const OpGraph::Value& output = graph_.values[value];
        program.outputs.push_back({numbers.at(value),
                                   graph_.dtypesMayChange ? std::nullopt : output.dtype,
                                   output.order});
        region.outputs.push_back(value);
      }
      program.statements.push_back(std::move(statement));
      region.nodes.push_back(position);
    }
    region.program = toString(program);
    return region;
  }

  const OpGraph& graph_;
  const GraphFacts facts_;
  const std::vector<int> slots_;
  std::vector<bool> needed_;  // by value: some step of the new graph reads it
  std::vector<bool> kept_;    // by node: it is a step of the new graph
  Partition partition_;
};

}  // namespace

Partition findRegions(const OpGraph& graph) { return Partitioner(graph).run(); }

std::vector<std::string> supportedOps() {
  std::vector<std::string> names;
  for (const auto& entry : OpTable::instance().all()) names.push_back(entry.first);
  return names;
}

}  // namespace fuser
