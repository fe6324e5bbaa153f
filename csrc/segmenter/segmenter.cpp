#include "segmenter/segmenter.h"

#include <map>
#include <set>
#include <unordered_set>

#include "flat/flatten.h"
#include "flat/passes.h"
#include "scheduler/tools/traffic.h"
#include "segmenter/group_order.h"
#include "segmenter/materialization.h"
#include "segmenter/siblings.h"
#include "support/containers.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

// Up to this many kernels, time is spent on a better order of merging.
constexpr int kFewGroups = 48;
constexpr int kFewReaders = 6;
constexpr double kSmallKernel = 1.25;  // launches
constexpr int kMostAtOnce = 6;         // groups in one merge

class Segmenter {
 public:
  Segmenter(Fusion& fusion, const Device& device)
      : fusion_(fusion),
        device_(device),
        materialization_(findMaterializationPoints(fusion)),
        readers_(materialization_.points.size()),
        order_(materialization_.points) {
    for (int i = 0; i < count(materialization_.points); ++i) {
      for (const int source : materialization_.points[i].reads) readers_[source].push_back(i);
    }
    for (int i = 0; i < count(materialization_.points); ++i)
      segments_.push_back(evaluate({i}, Budget::Unlimited));
  }

  std::vector<Segment> run() {
    while (mergeRound(epilogues())) {
    }
    while (mergeRound(neighbours())) {
    }
    while (mergeRound(smallAndAlike())) {
    }
    for (const int group : order_.groups()) recomputeInProducts(group);
    for (const int group : order_.groups()) explainCuts(group);
    const std::map<int, std::vector<int>> launches = joinSiblings(segments_, order_, device_);
    std::vector<Segment> segments;
    for (const int group : order_.groups()) {
      const auto found = launches.find(group);
      const size_t first = segments.size();
      for (const int part : found == launches.end() ? std::vector{group} : found->second) {
        if (recomputed_.contains(part)) continue;
        segments_[part].isSibling = segments.size() > first;
        segments.push_back(std::move(segments_[part]));
      }
    }
    return segments;
  }

 private:
  using Pairs = std::set<std::vector<int>>;
  struct Trial {
    Segment merged;
    double gain = 0;
    std::string refusal;
  };

  // The points in `unstored` are computed too, but never stored.
  Segment evaluate(const std::vector<int>& points, Budget budget,
                   const std::vector<int>& unstored = {}) {
    const auto inside = [&](int point) {
      return std::ranges::binary_search(points, point) || contains(unstored, point);
    };
    std::vector<Store> stores;
    for (const int index : points) {
      const MaterializationPoint& point = materialization_.points[index];
      FUSER_REFUSE_UNLESS(
          point.tensor->op.kind != OpKind::Write || std::ranges::none_of(point.after, inside),
          "a scatter must wait until all of its base is in memory");
      for (const Layout& layout : point.results) stores.push_back({point.tensor, layout});
      if (point.temporary && !std::ranges::all_of(readers_[index], inside)) {
        stores.push_back({point.tensor, *point.temporary});
      }
    }
    const auto bufferOf = [&](const Tensor* tensor) -> std::optional<Layout> {
      const std::optional<Materialization::Stored>& stored =
          materialization_.stored[tensor->number];
      if (!stored) return std::nullopt;
      if (std::ranges::none_of(stored->writers, inside)) return stored->layout;
      FUSER_REFUSE_UNLESS(!stored->inParts,
                          tensor->op.kind == OpKind::Scatter
                              ? "a scatter's result is complete only when its kernel ends"
                              : "a cat of many tensors is put together in memory");
      return std::nullopt;
    };
    FUSER_ASSERT(!stores.empty(), "nobody needs ",
                 materialization_.points[points[0]].tensor->name());
    FlatFusion flat = flatten(fusion_, stores, bufferOf, budget);
    const auto isStatistic = [&](int index) { return materialization_.points[index].isStatistic; };
    FUSER_REFUSE_UNLESS(
        flat.contractions(Contraction::Matmul).empty() || std::ranges::none_of(points, isStatistic),
        "a norm's kernel reads the matmul's result anyway");
    runFlatPasses(flat, device_);
    Proposal proposal = propose(flat, device_);
    return {std::move(flat), std::move(proposal)};
  }

