// Gives each fused node a slot: the place between two nodes that are left to PyTorch.
//
// Nodes are first hoisted as far as their operands allow. Those that meet in a slot and share a
// tensor form a group. A group then sinks to its first reader, if that is fused too:
//
//   gate = mm(..)               g = mm(..)
//   s = silu(gate)   sinks      dup = g * s
//   up = mm(..)                 mm(dup, ..)
//   y = s * up                  dgate = f(g, up, gate)    is hoisted, as it shares g with dup
#include <algorithm>
#include <climits>
#include <map>
#include <set>

#include "program/region_analysis.h"
#include "support/containers.h"

namespace fuser {
namespace {

// How many slots a node may move either way. It bounds how much longer any tensor lives.
constexpr int kReach = 6;

class Placer {
 public:
  explicit Placer(const GraphFacts& facts)
      : facts_(facts), nodes_(facts.nodes.size()), memory_(facts.bases.size()) {}

  std::vector<int> run() {
    for (int node = 0; node < count(nodes_); ++node) hoist(node);
    formGroups();
    sinkGroups();
    std::vector<int> slots;
    for (int node = 0; node < count(nodes_); ++node) {
      // A free node that is kept outside follows whatever it reads.
      if (use(node) == NodeUse::Free) {
        for (int source : nodes_[node].sources) {
          nodes_[node].slot = std::max(nodes_[node].slot, readyAt(source));
        }
      }
      slots.push_back(nodes_[node].slot);
    }
    return slots;
  }

 private:
  struct Placement {
    int original = 0;  // the slot that it stood in
    int slot = 0;
    int group = 0;             // a node of the same group, or itself for the one that names it
    bool pinned = false;       // by an operand, so that it was hoisted no further
    std::vector<int> sources;  // the nodes that must not run after it, free ones looked through
    std::vector<int> tensors;  // the memory that it reads, likewise
  };
  struct Memory {
    std::vector<int> readers;  // since the last write
    int writtenAt = -1;        // the original slot of the last write
  };

  NodeUse use(int node) const { return facts_.nodes[node].use; }
  bool isInRegion(int node) const { return facts_.nodes[node].isInRegion(); }
  // The first slot whose region can read the node's results.
  int readyAt(int node) const { return nodes_[node].slot + (isInRegion(node) ? 0 : 1); }

  void collectSources(int node) {
    Placement& placement = nodes_[node];
    for (int value : facts_.nodes[node].reads) {
      const int producer = facts_.producers[value];
      if (producer >= 0 && use(producer) == NodeUse::Free) {
        appendAll(placement.sources, nodes_[producer].sources);
        appendAll(placement.tensors, nodes_[producer].tensors);
        continue;
      }
      if (producer >= 0) placement.sources.push_back(producer);
      if (facts_.isTensor[value]) placement.tensors.push_back(facts_.bases[value]);
    }
    for (std::vector<int>* items : {&placement.sources, &placement.tensors}) {
      std::ranges::sort(*items);
      items->erase(std::unique(items->begin(), items->end()), items->end());
    }
  }

  void hoist(int node) {
    const NodeFacts& facts = facts_.nodes[node];
    Placement& placement = nodes_[node];
    placement.group = node;
    if (facts.span == count(spanStarts_)) spanStarts_.push_back(++now_);
    if (facts.span > count(spanStarts_)) spanStarts_.resize(facts.span + 1, ++now_);
    if (facts.use == NodeUse::Dead) return;
    collectSources(node);
    placement.original = placement.slot = now_;
    if (facts.use == NodeUse::Free) {
      placement.slot = spanStarts_.back();
      return;
    }

    // Reads in a region see what memory held before it, so a read after a write needs a later one.
    int earliest = spanStarts_.back();
    for (int tensor : placement.tensors) {
      earliest = std::max(earliest, memory_[tensor].writtenAt + 1);
      memory_[tensor].readers.push_back(node);
    }
    if (facts.leads) {
      for (int source : placement.sources) earliest = std::max(earliest, nodes_[source].slot + 1);
    }
    placement.original = placement.slot = now_ = std::max(now_, earliest);
    if (facts.use == NodeUse::Outside) {
      ++now_;
      return;
    }
    if (facts.use == NodeUse::Write) {
      Memory& written = memory_[facts_.bases[facts.reads[0]]];
      std::erase(written.readers, node);
      appendAll(placement.sources, written.readers);
      written = {.writtenAt = now_};
    }
    for (int source : placement.sources) earliest = std::max(earliest, readyAt(source));
    // A write frees a tensor and makes none, so it may be hoisted any distance.
    placement.pinned = facts.use == NodeUse::Write || earliest >= now_ - kReach;
    placement.slot = placement.pinned ? earliest : now_ - kReach;
  }

