#include "id_model/indexer.h"

#include <array>

#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

using Known = std::vector<std::pair<const Id*, Expr>>;

const Expr* lookUp(const Known& known, const Id* id) {
  const auto found = std::ranges::find(known, id, &Known::value_type::first);
  return found == known.end() ? nullptr : &found->second;
}

// A broadcast that nothing leads to is at 0.
Indices valuesOf(const Known& known, const Domain& domain, const Tensor& tensor) {
  Indices values;
  for (const Id* id : domain) {
    const Expr* value = lookUp(known, id);
    FUSER_CHECK(value != nullptr || id->isBroadcast(), "the loops of ", tensor.name(),
                " do not determine its axis ", toString(*id));
    values.push_back(value != nullptr ? *value : 0);
  }
  return values;
}

void record(Known& known, const Domain& domain, const Indices& values) {
  for (int i = 0; i < count(domain); ++i) {
    if (lookUp(known, domain[i]) == nullptr) known.emplace_back(domain[i], values[i]);
  }
}

// With 0 for each of `unbounded` that is past its end.
Indices bounded(Indices values, const Domain& domain, const Domain& unbounded) {
  for (int i = 0; i < count(domain); ++i) {
    if (contains(unbounded, domain[i])) values[i] = values[i] * less(values[i], domain[i]->extent);
  }
  return values;
}

bool sameExtents(const Domain& a, const Domain& b) {
  return std::ranges::equal(a, b, {}, &Id::extent, &Id::extent);
}

bool equalTransforms(const Transform& a, const Transform& b) {
  return static_cast<const TransformSpec&>(a) == b && sameExtents(a.inputs, b.inputs) &&
         sameExtents(a.outputs, b.outputs);
}

}  // namespace

Indexer::Indexer(const LoopPromotion& promotion) : promotion_(promotion) {
  for (const Loop& loop : promotion.loops()) {
    if (loop.isTrivial() || !isHardware(loop.parallel)) continue;
    Expr& extent = launched_.emplace(loop.parallel, loop.promotion->extent).first->second;
    extent = maximum(extent, loop.promotion->extent);
  }
  for (const Loop& loop : promotion.loops()) {
    loopIndices_.push_back(loop.isTrivial() ? 0
                           : isHardware(loop.parallel)
                               ? index(loop.parallel)
                               : Expr::index(str("loop", loop.number), loop.promotion->extent));
  }
}

Expr Indexer::launched(Parallel hardware) const {
  const auto found = launched_.find(hardware);
  return found == launched_.end() ? 1 : found->second;
}

Expr Indexer::takesPart(const Loop& loop) const {
  const bool all = !isHardware(loop.parallel) || launched(loop.parallel) == loop.promotion->extent;
  return all ? 1 : less(index(loop), loop.promotion->extent);
}

Expr Indexer::index(Parallel hardware) const {
  constexpr std::array kNames = {"", "bx", "by", "clusterRank", "tx", "ty"};
  return Expr::index(kNames.at(static_cast<size_t>(hardware)), launched(hardware));
}

const Indexer::Carried& Indexer::carryOnce(const Step& step, const Indices& from) {
  const size_t key = from.front().hash() * 31 + from.back().hash();
  for (auto [entry, end] = carried_.equal_range(key); entry != end; ++entry) {
    const Carried& old = entry->second;
    if (old.forward == step.forward && old.from == from &&
        equalTransforms(*old.transform, *step.transform)) {
      return old;
    }
  }
  // Under an outer axis of extent 1 a remainder would only wrap what is past the end, and hide that
  // the index is the same as in a tensor without that axis.
  const bool passes =
      step.transform->kind == TransformKind::Merge && !step.forward && step.to()[0]->extent == 1;
  const Indices to = passes ? Indices{0, from[0]} : carry(step, from);
  return carried_
      .emplace(key, Carried{step.transform, step.forward, from, to, staysInside(step, to)})
      ->second;
}

const Position& Indexer::position(const Tensor& tensor) {
  if (const auto found = positions_.find(&tensor); found != positions_.end()) return found->second;
  const Nest& nest = promotion_.nest(tensor);
  Position position{.loops = nest.loops};
  for (int i = 0; i < count(nest.ids); ++i) {
    const Loop& loop = *nest.loops[i];
    position.ids.emplace_back(nest.ids[i], index(loop));
    position.predicate = both(position.predicate, takesPart(loop));
  }
  const auto advance = [&](const Domain& goal) {
    Domain start;
    for (Id* id : tensor.allIds()) {
      if (lookUp(position.ids, id) != nullptr) start.push_back(id);
    }
    appendAll(start, nest.ids);
    const std::vector<Step> steps = path(nest.transforms, start, goal);
    // What happens to broadcasts and extra IDs alone says nothing about where the tensor ends.
    Domain real = tensor.logical;
    std::erase_if(real, [](const Id* id) { return id->isBroadcast(); });
    const auto matters = [&](const Step& step) { return overlap(step.to(), real); };
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      if (matters(*step)) appendAll(real, step->from());
    }
    for (const Step& step : steps) {
      const Carried& carried = carryOnce(step, valuesOf(position.ids, step.from(), tensor));
      position.moves.push_back({step, carried.from, carried.to});
      record(position.ids, step.to(), carried.to);
      if (matters(step)) {
        position.predicate = both(position.predicate, carried.predicate);
      } else if (carried.predicate != 1 || overlap(step.from(), position.unbounded)) {
        appendAll(position.unbounded, step.to());
      }
    }
  };
  Domain goal = tensor.logical;
  appendAll(goal, nest.extra);
  std::erase_if(goal, [](const Id* id) { return id->isBroadcast(); });
  advance(goal);
  for (auto& [id, value] : position.ids) {
    if (!id->isBroadcast() && !contains(nest.extra, id)) continue;
    position.first = both(position.first, lessEqual(value, 0));
    if (id->isBroadcast()) value = 0;
  }
  position.logical = valuesOf(position.ids, tensor.logical, tensor);
  record(position.ids, tensor.logical, position.logical);
  advance(tensor.root);
  position.root = valuesOf(position.ids, tensor.root, tensor);
  return positions_.emplace(&tensor, std::move(position)).first->second;
}

