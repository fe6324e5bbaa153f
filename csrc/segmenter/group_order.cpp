#include "segmenter/group_order.h"

#include <numeric>
#include <ranges>
#include <set>

#include "support/containers.h"

namespace fuser {

GroupOrder::GroupOrder(const std::vector<MaterializationPoint>& points)
    : points_(points), groupOf_(points.size()) {
  std::iota(groupOf_.begin(), groupOf_.end(), 0);
  slots_ = slotOf_ = groupOf_;
  for (const int point : groupOf_) members_.push_back({point});
}

std::vector<int> GroupOrder::groups() const {
  std::vector<int> result = slots_;
  std::erase(result, -1);
  return result;
}

std::vector<int> GroupOrder::predecessors(int group) const {
  std::vector<int> result;
  for (const int index : members_[group]) {
    for (const auto* list : {&points_[index].reads, &points_[index].after}) {
      for (const int point : *list) result.push_back(groupOf_[point]);
    }
  }
  std::ranges::sort(result);
  result.erase(std::unique(result.begin(), result.end()), result.end());
  std::erase(result, group);
  return result;
}

std::vector<int> GroupOrder::ancestors(const std::vector<int>& groups) const {
  const int first = slotOf_[std::ranges::min(groups, {}, [&](int g) { return slotOf_[g]; })];
  std::set<int> found;
  for (std::vector<int> pending = groups; !pending.empty();) {
    const std::vector<int> before = predecessors(pending.back());
    pending.pop_back();
    for (const int group : before) {
      if (slotOf_[group] > first && !contains(groups, group) && found.insert(slotOf_[group]).second)
        pending.push_back(group);
    }
  }
  std::vector<int> result;
  result.reserve(found.size());
  for (const int slot : found) result.push_back(slots_[slot]);
  return result;
}

std::vector<int> GroupOrder::closure(std::vector<int> groups) const {
  std::set<int> reached(groups.begin(), groups.end());
  for (const int other : ancestors(groups)) {
    if (std::ranges::any_of(predecessors(other), [&](int g) { return reached.contains(g); }))
      reached.insert(other);
  }
  groups.assign(reached.begin(), reached.end());
  return groups;
}

// Among the slots that they span, what they wait for moves to the front, and the rest behind them.
void GroupOrder::merge(const std::vector<int>& groups) {
  const auto [first, last] =
      std::ranges::minmax(std::views::transform(groups, [&](int group) { return slotOf_[group]; }));
  std::vector<int> window = ancestors(groups);
  for (const int group : window) slots_[slotOf_[group]] = -1;
  window.push_back(count(members_));

  std::vector<int> all;
  for (const int group : groups) {
    appendAll(all, std::exchange(members_[group], {}));
    slots_[slotOf_[group]] = -1;
  }
  std::ranges::sort(all);
  for (const int point : all) groupOf_[point] = window.back();
  members_.push_back(std::move(all));
  slotOf_.push_back(0);

  for (int slot = first; slot <= last; ++slot) {
    if (slots_[slot] >= 0) window.push_back(std::exchange(slots_[slot], -1));
  }
  for (int i = 0; i < count(window); ++i) slots_[slotOf_[window[i]] = first + i] = window[i];
}

}  // namespace fuser
