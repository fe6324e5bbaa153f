#include "segmenter/segmenter.h"

#include <map>
#include <set>
#include <unordered_set>

#include "passes/flatten.h"
#include "segmenter/overwriting.h"
#include "segmenter/stops.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

// Up to this many kernels, time is spent on a better order of merging.
constexpr int kFewGroups = 48;
constexpr int kFewReaders = 6;

void requireSafeWrites(const FlatFusion& flat) {
  for (const FlatStore& write : flat.stores) {
    const int buffer = write.layout.buffer;
    if (flat.source->buffers[buffer].role != Buffer::Role::Input) continue;
    const auto writes =
        std::ranges::count(flat.stores, buffer, [](const FlatStore& s) { return s.layout.buffer; });
    FUSER_REFUSE_UNLESS(writes == 1 && canOverwrite(flat, write, buffer),
                        "it would overwrite memory that other threads have yet to read");
  }
}

class Segmenter {
 public:
  Segmenter(Fusion& fusion, const Device& device)
      : fusion_(fusion), device_(device), stops_(findStops(fusion)), readers_(stops_.list.size()) {
    for (int i = 0; i < count(stops_.list); ++i) {
      for (const int source : stops_.list[i].reads) readers_[source].push_back(i);
      groupOf_.push_back(i);
      groups_.push_back({{i}});
      alive_.insert(i);
    }
    for (Group& group : groups_) group.segment = evaluate(group.stops, Budget::Unlimited);
  }

  std::vector<Segment> run() {
    while (mergeRound()) {
    }
    // Among those that can run, the one with the earliest stop goes first.
    std::map<int, int> waitingFor;
    std::set<std::pair<int, int>> ready;
    std::map<int, std::vector<int>> successors;
    for (const int group : alive_) {
      const std::vector<int> before = predecessors(group);
      waitingFor[group] = count(before);
      if (before.empty()) ready.emplace(groups_[group].stops[0], group);
      for (const int other : before) {
        successors[other].push_back(group);
        const auto trial =
            trials_.find(std::vector{std::min(group, other), std::max(group, other)});
        const bool explained = trial != trials_.end() && !trial->second.refusal.empty();
        appendUnique(groups_[group].segment.cuts,
                     explained ? trial->second.refusal : "another kernel must run between them");
      }
    }
    std::vector<Segment> segments;
    while (!ready.empty()) {
      const int group = ready.extract(ready.begin()).value().second;
      segments.push_back(std::move(groups_[group].segment));
      for (const int next : successors[group]) {
        if (--waitingFor[next] == 0) ready.emplace(groups_[next].stops[0], next);
      }
    }
    FUSER_ASSERT(segments.size() == alive_.size(), "the kernels wait for each other");
    return segments;
  }

 private:
  struct Group {
    std::vector<int> stops;  // sorted
    Segment segment;
  };
  struct Trial {
    Group merged;
    double gain = 0;
    std::string refusal;
  };

  Segment evaluate(const std::vector<int>& stops, Budget budget) {
    const auto inside = [&](int stop) { return std::ranges::binary_search(stops, stop); };
    std::vector<Store> stores;
    for (const int index : stops) {
      const Stop& stop = stops_.list[index];
      for (const Layout& layout : stop.results) stores.push_back({stop.tensor, layout});
      if (stop.temporary && !std::ranges::all_of(readers_[index], inside)) {
        stores.push_back({stop.tensor, *stop.temporary});
      }
    }
    const auto whereabouts = [&](const Tensor* tensor) -> std::optional<Layout> {
      const std::optional<Stops::Home>& home = stops_.homes[tensor->number];
      if (!home) return std::nullopt;
      if (std::ranges::none_of(home->writers, inside)) return home->layout;
      FUSER_REFUSE_UNLESS(!home->inParts, "a cat of many tensors is put together in memory");
      return std::nullopt;
    };
    FUSER_ASSERT(!stores.empty(), "nobody needs ", stops_.list[stops[0]].tensor->name());
    FlatFusion flat = flatten(fusion_, stores, whereabouts, budget);
    requireSafeWrites(flat);
    Proposal proposal = propose(flat, device_);
    return {std::move(flat), std::move(proposal)};
  }

  const Trial& tryMerging(const std::vector<int>& groups) {
    const auto [entry, added] = trials_.try_emplace(groups);
    Trial& trial = entry->second;
    if (!added) return trial;
    for (const int group : groups) {
      appendAll(trial.merged.stops, groups_[group].stops);
      trial.gain += groups_[group].segment.proposal.cost;
    }
    std::ranges::sort(trial.merged.stops);
    try {
      trial.merged.segment = evaluate(trial.merged.stops, Budget::Limited);
      trial.gain -= trial.merged.segment.proposal.cost;
      FUSER_REFUSE_UNLESS(trial.gain > 0, "one kernel would be slower than two");
    } catch (const Refusal& refusal) {
      trial = {.refusal = refusal.what()};
    }
    return trial;
  }