std::optional<Indices> Indexer::inStep(const Tensor& producer, const Indices& logical,
                                       const Position& reader) {
  const Position& own = position(producer);
  Indices indices;
  Indices apart;  // of the loops that the two do not share
  Indices instead;
  Indices reduced;
  for (int i = 0; i < count(own.loops); ++i) {
    const Loop& loop = *own.loops[i];
    indices.push_back(index(loop));
    if (loop.isTrivial()) continue;
    if (promotion_.nest(producer).ids[i]->isReduction()) {
      reduced.push_back(index(loop));
    } else if (!isHardware(loop.parallel) && !contains(reader.loops, &loop)) {
      if (i >= count(reader.loops) || index(*reader.loops[i]).limit() != index(loop).limit()) {
        return std::nullopt;
      }
      apart.push_back(index(loop));
      instead.push_back(indices.back() = index(*reader.loops[i]));
    }
  }
  const auto moved = [&](const Expr& expr) {
    return apart.empty() ? expr : substitute(expr, apart, instead);
  };
  for (int i = 0; i < producer.rank(); ++i) {
    if (producer.extent(i) != 1 && moved(own.logical[i]) != logical[i]) return std::nullopt;
  }
  // An iteration past the end of a split may land on an element, but computes nothing.
  for (const Expr& clause : clauses(own.predicate)) {
    const auto isIn = [&](const Expr& symbol) { return dependsOn(clause, symbol); };
    if (std::ranges::none_of(reduced, isIn) &&
        both(reader.predicate, moved(clause)) != reader.predicate) {
      return std::nullopt;
    }
  }
  return indices;
}

std::vector<std::optional<Expr>> Indexer::locate(const Tensor& producer, const Indices& logical,
                                                 const Domain& goal, const Position& reader) {
  const Nest& nest = promotion_.nest(producer);
  const std::optional<Indices> loops =
      producer.allocation.empty() ? inStep(producer, logical, reader) : std::nullopt;
  if (loops) {
    std::vector<std::optional<Expr>> result;
    for (const Id* id : goal) result.emplace_back(loops->at(indexOf(nest.ids, id)));
    return result;
  }

  Known known;
  record(known, producer.logical, logical);
  // Any index of an extra ID holds the same value. The reader's own keeps it in its own thread.
  // The reader may run past that ID's end. The producer has been there only by the same steps.
  Domain free;
  Domain unbounded;
  for (Id* extra : nest.extra) {
    const Expr* own = lookUp(position(producer).ids, extra);
    const Known::value_type* found = nullptr;
    for (const auto& entry : reader.ids) {
      if (extra->isBroadcast() || !promotion_.graph().mapped(entry.first, extra)) continue;
      // In x[:, None] - x[None, :] the reader has two such IDs.
      if (found == nullptr || (own != nullptr && entry.second == *own)) found = &entry;
    }
    if (found == nullptr) free.push_back(extra);
    if (found != nullptr && contains(reader.unbounded, found->first)) unbounded.push_back(extra);
    known.emplace_back(extra, found == nullptr ? 0 : found->second);
  }
  Domain start = producer.logical;
  appendAll(start, nest.extra);
  for (const Step& step : path(nest.transforms, start, goal)) {
    const Indices from = valuesOf(known, step.from(), producer);
    // Undoing one of the reader's own steps leads back to where that began. Where a split does not
    // divide, the simplifier could not know.
    const auto undone = std::ranges::find_if(reader.moves, [&](const Position::Move& move) {
      return move.step.forward != step.forward && move.to == from &&
             equalTransforms(*move.step.transform, *step.transform);
    });
    if (undone == reader.moves.end()) {
      record(known, step.to(), carryOnce(step, bounded(from, step.from(), unbounded)).to);
    } else {
      record(known, step.to(), undone->from);
      for (int i = 0; i < count(step.to()); ++i) {
        if (contains(reader.unbounded, undone->step.from()[i])) unbounded.push_back(step.to()[i]);
      }
    }
    if (std::ranges::all_of(step.from(), [&](const Id* id) { return contains(free, id); })) {
      appendAll(free, step.to());
    }
  }
  std::vector<std::optional<Expr>> result;
  for (Id* id : goal) {
    const bool decided = !id->isBroadcast() && !contains(free, id);
    result.emplace_back();
    if (decided) result.back() = bounded(valuesOf(known, {id}, producer), {id}, unbounded)[0];
  }
  return result;
}

}  // namespace fuser
