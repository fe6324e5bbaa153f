// Gives each fused node a gap between the nodes that are left to PyTorch.
//
// Nodes first rise as far as their operands allow. Those that meet in a gap and share a tensor form
// a cluster. A cluster then sinks to its first reader, if that is fused too:
//
//   gate = mm(..)               g = mm(..)
//   s = silu(gate)   sinks      dup = g * s
//   up = mm(..)                 mm(dup, ..)
//   y = s * up                  dgate = f(g, up, gate)    rises, as it shares g with dup
#include <algorithm>
#include <climits>
#include <map>
#include <set>

#include "program/region_analysis.h"
#include "support/containers.h"

namespace fuser {
namespace {

// How many gaps a node may move either way. It bounds how much longer any tensor lives.
constexpr int kReach = 6;

class Placer {
 public:
  explicit Placer(const GraphFacts& facts)
      : facts_(facts), nodes_(facts.nodes.size()), memory_(facts.bases.size()) {}

  std::vector<int> run() {
    for (int node = 0; node < count(nodes_); ++node) rise(node);
    formClusters();
    sinkClusters();
    std::vector<int> gaps;
    for (int node = 0; node < count(nodes_); ++node) {
      // A free node that is kept outside follows whatever it reads.
      if (use(node) == NodeUse::Free) {
        for (int source : nodes_[node].sources) {
          nodes_[node].gap = std::max(nodes_[node].gap, readyAt(source));
        }
      }
      gaps.push_back(nodes_[node].gap);
    }
    return gaps;
  }

 private:
  struct Placement {
    int home = 0;  // the gap that it stood in
    int gap = 0;
    int cluster = 0;           // a node of the same cluster, or itself for the one that names it
    bool held = false;         // by an operand, so that it rose no further
    std::vector<int> sources;  // the nodes that must not run after it, free ones looked through
    std::vector<int> tensors;  // the memory that it reads, likewise
  };
  struct Memory {
    std::vector<int> readers;  // since the last write
    int writtenAt = -1;        // the home of the last write
  };

  NodeUse use(int node) const { return facts_.nodes[node].use; }
  bool isInRegion(int node) const { return facts_.nodes[node].isInRegion(); }
  // The first gap whose region can read the node's results.
  int readyAt(int node) const { return nodes_[node].gap + (isInRegion(node) ? 0 : 1); }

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

  void rise(int node) {
    const NodeFacts& facts = facts_.nodes[node];
    Placement& placement = nodes_[node];
    placement.cluster = node;
    if (facts.stretch == count(stretchStarts_)) stretchStarts_.push_back(++now_);
    if (facts.stretch > count(stretchStarts_)) stretchStarts_.resize(facts.stretch + 1, ++now_);
    if (facts.use == NodeUse::Dead) return;
    collectSources(node);
    placement.home = placement.gap = now_;
    if (facts.use == NodeUse::Free) {
      placement.gap = stretchStarts_.back();
      return;
    }

    // Reads in a region see what memory held before it, so a read after a write needs a later one.
    int earliest = stretchStarts_.back();
    for (int tensor : placement.tensors) {
      earliest = std::max(earliest, memory_[tensor].writtenAt + 1);
      memory_[tensor].readers.push_back(node);
    }
    placement.home = placement.gap = now_ = std::max(now_, earliest);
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
    // A write frees a tensor and makes none, so it may rise any distance.
    placement.held = facts.use == NodeUse::Write || earliest >= now_ - kReach;
    placement.gap = placement.held ? earliest : now_ - kReach;
  }

  int clusterOf(int node) {
    while (nodes_[node].cluster != node)
      node = nodes_[node].cluster = nodes_[nodes_[node].cluster].cluster;
    return node;
  }

  void formClusters() {
    std::map<std::pair<int, int>, int> firstReaders;  // by tensor and gap
    for (int node = 0; node < count(nodes_); ++node) {
      if (!isInRegion(node)) continue;
      const auto meet = [&](int other) {
        if (!isInRegion(other) || nodes_[other].gap != nodes_[node].gap) return;
        const int cluster = clusterOf(node);
        nodes_[cluster].cluster = clusterOf(other);
      };
      for (int source : nodes_[node].sources) meet(source);
      for (int tensor : nodes_[node].tensors) {
        meet(firstReaders.try_emplace({tensor, nodes_[node].gap}, node).first->second);
      }
    }
  }

  struct Cluster {
    std::vector<int> members;
    int firstFusedReader = INT_MAX;  // gaps
    int latest = INT_MAX;
  };

  int finalGap(const Cluster& cluster) const {
    const Placement& first = nodes_[cluster.members[0]];
    const size_t nextStretch = facts_.nodes[cluster.members[0]].stretch + 1;
    int latest = std::min(cluster.latest, first.home + kReach);
    if (nextStretch < stretchStarts_.size()) {
      latest = std::min(latest, stretchStarts_[nextStretch] - 1);
    }
    bool held = false;
    for (int node : cluster.members) {
      if (use(node) == NodeUse::Write) latest = std::min(latest, nodes_[node].home);
      held = held || nodes_[node].held;
    }
    if (cluster.firstFusedReader <= latest) return cluster.firstFusedReader;
    // One call fewer: the rotations of q and k wait for each other, as attention waits for both.
    const auto later = occupied_.upper_bound(first.gap);
    if (cluster.latest == latest && later != occupied_.end() && *later <= latest) return *later;
    // A cluster that only reads old tensors gains nothing by running early.
    return held ? first.gap : std::min(first.home, latest);
  }

  void sinkClusters() {
    std::vector<Cluster> clusters(nodes_.size());
    std::vector<int> order;
    for (int node = 0; node < count(nodes_); ++node) {
      if (isInRegion(node)) clusters[clusterOf(node)].members.push_back(node);
      if (isInRegion(node) && clusterOf(node) == node) order.push_back(node);
      if (use(node) != NodeUse::Outside) continue;
      for (int source : nodes_[node].sources) {
        int& latest = clusters[clusterOf(source)].latest;
        latest = std::min(latest, nodes_[node].gap);
      }
    }
    // A cluster's readers are in later gaps, so they have settled when its turn comes.
    std::ranges::stable_sort(order, std::greater(), [&](int node) { return nodes_[node].gap; });
    for (int name : order) {
      const int gap = finalGap(clusters[name]);
      occupied_.insert(gap);
      for (int node : clusters[name].members) {
        nodes_[node].gap = gap;
        for (int source : nodes_[node].sources) {
          int& first = clusters[clusterOf(source)].firstFusedReader;
          first = std::min(first, gap);
        }
      }
    }
  }

  const GraphFacts& facts_;
  std::vector<Placement> nodes_;
  std::vector<Memory> memory_;  // by base value
  std::vector<int> stretchStarts_;
  std::set<int> occupied_;  // the gaps that clusters have settled in
  int now_ = 0;
};

}  // namespace

std::vector<int> placeNodes(const GraphFacts& facts) { return Placer(facts).run(); }

}  // namespace fuser
