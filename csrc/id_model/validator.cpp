#include "id_model/validator.h"

#include <numeric>

#include "id_model/id_model.h"
#include "ir/indices.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int kMostIds = 1500;
constexpr int64_t kMostElements = 64;

// A label for each ID. Joining relabels them all, and rules are applied until nothing changes.
class NaiveGraph {
 public:
  NaiveGraph(const Fusion& fusion, Mapping mapping) : labels_(fusion.ids.nextNumber()) {
    std::iota(labels_.begin(), labels_.end(), 0);
    const auto meet = [&](const Id* a, const Id* b) {
      if (mapping == Mapping::Permissive || a->isBroadcast() == b->isBroadcast()) join(a, b);
    };
    std::vector<const Transform*> transforms;
    for (const Tensor& tensor : fusion.tensors()) {
      appendAll(transforms, tensor.transforms);
      for (const Id* id : tensor.allIds()) {
        if (id->cloneOf != nullptr) meet(id, id->cloneOf);
      }
      for (int i = tensor.op.kind == OpKind::Read ? 1 : 0; i < count(tensor.operands); ++i) {
        const std::vector<int> axes = rootAxes(tensor, i);
        for (int axis = 0; axis < count(axes); ++axis) {
          const Id* id = tensor.operands[i]->logical[axis];
          if (axes[axis] >= 0 && !id->isReduction()) meet(id, tensor.root[axes[axis]]);
        }
      }
    }
    for (const Transform* transform : transforms) joinWithin(*transform, mapping);
    for (bool changed = true; changed;) {
      changed = false;
      for (const Transform* a : transforms) {
        for (const Transform* b : transforms) changed |= a < b && joinAcross(*a, *b);
      }
    }
  }

  int label(const Id* id) const { return labels_[id->number]; }

 private:
  bool join(const Id* a, const Id* b) {
    const int from = label(a);
    const int to = label(b);
    if (from != to) std::ranges::replace(labels_, from, to);
    return from != to;
  }

  void joinWithin(const Transform& t, Mapping mapping) {
    if (t.kind == TransformKind::Align || !t.movesData) join(t.inputs[0], t.outputs[0]);
    if (!t.movesData) join(t.inputs[1], t.outputs[1]);
    const bool merges = t.kind == TransformKind::Merge;
    if (!merges && !(t.kind == TransformKind::Split && t.divides())) return;
    const Id* whole = merges ? t.outputs[0] : t.inputs[0];
    const Domain& parts = merges ? t.inputs : t.outputs;
    if (mapping == Mapping::AlmostExact && (parts[0]->extent == 1 || parts[1]->extent == 1)) {
      join(whole, parts[parts[1]->extent == 1 ? 0 : 1]);
    }
    if (mapping == Mapping::Permissive && merges &&
        parts[0]->isBroadcast() != parts[1]->isBroadcast()) {
      join(whole, parts[parts[0]->isBroadcast() ? 1 : 0]);
    }
  }

  bool joinAcross(const Transform& a, const Transform& b) {
    if (a.kind != b.kind || a.inputs.size() != b.inputs.size()) return false;
    const auto together = [&](const Domain& x, const Domain& y) {
      return std::ranges::equal(x, y,
                                [&](const Id* p, const Id* q) { return label(p) == label(q); });
    };
    const bool forward = together(a.inputs, b.inputs);
    if (forward == together(a.outputs, b.outputs) || static_cast<const TransformSpec&>(a) != b ||
        (!forward && !mapsBackward(a, b))) {
      return false;
    }
    const Domain& first = forward ? a.outputs : a.inputs;
    for (int i = 0; i < count(first); ++i) join(first[i], (forward ? b.outputs : b.inputs)[i]);
    return true;
  }

  std::vector<int> labels_;
};

void compareWithNaive(const Fusion& fusion, Mapping mapping) {
  const IdGraph graph = buildGraph(fusion, mapping);
  const NaiveGraph naive(fusion, mapping);
  std::unordered_map<int, const Id*> firstWithLabel;
  for (const Tensor& tensor : fusion.tensors()) {
    for (const Id* id : tensor.allIds()) {
      const Id* other = firstWithLabel.emplace(naive.label(id), id).first->second;
      FUSER_ASSERT(graph.mapped(id, other), "the ", toString(mapping), " graph misses that ",
                   name(*id), " is ", name(*other));
      FUSER_ASSERT(naive.label(id) == naive.label(graph.leader(id)), "the ", toString(mapping),
                   " graph wrongly has ", name(*id), " as ", name(*graph.leader(id)));
    }
  }
}

using Known = std::vector<std::pair<const Id*, Expr>>;

// The indices of all that follows from `start` without a resize or a swizzle, which the graphs may
// look through or loop around.
Known indicesFrom(const Tensor& tensor, const Domain& start, const Indices& values) {
  std::vector<const Transform*> transforms = tensor.transforms;
  std::erase_if(transforms, [](const Transform* t) { return t->kind > TransformKind::Merge; });
  Known known;
  for (int i = 0; i < count(start); ++i) known.emplace_back(start[i], values[i]);
  for (const Step& step : walk(transforms, start)) {
    Indices from;
    for (const Id* id : step.from())
      from.push_back(std::ranges::find(known, id, &Known::value_type::first)->second);
    const Indices to = carry(step, from);
    for (int i = 0; i < count(to); ++i) known.emplace_back(step.to()[i], to[i]);
  }
  return known;
}

void enumerate(const Tensor& consumer, int operand, const IdGraph& exact) {
  const Tensor& producer = *consumer.operands[operand];
  int64_t elements = 1;
  for (const Id* id : consumer.root) {
    if (!id->extent.isConstant() || (elements *= id->extent.constant()) > kMostElements) return;
  }
  const IdGraph pair = buildPairGraph(producer, consumer, exact);
  for (int64_t element = 0; element < elements; ++element) {
    Indices root;
    int64_t rest = element;
    for (const Id* id : consumer.root)
      root.emplace_back(std::exchange(rest, rest / id->extent.constant()) % id->extent.constant());
    const Element read = operandElementFromRoot(consumer, operand, root);
    if (read.exists != 1) continue;
    const Known theirs = indicesFrom(consumer, consumer.root, root);
    for (const auto& [mine, index] : indicesFrom(producer, producer.logical, read.indices)) {
      for (const auto& [other, otherIndex] : theirs) {
        FUSER_ASSERT(!exact.mapped(mine, other) || !pair.mapped(mine, other) ||
                         mine->isBroadcast() || index == otherIndex,
                     name(*mine), " of ", producer.name(), " is at ", index, " where ",
                     name(*other), " of ", consumer.name(), " is at ", otherIndex);
      }
    }
  }
}

}  // namespace

void validateGraphs(const Fusion& fusion) {
  if (fusion.ids.nextNumber() > kMostIds) return;
  for (const Mapping mapping : {Mapping::Exact, Mapping::AlmostExact, Mapping::Permissive}) {
    compareWithNaive(fusion, mapping);
  }
  const IdGraph exact = buildGraph(fusion, Mapping::Exact);
  for (const Tensor* consumer : fusion.sorted()) {
    for (int i = consumer->op.kind == OpKind::Read ? 1 : 0; i < count(consumer->operands); ++i) {
      enumerate(*consumer, i, exact);
    }
  }
}

}  // namespace fuser