  std::vector<int> predecessors(int group) const {
    std::vector<int> result;
    for (const int index : groups_[group].stops) {
      for (const auto* list : {&stops_.list[index].reads, &stops_.list[index].after}) {
        for (const int stop : *list) result.push_back(groupOf_[stop]);
      }
    }
    std::ranges::sort(result);
    result.erase(std::unique(result.begin(), result.end()), result.end());
    std::erase(result, group);
    return result;
  }

  // The other groups that some of these must wait for.
  std::unordered_set<int> ancestors(const std::vector<int>& groups) const {
    std::unordered_set<int> found;
    for (std::vector<int> pending = groups; !pending.empty();) {
      const std::vector<int> before = predecessors(pending.back());
      pending.pop_back();
      for (const int group : before) {
        if (!contains(groups, group) && found.insert(group).second) pending.push_back(group);
      }
    }
    return found;
  }

  // Whether another group has to run after one of these and before another.
  bool straddles(const std::vector<int>& groups) const {
    return std::ranges::any_of(ancestors(groups), [&](int other) {
      return std::ranges::any_of(predecessors(other),
                                 [&](int group) { return contains(groups, group); });
    });
  }

  // The pair, with every group on a path from one to the other.
  std::vector<int> closure(const std::vector<int>& pair) const {
    std::vector<int> groups = pair;
    for (const int other : ancestors(pair)) {
      const std::unordered_set<int> before = ancestors({other});
      if (before.contains(pair[0]) || before.contains(pair[1])) groups.push_back(other);
    }
    std::ranges::sort(groups);
    return groups;
  }

  std::set<std::vector<int>> neighbours() const {
    std::set<std::vector<int>> pairs;
    const auto add = [&](int a, int b) { pairs.insert({std::min(a, b), std::max(a, b)}); };
    std::map<int, std::vector<int>> users;  // of each buffer and, below 0, of each group's results
    std::vector<int> inOrder(alive_.begin(), alive_.end());
    std::ranges::sort(inOrder, {}, [&](int group) { return groups_[group].stops[0]; });
    for (const int group : inOrder) {
      for (const int other : predecessors(group)) {
        add(group, other);
        users[-1 - other].push_back(group);
      }
      const auto use = [&](int buffer) {
        if (buffer >= 0 && (users[buffer].empty() || users[buffer].back() != group))
          users[buffer].push_back(group);
      };
      const FlatFusion& flat = groups_[group].segment.flat;
      for (const FlatValue& value : flat.values) use(value.buffer);
      for (const FlatStore& store : flat.stores) use(store.layout.buffer);
    }
    for (const auto& [buffer, groups] : users) {
      const int reach =
          count(groups) <= kFewReaders || count(alive_) <= kFewReaders * 2 ? count(groups) : 1;
      for (int i = 0; i < count(groups); ++i) {
        for (int j = i + 1; j <= i + reach && j < count(groups); ++j) add(groups[i], groups[j]);
      }
    }
    return pairs;
  }

  bool mergeRound() {
    const bool few = count(alive_) <= kFewGroups;
    std::vector<std::pair<double, std::vector<int>>> candidates;
    for (const std::vector<int>& pair : neighbours()) {
      const std::vector<int> groups = few ? closure(pair) : pair;
      const Trial& trial = tryMerging(groups);
      if (trial.refusal.empty()) candidates.emplace_back(trial.gain / (count(groups) - 1), groups);
    }
    std::ranges::stable_sort(candidates, std::greater<>(),
                             [](const auto& candidate) { return candidate.first; });

    std::unordered_set<int> taken;
    bool merged = false;
    for (const auto& [gain, groups] : candidates) {
      if (std::ranges::any_of(groups, [&](int group) { return taken.contains(group); })) {
        // Its best partner is busy. Waiting a round beats settling for a worse one.
        if (few) taken.insert(groups.begin(), groups.end());
        continue;
      }
      if (straddles(groups)) {
        trials_[groups] = {.refusal = "another kernel must run between them"};
        continue;
      }
      alive_.insert(count(groups_));
      for (const int stop : trials_[groups].merged.stops) groupOf_[stop] = count(groups_);
      groups_.push_back(std::move(trials_[groups].merged));
      for (const int group : groups) {
        taken.insert(group);
        alive_.erase(group);
        groups_[group] = {};
      }
      merged = true;
    }
    std::erase_if(trials_, [&](const auto& trial) {
      return std::ranges::any_of(trial.first, [&](int group) { return !alive_.contains(group); });
    });
    return merged;
  }

  Fusion& fusion_;
  const Device& device_;
  const Stops stops_;
  std::vector<std::vector<int>> readers_;
  std::vector<int> groupOf_;
  std::vector<Group> groups_;
  std::set<int> alive_;
  std::map<std::vector<int>, Trial> trials_;
};

}  // namespace

std::vector<Segment> segment(Fusion& fusion, const Device& device) {
  return Segmenter(fusion, device).run();
}

}  // namespace fuser
