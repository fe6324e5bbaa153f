#include "scheduler/tools/inlining.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <unordered_set>

#include "id_model/id_model.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int64_t kMostHoisted = 128;  // elements in each thread

struct Limit {
  int position = 0;
  const char* reason = "";
};

bool stopsInlining(const Id* id) {
  return id->parallel == Parallel::Unroll || id->parallel == Parallel::Vectorize;
}

bool fitsInRegistersFrom(const Tensor& tensor, int depth) {
  Expr elements = 1;
  for (const Id* id : tensor.loop | std::views::drop(depth)) {
    if (id->kind == IdKind::Iteration && !isHardware(id->parallel))
      elements = elements * id->extent;
  }
  return elements.isConstant() && elements.constant() <= kMostHoisted;
}

// Whether it does not change along the loop at that depth, and can be kept outside it.
bool isInvariantAt(const Tensor& tensor, int depth) {
  return depth < count(tensor.loop) && tensor.loop[depth]->isBroadcast() &&
         fitsInRegistersFrom(tensor, depth);
}

Limit pairLimit(const Tensor& producer, const Tensor& consumer, const IdGraph& exact,
                Invariants invariants) {
  IdGraph pair = buildPairGraph(producer, consumer, exact);
  bool refined = false;
  const int common = std::min(count(producer.loop), count(consumer.loop));
  for (int i = 0; i < common; ++i) {
    const Id* mine = producer.loop[i];
    const Id* theirs = consumer.loop[i];
    if (mine->isReduction()) return {i, "it is reduced"};
    if (stopsInlining(mine) || stopsInlining(theirs)) return {i, "it is vectorized or unrolled"};
    if (mine->parallel != theirs->parallel && mine->parallel != Parallel::Serial &&
        theirs->parallel != Parallel::Serial) {
      return {i, "the two have different parallel types"};
    }
    if (invariants == Invariants::Hoist && mine->isBroadcast() && !theirs->isBroadcast() &&
        !isHardware(theirs->parallel) && theirs->extent != 1 && fitsInRegistersFrom(producer, i)) {
      return {i, "it does not change along that loop"};
    }
    if (!pair.mapped(mine, theirs) && !std::exchange(refined, true)) mapEqualIndices(pair);
    if (!pair.mapped(mine, theirs)) return {i, "the two are different axes"};
  }
  return {common, "there is no such axis"};
}

// The loops at one depth, as sets of tensors, built from the last tensor to the first.
class LoopsAtDepth {
 public:
  LoopsAtDepth(int tensorCount, const IdGraph& exact)
      : exact_(exact), parent_(tensorCount), after_(tensorCount), axis_(tensorCount) {
    std::iota(parent_.begin(), parent_.end(), 0);
  }

  // Puts the tensor in its consumers' loop, if they can all be in one. Says whether it did.
  bool share(const Tensor& tensor, const std::vector<Tensor*>& consumers) {
    std::vector<int> loops;
    const Id* axis = nullptr;
    for (const Tensor* consumer : consumers) {
      const int loop = find(consumer->number);
      appendUnique(loops, loop);
      if (axis != nullptr && axis_[loop] != nullptr && !exact_.mapped(axis, axis_[loop]))
        return false;
      if (axis == nullptr) axis = axis_[loop];
    }
    if (loops.size() > 1 && oneWaitsForAnother(loops)) return false;
    for (const int loop : loops) {
      if (loop == loops[0]) continue;
      parent_[loop] = loops[0];
      appendAll(after_[loops[0]], std::exchange(after_[loop], {}));
    }
    parent_[tensor.number] = loops[0];
    axis_[loops[0]] = axis;
    return true;
  }

  bool areInOne(const std::vector<Tensor*>& tensors) {
    return std::ranges::all_of(tensors, [&](const Tensor* tensor) {
      return find(tensor->number) == find(tensors[0]->number);
    });
  }

  void open(const Tensor& tensor, const Id* axis, const std::vector<Tensor*>& consumers) {
    if (axis != nullptr && !axis->isBroadcast()) axis_[tensor.number] = axis;
    for (const Tensor* consumer : consumers) after_[tensor.number].push_back(consumer->number);
  }

 private:
  int find(int tensor) {
    while (parent_[tensor] != tensor) tensor = parent_[tensor] = parent_[parent_[tensor]];
    return tensor;
  }

  bool oneWaitsForAnother(const std::vector<int>& loops) {
    std::vector<int> pending = loops;
    std::unordered_set<int> seen;
    while (!pending.empty()) {
      const int loop = pending.back();
      pending.pop_back();
      for (const int tensor : after_[loop]) {
        const int next = find(tensor);
        if (contains(loops, next)) return true;
        if (seen.insert(next).second) pending.push_back(next);
      }
    }
    return false;
  }

  const IdGraph& exact_;
  std::vector<int> parent_;
  std::vector<std::vector<int>> after_;  // tensors that must wait for the whole loop
  std::vector<const Id*> axis_;
};

