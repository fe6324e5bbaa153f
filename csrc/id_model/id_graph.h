// Disjoint sets of IDs, in which mappings spread through transforms.
//
// If i0 and i1 are mapped, and both are split by 4, the two outer parts are mapped and so are the
// two inner parts. A group has no handle that could go stale: any member names it.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ir/domain.h"

namespace fuser {

class IdGraph {
 public:
  void add(const Id* id) { node(id); }
  // Mappings spread only through the transforms that were added.
  void add(const Transform* transform);
  void map(const Id* a, const Id* b);

  bool mapped(const Id* a, const Id* b) const { return leader(a) == leader(b); }
  // The oldest member of the group. An ID that was never added is alone in its own.
  const Id* leader(const Id* id) const;
  // One transform for each group of equal ones that makes, or takes, a member.
  std::vector<const Transform*> definitions(const Id* id) const;
  std::vector<const Transform*> uses(const Id* id) const;
  // All groups and all groups of transforms, in an order that depends only on the IDs' numbers.
  std::vector<std::vector<const Id*>> groups() const;
  std::vector<const Transform*> transforms() const;

 private:
  struct Node {
    const Id* leader = nullptr;
    int parent = 0;
    int size = 1;
    std::vector<const Transform*> definitions;
    std::vector<const Transform*> uses;
  };

  int node(const Id* id);
  int find(int index) const;
  bool allMapped(const Domain& a, const Domain& b) const;
  void compare(const Transform* kept, const Transform* other);
  void absorb(std::vector<const Transform*>& into, const std::vector<const Transform*>& from);
  void settle();
  std::vector<const Transform*> distinct(const Id* id,
                                         std::vector<const Transform*> Node::* list) const;

  std::unordered_map<const Id*, int> indices_;
  std::vector<Node> nodes_;
  std::vector<const Transform*> transforms_;
  std::unordered_set<const Transform*> redundant_;  // another in the graph stands for each
  std::vector<std::pair<const Id*, const Id*>> pending_;
};

// Whether two transforms whose outputs are mapped must have had mapped inputs. 7 and 8 split by 4
// both give [2, 4], and [2, 3] and [3, 2] both merge to 6, so the extents have a say.
bool mapsBackward(const Transform& a, const Transform& b);

std::string toString(const IdGraph& graph);

}  // namespace fuser