  int groupOf(int node) {
    while (nodes_[node].group != node) node = nodes_[node].group = nodes_[nodes_[node].group].group;
    return node;
  }

  void formGroups() {
    std::map<std::pair<int, int>, int> firstReaders;  // by tensor and slot
    for (int node = 0; node < count(nodes_); ++node) {
      if (!isInRegion(node) || facts_.nodes[node].leads) continue;
      const auto meet = [&](int other) {
        if (!isInRegion(other) || nodes_[other].slot != nodes_[node].slot) return;
        const int group = groupOf(node);
        nodes_[group].group = groupOf(other);
      };
      for (int source : nodes_[node].sources) meet(source);
      for (int tensor : nodes_[node].tensors) {
        meet(firstReaders.try_emplace({tensor, nodes_[node].slot}, node).first->second);
      }
    }
  }

  struct Group {
    std::vector<int> members;
    int firstFusedReader = INT_MAX;  // slots
    int latest = INT_MAX;
  };

  int finalSlot(const Group& group) const {
    const Placement& first = nodes_[group.members[0]];
    const size_t nextSpan = facts_.nodes[group.members[0]].span + 1;
    int latest = std::min(group.latest, first.original + kReach);
    if (nextSpan < spanStarts_.size()) {
      latest = std::min(latest, spanStarts_[nextSpan] - 1);
    }
    bool pinned = false;
    for (int node : group.members) {
      if (use(node) == NodeUse::Write) latest = std::min(latest, nodes_[node].original);
      pinned = pinned || nodes_[node].pinned;
    }
    if (group.firstFusedReader <= latest) return group.firstFusedReader;
    // One call fewer: the rotations of q and k wait for each other, as attention waits for both.
    const auto later = occupied_.upper_bound(first.slot);
    if (group.latest == latest && later != occupied_.end() && *later <= latest) return *later;
    // A group that only reads old tensors gains nothing by running early.
    return pinned ? first.slot : std::min(first.original, latest);
  }

  void sinkGroups() {
    std::vector<Group> groups(nodes_.size());
    std::vector<int> order;
    for (int node = 0; node < count(nodes_); ++node) {
      if (isInRegion(node)) groups[groupOf(node)].members.push_back(node);
      if (isInRegion(node) && groupOf(node) == node) order.push_back(node);
      if (use(node) != NodeUse::Outside) continue;
      for (int source : nodes_[node].sources) {
        int& latest = groups[groupOf(source)].latest;
        latest = std::min(latest, nodes_[node].slot);
      }
    }
    // A group's readers are in later slots, so they have settled by the time that it is placed.
    std::ranges::stable_sort(order, std::greater(), [&](int node) { return nodes_[node].slot; });
    for (int name : order) {
      const int slot = finalSlot(groups[name]);
      occupied_.insert(slot);
      for (int node : groups[name].members) {
        nodes_[node].slot = slot;
        for (int source : nodes_[node].sources) {
          Group& earlier = groups[groupOf(source)];
          earlier.firstFusedReader = std::min(earlier.firstFusedReader, slot);
          // In one region, what its operands are made from would stay alive beside its results.
          if (facts_.nodes[node].leads) earlier.latest = std::min(earlier.latest, slot - 1);
        }
      }
    }
  }

  const GraphFacts& facts_;
  std::vector<Placement> nodes_;
  std::vector<Memory> memory_;  // by base value
  std::vector<int> spanStarts_;
  std::set<int> occupied_;  // the slots that groups have settled in
  int now_ = 0;
};

}  // namespace

std::vector<int> placeNodes(const GraphFacts& facts) { return Placer(facts).run(); }

}  // namespace fuser