  const Trial& tryMerging(const std::vector<int>& groups) {
    const auto [entry, added] = trials_.try_emplace(groups);
    Trial& trial = entry->second;
    if (!added) return trial;
    std::vector<int> points;
    for (const int group : groups) {
      appendAll(points, order_.pointsOf(group));
      trial.gain += segments_[group].proposal.cost;
    }
    std::ranges::sort(points);
    try {
      trial.merged = evaluate(points, Budget::Limited);
      trial.gain -= trial.merged.proposal.cost;
      FUSER_REFUSE_UNLESS(trial.gain > 0, "one kernel would be slower than two");
    } catch (const Refusal& refusal) {
      trial = {.refusal = refusal.what()};
      debugPrint("segments", [&] {
        return str("points ", join(points), " stay apart: ", trial.refusal, "\n");
      });
    }
    return trial;
  }

  bool multiplies(int group) const {
    const FlatFusion& flat = segments_[group].flat;
    return !flat.contractions(Contraction::Product).empty() ||
           !flat.contractions(Contraction::Matmul).empty();
  }

  std::vector<int> readersOf(int group) const {
    std::set<int> groups;
    for (const int point : order_.pointsOf(group)) {
      for (const int reader : readers_[point]) groups.insert(order_.groupOf(reader));
    }
    groups.erase(group);
    return {groups.begin(), groups.end()};
  }

  // Each product with each of its readers, and with all of them, since then it need not be stored.
  Pairs epilogues() const {
    Pairs candidates;
    for (const int group : order_.groups()) {
      if (!multiplies(group)) continue;
      std::vector<int> all = readersOf(group);
      for (const int reader : all)
        candidates.insert({std::min(group, reader), std::max(group, reader)});
      all.insert(std::ranges::upper_bound(all, group), group);
      if (all.size() > 2 && count(all) <= kMostAtOnce) candidates.insert(all);
    }
    return candidates;
  }

  // A norm that the products for queries, keys and values all read cannot merge with any one of
  // them.
  void recomputeInProducts(int group) {
    const std::vector<int> readers = readersOf(group);
    const std::vector<int>& points = order_.pointsOf(group);
    const auto isWritten = [&](int buffer) {
      return std::ranges::any_of(fusion_.stores,
                                 [&](const Store& store) { return store.layout.buffer == buffer; });
    };
    const auto mustStay = [&](int index) {
      const MaterializationPoint& point = materialization_.points[index];
      return !point.results.empty() || std::ranges::any_of(point.inputs, isWritten);
    };
    const auto canTake = [&](int reader) {
      return multiplies(reader) && !recomputing_.contains(reader);
    };
    if (readers.size() < 2 || multiplies(group) || !std::ranges::all_of(readers, canTake) ||
        std::ranges::any_of(points, mustStay)) {
      return;
    }
    std::vector<Segment> larger;
    double gain = segments_[group].proposal.cost;
    try {
      for (const int reader : readers) {
        larger.push_back(evaluate(order_.pointsOf(reader), Budget::Limited, points));
        gain += segments_[reader].proposal.cost - larger.back().proposal.cost;
      }
    } catch (const Refusal&) {
      return;
    }
    if (gain <= 0) return;
    for (int i = 0; i < count(readers); ++i) segments_[readers[i]] = std::move(larger[i]);
    recomputed_.insert(group);
    recomputing_.insert(readers.begin(), readers.end());
  }

  void explainCuts(int group) {
    for (const int other : order_.predecessors(group)) {
      const auto trial = trials_.find({std::min(group, other), std::max(group, other)});
      const bool explained = trial != trials_.end() && !trial->second.refusal.empty();
      appendUnique(segments_[group].cuts, recomputed_.contains(other)
                                              ? "every block would need all of its operand"
                                          : explained ? trial->second.refusal
                                                      : "another kernel must run between them");
    }
  }

