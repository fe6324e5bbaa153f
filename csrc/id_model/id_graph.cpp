#include "id_model/id_graph.h"

#include <map>

#include "support/containers.h"
#include "support/text.h"

namespace fuser {
namespace {

bool alike(const Id* a, const Id* b) {
  return a->extent == b->extent && a->isBroadcast() == b->isBroadcast();
}

bool sameSpec(const TransformSpec& a, const TransformSpec& b) { return a == b; }

}  // namespace

bool mapsBackward(const Transform& a, const Transform& b) {
  if (a.kind == TransformKind::Merge) {
    // Through broadcasts, a merge of 4 elements can be mapped with one of 16 that has more steps.
    const Expr growth = a.outputs[0]->extent - b.outputs[0]->extent;
    if (growth.isConstant() && growth != 0) return false;
    return alike(a.inputs[0], b.inputs[0]) || alike(a.inputs[1], b.inputs[1]);
  }
  return std::ranges::equal(a.inputs, b.inputs, alike);
}

int IdGraph::node(const Id* id) {
  const auto [entry, added] = indices_.emplace(id, count(nodes_));
  if (added) nodes_.push_back({.leader = id, .parent = entry->second});
  return find(entry->second);
}

int IdGraph::find(int index) const {
  while (nodes_[index].parent != index) index = nodes_[index].parent;
  return index;
}

const Id* IdGraph::leader(const Id* id) const {
  const auto found = indices_.find(id);
  return found == indices_.end() ? id : nodes_[find(found->second)].leader;
}

bool IdGraph::allMapped(const Domain& a, const Domain& b) const {
  return std::ranges::equal(a, b, [&](const Id* x, const Id* y) { return mapped(x, y); });
}

void IdGraph::compare(const Transform* kept, const Transform* other) {
  if (kept == other || !sameSpec(*kept, *other) || redundant_.contains(other)) return;
  const bool forward = allMapped(kept->inputs, other->inputs);
  if (!forward && !(allMapped(kept->outputs, other->outputs) && mapsBackward(*kept, *other)))
    return;
  const Step a{kept, forward};
  const Step b{other, forward};
  for (int i = 0; i < count(a.to()); ++i) pending_.emplace_back(a.to()[i], b.to()[i]);
  // Keeping one of each kind keeps the lists short, and so the whole near linear.
  if (std::ranges::equal(kept->inputs, other->inputs, alike)) redundant_.insert(other);
}

void IdGraph::absorb(std::vector<const Transform*>& into,
                     const std::vector<const Transform*>& from) {
  for (const Transform* other : from) {
    for (const Transform* kept : into) {
      if (!redundant_.contains(kept)) compare(kept, other);
    }
  }
  appendAll(into, from);
  std::erase_if(into, [&](const Transform* transform) { return redundant_.contains(transform); });
}

void IdGraph::settle() {
  while (!pending_.empty()) {
    const auto [a, b] = pending_.back();
    pending_.pop_back();
    int large = node(a);
    int small = node(b);
    if (large == small) continue;
    if (nodes_[large].size < nodes_[small].size) std::swap(large, small);
    Node& into = nodes_[large];
    Node& from = nodes_[small];
    from.parent = large;
    into.size += from.size;
    if (from.leader->number < into.leader->number) into.leader = from.leader;
    absorb(into.uses, std::exchange(from.uses, {}));
    absorb(into.definitions, std::exchange(from.definitions, {}));
  }
}

void IdGraph::add(const Transform* transform) {
  transforms_.push_back(transform);
  for (const Id* id : transform->inputs) absorb(nodes_[node(id)].uses, {transform});
  for (const Id* id : transform->outputs) absorb(nodes_[node(id)].definitions, {transform});
  settle();
}

void IdGraph::map(const Id* a, const Id* b) {
  pending_.emplace_back(a, b);
  settle();
}

std::vector<const Transform*> IdGraph::distinct(const Id* id,
                                                std::vector<const Transform*> Node::* list) const {
  const auto found = indices_.find(id);
  if (found == indices_.end()) return {};
  std::vector<const Transform*> result;
  for (const Transform* transform : nodes_[find(found->second)].*list) {
    if (!redundant_.contains(transform)) appendUnique(result, transform);
  }
  std::ranges::sort(result, {}, [](const Transform* t) {
    return std::pair(t->outputs[0]->number, t->inputs[0]->number);
  });
  return result;
}

std::vector<const Transform*> IdGraph::definitions(const Id* id) const {
  return distinct(id, &Node::definitions);
}

std::vector<const Transform*> IdGraph::uses(const Id* id) const {
  return distinct(id, &Node::uses);
}

std::vector<const Transform*> IdGraph::transforms() const {
  std::vector<const Transform*> result = transforms_;
  std::erase_if(result, [&](const Transform* transform) { return redundant_.contains(transform); });
  return result;
}

std::vector<std::vector<const Id*>> IdGraph::groups() const {
  std::map<int, std::vector<const Id*>> byLeader;
  for (const auto& [id, index] : indices_) byLeader[leader(id)->number].push_back(id);
  std::vector<std::vector<const Id*>> result;
  for (auto& [number, members] : byLeader) {
    std::ranges::sort(members, {}, &Id::number);
    result.push_back(std::move(members));
  }
  return result;
}

std::string toString(const IdGraph& graph) {
  const auto groupName = [&](const Id* id) { return str("g", graph.leader(id)->number); };
  const auto list = [&](const char* title, const std::vector<const Transform*>& transforms) {
    std::string text;
    for (const Transform* transform : transforms) {
      text += str("\n    ", title, " ", toString(static_cast<const TransformSpec&>(*transform)),
                  ": ", join(transform->inputs, ", ", groupName), " -> ",
                  join(transform->outputs, ", ", groupName));
    }
    return text;
  };
  std::string text;
  for (const std::vector<const Id*>& members : graph.groups()) {
    text += str(groupName(members[0]), " = {",
                join(members, " ", [](const Id* id) { return name(*id); }), "}",
                list("from", graph.definitions(members[0])), list("into", graph.uses(members[0])),
                "\n");
  }
  return text;
}

}  // namespace fuser