// A row's or a column's factor that is read both beside and after a reduction ties the two loops
// together, and then one value cannot serve the reduction and the work beside it in one loop.
enum class Ties : uint8_t { Any, NotByInvariants };

// Lowers each position to where all the tensor's consumers are in one loop.
std::vector<int> shareLoops(const Fusion& fusion, const IdGraph& exact, std::vector<int> positions,
                            Ties ties) {
  const std::vector<std::vector<Tensor*>> consumers = consumersOf(fusion);
  const std::vector<Tensor*> tensors = fusion.sorted();
  const int depths = positions.empty() ? 0 : std::ranges::max(positions);
  for (int depth = 0; depth < depths; ++depth) {
    LoopsAtDepth loops(fusion.tensorCount(), exact);
    for (auto next = tensors.rbegin(); next != tensors.rend(); ++next) {
      const Tensor& tensor = **next;
      const std::vector<Tensor*>& readers = consumers[tensor.number];
      int& position = positions[tensor.number];
      const bool mayShare =
          position > depth &&
          (ties == Ties::Any || !isInvariantAt(tensor, depth) || loops.areInOne(readers));
      if (mayShare && loops.share(tensor, readers)) continue;
      position = std::min(position, depth);
      loops.open(tensor, depth < count(tensor.loop) ? tensor.loop[depth] : nullptr, readers);
    }
  }
  return positions;
}

// Invariants aside, whether some tensor goes further in with `these` positions, and none less far.
bool holdsLess(const Fusion& fusion, const std::vector<int>& these, const std::vector<int>& those) {
  bool better = false;
  for (const Tensor* tensor : fusion.sorted()) {
    if (isInvariantAt(*tensor, these[tensor->number])) continue;
    if (these[tensor->number] < those[tensor->number]) return false;
    better = better || these[tensor->number] > those[tensor->number];
  }
  return better;
}

}  // namespace

std::vector<int> furthestInlinePositions(const Fusion& fusion, Invariants invariants,
                                         const std::vector<int>& limits) {
  const IdGraph exact = buildGraph(fusion, Mapping::AlmostExactSplit);
  const std::vector<std::vector<Tensor*>> consumers = consumersOf(fusion);
  const std::vector<Tensor*> tensors = fusion.sorted();
  std::vector<int> positions(fusion.tensorCount());
  for (const Tensor* tensor : tensors) {
    if (!tensor->hasLoops() || consumers[tensor->number].empty()) continue;
    int& position = positions[tensor->number];
    position = limits.empty() ? count(tensor->loop) : limits[tensor->number];
    for (const Tensor* consumer : consumers[tensor->number]) {
      if (position == 0) break;
      position = std::min(position, pairLimit(*tensor, *consumer, exact, invariants).position);
    }
  }

  std::vector<int> shared = shareLoops(fusion, exact, positions, Ties::Any);
  if (invariants == Invariants::Recompute || shared == positions) return shared;
  std::vector<int> untied = shareLoops(fusion, exact, positions, Ties::NotByInvariants);
  return holdsLess(fusion, untied, shared) ? untied : shared;
}

void inlineMost(Fusion& fusion, Invariants invariants) {
  const std::vector<int> positions = furthestInlinePositions(fusion, invariants);
  for (Tensor* tensor : fusion.sorted()) tensor->inlinePosition = positions[tensor->number];
}

void inlineAt(Tensor& tensor, int position) {
  const Fusion& fusion = tensor.fusion;
  const int axes = count(tensor.loop);
  const std::string what = str("inline_at(", tensor.name(), ", ", position, "): ");
  FUSER_CHECK(position >= -axes - 1 && position <= axes, what, tensor.name(), " has ", axes,
              " loop axes");
  if (position < 0) position += axes + 1;
  const std::vector<Tensor*> consumers = consumersOf(fusion)[tensor.number];
  FUSER_CHECK(position == 0 || (tensor.hasLoops() && !consumers.empty()), what,
              "only a tensor that is computed for other tensors can be inlined");

  const IdGraph exact = buildGraph(fusion, Mapping::AlmostExactSplit);
  for (const Tensor* consumer : consumers) {
    const Limit limit = pairLimit(tensor, *consumer, exact, Invariants::Recompute);
    FUSER_CHECK(position <= limit.position, what, "axis ", limit.position, ", ",
                toString(*tensor.loop[limit.position]), ", cannot share a loop with ",
                consumer->name(), ": ", limit.reason);
  }
  // Whether the tensors between two of its consumers follow it in is known only once the schedule
  // is complete, so lowering has the last word. Here they are taken to go as far as they can.
  const int furthest = furthestInlinePositions(fusion)[tensor.number];
  FUSER_CHECK(position <= furthest, what, "axis ", furthest, ", ", toString(*tensor.loop[furthest]),
              ", must persist: its consumers cannot all be in one loop");
  tensor.inlinePosition = position;
}

}  // namespace fuser
