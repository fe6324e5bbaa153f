#include "id_model/id_model.h"

#include <array>
#include <string_view>

#include "ir/indices.h"
#include "support/containers.h"

namespace fuser {
namespace {

void addTensor(IdGraph& graph, const Tensor& tensor) {
  for (const Id* id : tensor.allIds()) graph.add(id);
  for (const Transform* transform : tensor.transforms) {
    graph.add(transform);
    // Aligning a row leaves the choice of the row alone.
    if (transform->kind == TransformKind::Align) {
      graph.map(transform->inputs[0], transform->outputs[0]);
    }
  }
}

void mapIfAllowed(IdGraph& graph, const Id* a, const Id* b, bool throughBroadcasts) {
  if (throughBroadcasts || a->isBroadcast() == b->isBroadcast()) graph.map(a, b);
}

void mapOperand(IdGraph& graph, const Tensor& consumer, int operand, bool throughBroadcasts) {
  const Tensor& producer = *consumer.operands[operand];
  if (consumer.op.kind == OpKind::Read && operand == 0) return;  // addressed by a formula
  const std::vector<int> axes = rootAxes(consumer, operand);
  for (int i = 0; i < count(axes); ++i) {
    if (axes[i] < 0 || producer.logical[i]->isReduction()) continue;
    mapIfAllowed(graph, producer.logical[i], consumer.root[axes[i]], throughBroadcasts);
  }
}

// Maps the whole with the part that is all of it, the other part being `trivial`.
template <class Predicate>
void mapAcrossTrivialPart(IdGraph& graph, const Id* whole, const Domain& parts, Predicate trivial) {
  if (trivial(parts[1])) {
    graph.map(whole, parts[0]);
  } else if (trivial(parts[0])) {
    graph.map(whole, parts[1]);
  }
}

void mapTrivialTransforms(IdGraph& graph, const Tensor& tensor) {
  const auto single = [](const Id* id) { return id->extent == 1; };
  for (const Transform* transform : tensor.transforms) {
    if (transform->kind == TransformKind::Merge) {
      mapAcrossTrivialPart(graph, transform->outputs[0], transform->inputs, single);
    } else if (transform->kind == TransformKind::Split && transform->divides()) {
      mapAcrossTrivialPart(graph, transform->inputs[0], transform->outputs, single);
    }
  }
}

// Forwarding: merging in a broadcast changes nothing that a producer without that axis can see.
template <class Predicate>
void mapForwardedMerges(IdGraph& graph, const Tensor& tensor, Predicate forwarded) {
  for (const Transform* transform : tensor.transforms) {
    if (transform->kind != TransformKind::Merge) continue;
    if (forwarded(transform->inputs[0]) && forwarded(transform->inputs[1])) continue;
    mapAcrossTrivialPart(graph, transform->outputs[0], transform->inputs, forwarded);
  }
}

// The IDs whose index says something about which of the tensor's elements is meant.
Domain tellingIds(const Tensor& tensor) {
  Domain telling = tensor.logical;
  std::erase_if(telling, [](const Id* id) { return id->isBroadcast(); });
  Domain start = tensor.logical;
  appendAll(start, tensor.extra);
  for (const Step& step : walk(tensor.transforms, start)) {
    if (overlap(step.from(), telling)) appendAll(telling, step.to());
  }
  return telling;
}

IdGraph buildLoopGraph(const Fusion& fusion) {
  IdGraph graph;
  for (const Tensor* consumer : fusion.sorted()) {
    if (!consumer->hasLoops()) continue;
    for (const Id* id : consumer->loop) graph.add(id);
    for (const Tensor* producer : consumer->operands) {
      for (int i = 0; i < std::min(producer->inlinePosition, count(consumer->loop)); ++i) {
        graph.map(producer->loop[i], consumer->loop[i]);
      }
    }
  }
  return graph;
}

// Gives each group an index in terms of symbols for the groups that it descends from. Bounded
// symbols show that a merge can be undone; unbounded ones tell apart axes whose index is always 0.
void mapEqualIndices(IdGraph& graph, bool bounded) {
  std::unordered_map<const Id*, Expr> indexOfGroup;
  std::vector<const Id*> reached;
  const auto assign = [&](const Id* id, const std::optional<Expr>& index) {
    const Id* group = graph.leader(id);
    if (indexOfGroup.contains(group)) return;
    const std::string symbol = name(*group);
    indexOfGroup.emplace(group, index     ? *index
                                : bounded ? Expr::index(symbol, id->extent)
                                          : Expr::symbol(symbol, {.low = 0}));
    reached.push_back(group);
  };
  const auto pass = [&](const Transform* transform) {
    Indices inputs;
    for (const Id* id : transform->inputs) {
      const auto found = indexOfGroup.find(graph.leader(id));
      if (found == indexOfGroup.end()) return;
      inputs.push_back(found->second);
    }
    const bool understood = transform->kind == TransformKind::Merge ||
                            (transform->kind == TransformKind::Split &&
                             (!transform->factorIsOuter || transform->divides()));
    const Indices outputs = understood ? carry({transform, true}, inputs) : Indices{};
    for (int i = 0; i < count(transform->outputs); ++i) {
      assign(transform->outputs[i], understood ? std::optional(outputs[i]) : std::nullopt);
    }
  };
  // Groups without a definition first, and then those that only a cycle leads to.
  size_t done = 0;
  for (const bool sourcesOnly : {true, false}) {
    for (const Transform* transform : graph.transforms()) {
      for (const Id* id : transform->inputs) {
        if (!sourcesOnly || graph.definitions(id).empty()) assign(id, std::nullopt);
      }
      for (; done < reached.size(); ++done) std::ranges::for_each(graph.uses(reached[done]), pass);
    }
  }

  std::unordered_map<Expr, std::vector<const Id*>> byIndex;
  for (const Id* group : reached) {
    const Expr& index = indexOfGroup.at(group);
    if (index.isConstant() || group->isBroadcast()) continue;
    for (const Id* other : byIndex[index]) {
      if (other->extent == group->extent) graph.map(group, other);
    }
    byIndex[index].push_back(group);
  }
}

}  // namespace

void mapEqualIndices(IdGraph& graph) {
  mapEqualIndices(graph, true);
  mapEqualIndices(graph, false);
}

IdGraph buildGraph(const Fusion& fusion, Mapping mapping, LoopSwizzles swizzles) {
  if (mapping == Mapping::Loop) return buildLoopGraph(fusion);
  const bool throughBroadcasts = mapping == Mapping::Broadcast || mapping == Mapping::Permissive;
  IdGraph graph;
  for (const Tensor& tensor : fusion.tensors()) {
    // Mapping before adding the transforms lets each new one meet its equal at once.
    for (int i = 0; i < count(tensor.operands); ++i)
      mapOperand(graph, tensor, i, throughBroadcasts);
    for (const Domain* domain : {&tensor.logical, &tensor.extra}) {
      for (const Id* id : *domain) {
        if (id->cloneOf != nullptr) mapIfAllowed(graph, id, id->cloneOf, throughBroadcasts);
      }
    }
    addTensor(graph, tensor);
    for (const Transform* transform : tensor.transforms) {
      if (transform->movesData || swizzles == LoopSwizzles::Keep) continue;
      for (int i = 0; i < count(transform->inputs); ++i) {
        graph.map(transform->inputs[i], transform->outputs[i]);
      }
    }
    if (mapping == Mapping::AlmostExact) mapTrivialTransforms(graph, tensor);
    if (mapping == Mapping::Permissive) {
      mapForwardedMerges(graph, tensor, [](const Id* id) { return id->isBroadcast(); });
    }
  }
  if (mapping == Mapping::AlmostExactSplit) mapEqualIndices(graph);
  return graph;
}

IdGraph buildPairGraph(const Tensor& producer, const Tensor& consumer, const IdGraph& exact) {
  IdGraph graph;
  for (int i = 0; i < count(consumer.operands); ++i) {
    if (consumer.operands[i] == &producer) mapOperand(graph, consumer, i, true);
  }
  addTensor(graph, producer);
  addTensor(graph, consumer);

  // An extra ID never stands for an axis that tells the producer's elements apart: the op has
  // decided where that is read, even if it slices the axis down to a broadcast.
  const auto original = [](const Id* id) { return id->cloneOf != nullptr ? id->cloneOf : id; };
  const Domain telling = tellingIds(producer);
  const auto placeExtras = [&](const Tensor& owner, const Tensor& other) {
    if (owner.extra.empty()) return;
    for (const Id* id : other.allIds()) {
      const auto isId = [&](const Id* own) { return graph.mapped(own, id); };
      for (const Id* extra : owner.extra) {
        if (exact.mapped(original(extra), original(id)) && std::ranges::none_of(telling, isId)) {
          graph.map(extra, id);
        }
      }
    }
  };
  placeExtras(producer, consumer);
  placeExtras(consumer, producer);

  // Only a broadcast that the other tensor has nothing for is forwarded.
  const auto forwardUnmatched = [&](const Tensor& owner, const Tensor& other) {
    const Domain theirs = other.allIds();
    mapForwardedMerges(graph, owner, [&](const Id* id) {
      return id->isBroadcast() &&
             std::ranges::none_of(theirs, [&](const Id* their) { return graph.mapped(id, their); });
    });
  };
  forwardUnmatched(consumer, producer);
  forwardUnmatched(producer, consumer);
  return graph;
}

std::optional<SelfMapping> findSelfMapping(const Fusion& fusion, const IdGraph& exact) {
  for (const Tensor* tensor : fusion.sorted()) {
    if (!tensor->hasLoops()) continue;  // an input can be read at any number of indices
    for (const Domain* domain : {&tensor->root, &tensor->logical}) {
      for (auto a = domain->begin(); a != domain->end(); ++a) {
        for (auto b = a + 1; b != domain->end(); ++b) {
          if (!(*a)->isBroadcast() && exact.mapped(*a, *b)) return SelfMapping{tensor, *a, *b};
        }
      }
    }
  }
  return std::nullopt;
}

std::string toString(Mapping mapping) {
  constexpr std::array<std::string_view, 6> kNames = {
      "exact", "almost_exact", "almost_exact_split", "broadcast", "permissive", "loop"};
  return std::string(kNames.at(static_cast<size_t>(mapping)));
}

}  // namespace fuser
