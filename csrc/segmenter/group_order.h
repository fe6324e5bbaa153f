// Groups of materialization points, kept in an order in which they can run while they merge.
#pragma once

#include <vector>

#include "segmenter/materialization.h"

namespace fuser {

// Point i starts as group i. Each merge makes a group with the next number.
class GroupOrder {
 public:
  explicit GroupOrder(const std::vector<MaterializationPoint>& points);

  // Those that have not been merged away.
  std::vector<int> groups() const;
  const std::vector<int>& pointsOf(int group) const { return members_[group]; }  // sorted
  int groupOf(int point) const { return groupOf_[point]; }
  std::vector<int> predecessors(int group) const;
  // These groups, with every one on a path between two of them. Sorted.
  std::vector<int> closure(std::vector<int> groups) const;
  // `groups` must be their own closure.
  void merge(const std::vector<int>& groups);

 private:
  // The other groups that some of these wait for, from the first of these on, in order.
  std::vector<int> ancestors(const std::vector<int>& groups) const;

  const std::vector<MaterializationPoint>& points_;
  std::vector<std::vector<int>> members_;
  std::vector<int> groupOf_;
  std::vector<int> slots_;  // the order, with -1 where a group has left
  std::vector<int> slotOf_;
};

}  // namespace fuser