  Pairs neighbours() const {
    const std::vector<int> alive = order_.groups();
    Pairs pairs;
    // Products that do not feed each other run better as siblings.
    const auto add = [&](int a, int b) {
      if (!multiplies(a) || !multiplies(b)) pairs.insert({std::min(a, b), std::max(a, b)});
    };
    std::map<int, std::vector<int>> users;  // of each buffer and, below 0, of each group's results
    for (const int group : alive) {
      for (const int other : order_.predecessors(group)) {
        add(group, other);
        users[-1 - other].push_back(group);
      }
      const auto use = [&](int buffer) {
        if (buffer >= 0 && (users[buffer].empty() || users[buffer].back() != group))
          users[buffer].push_back(group);
      };
      const FlatFusion& flat = segments_[group].flat;
      for (const FlatValue& value : flat.values) use(value.buffer);
      for (const FlatStore& store : flat.stores) use(store.buffer);
    }
    for (const auto& [buffer, groups] : users) {
      const int reach =
          count(groups) <= kFewReaders || count(alive) <= kFewReaders * 2 ? count(groups) : 1;
      for (int i = 0; i < count(groups); ++i) {
        for (int j = i + 1; j <= i + reach && j < count(groups); ++j) add(groups[i], groups[j]);
      }
    }
    return pairs;
  }

  // Kernels of one size that cost little more than their launch, as an optimizer's for its biases.
  Pairs smallAndAlike() const {
    Pairs pairs;
    std::unordered_map<Expr, int> last;  // by size
    for (const int group : order_.groups()) {
      const FlatFusion& flat = segments_[group].flat;
      if (segments_[group].proposal.cost > kSmallKernel * launchCost(device_) ||
          segments_[group].proposal.siblingThreads > 0)
        continue;
      const Expr size = flat.volume(flat.allAxes());
      const int other = std::exchange(last.try_emplace(size, group).first->second, group);
      if (other != group) pairs.insert({std::min(group, other), std::max(group, other)});
    }
    return pairs;
  }

  bool mergeRound(const Pairs& pairs) {
    const bool few = count(order_.groups()) <= kFewGroups;
    std::vector<std::pair<double, std::vector<int>>> candidates;
    for (const std::vector<int>& pair : pairs) {
      const std::vector<int> groups = order_.closure(pair);
      if (count(groups) > kMostAtOnce) continue;
      const Trial& trial = tryMerging(groups);
      if (trial.refusal.empty()) candidates.emplace_back(trial.gain / (count(groups) - 1), groups);
    }
    std::ranges::stable_sort(candidates, std::greater<>(),
                             [](const auto& candidate) { return candidate.first; });

    std::unordered_set<int> taken;
    const size_t before = segments_.size();
    for (const auto& [gain, groups] : candidates) {
      if (std::ranges::any_of(groups, [&](int group) { return taken.contains(group); })) {
        // Its best partner is busy. Waiting a round beats settling for a worse one.
        if (few) taken.insert(groups.begin(), groups.end());
        continue;
      }
      if (order_.closure(groups) != groups) continue;  // an earlier merge has come between them
      order_.merge(groups);
      segments_.push_back(std::move(trials_[groups].merged));
      taken.insert(groups.begin(), groups.end());
      for (const int group : groups) segments_[group] = {};
    }
    std::erase_if(trials_, [&](const auto& trial) {
      return std::ranges::any_of(trial.first,
                                 [&](int group) { return order_.pointsOf(group).empty(); });
    });
    return segments_.size() > before;
  }

  Fusion& fusion_;
  const Device& device_;
  const Materialization materialization_;
  std::vector<std::vector<int>> readers_;
  GroupOrder order_;
  std::vector<Segment> segments_;  // by group
  std::map<std::vector<int>, Trial> trials_;
  std::set<int>
      recomputed_;  // groups that need no kernel, since each of their readers computes them
  std::set<int> recomputing_;  // those readers
};

}  // namespace

std::vector<Segment> segment(Fusion& fusion, const Device& device) {
  return Segmenter(fusion, device).run();
}

}  // namespace fuser
