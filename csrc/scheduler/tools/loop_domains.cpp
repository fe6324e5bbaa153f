#include "scheduler/tools/loop_domains.h"

#include <unordered_map>
#include <unordered_set>

#include "id_model/id_model.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

// The groups that the reference's loop IDs determine, each with the step that gets there first.
class Reach {
 public:
  Reach(const IdGraph& graph, const Domain& reference) : graph_(graph) {
    std::vector<const Id*> queue(reference.begin(), reference.end());
    for (const Id* id : reference) stepTo_.emplace(graph.leader(id), -1);
    // An aligned row stays in its group. It must not be taken apart before the alignment is undone.
    for (const bool alignedRows : {false, true}) {
      for (int next = 0; next < count(queue); ++next) {
        const Id* id = queue[next];
        const std::vector<const Transform*> definitions = graph.definitions(id);
        const bool isAlignedRow = std::ranges::any_of(definitions, [&](const Transform* each) {
          return each->kind == TransformKind::Align && graph.mapped(each->inputs[0], id);
        });
        if (isAlignedRow && !alignedRows) continue;
        for (const Transform* transform : definitions) take({transform, false}, queue);
        for (const Transform* transform : graph.uses(id)) take({transform, true}, queue);
      }
    }
  }

  bool has(const Id* id) const { return stepTo_.contains(graph_.leader(id)); }

  // The steps from `ids` back to the reference.
  std::vector<Step> wayBack(Domain ids) const {
    std::vector<int> needed;
    while (!ids.empty()) {
      const int step = stepTo_.at(graph_.leader(ids.back()));
      ids.pop_back();
      if (step < 0 || contains(needed, step)) continue;
      needed.push_back(step);
      appendAll(ids, steps_[step].from());
    }
    std::ranges::sort(needed, std::greater<>());
    std::vector<Step> result;
    result.reserve(needed.size());
    for (const int step : needed) result.push_back({steps_[step].transform, !steps_[step].forward});
    return result;
  }

 private:
  void take(const Step& step, std::vector<const Id*>& queue) {
    const auto known = [&](const Id* id) { return has(id); };
    if (step.transform->kind == TransformKind::Resize || !std::ranges::all_of(step.from(), known) ||
        std::ranges::all_of(step.to(), known)) {
      return;
    }
    for (const Id* id : step.to()) {
      if (stepTo_.emplace(graph_.leader(id), count(steps_)).second) queue.push_back(id);
    }
    steps_.push_back(step);
  }

  const IdGraph& graph_;
  std::vector<Step> steps_;
  std::unordered_map<const Id*, int> stepTo_;
};

void scheduleLike(Tensor& tensor, const Domain& reference, StartFrom from, const IdGraph& graph,
                  const Reach& reach) {
  const Domain start = from == StartFrom::Logical ? tensor.logical : tensor.loop;
  Domain shared;
  Domain own;
  for (Id* id : start) {
    if (reach.has(id)) {
      shared.push_back(id);
    } else if (!id->isBroadcast()) {
      own.push_back(id);
    }
  }

  std::unordered_map<const Id*, Id*> have;  // by group
  for (Id* id : start) have.emplace(graph.leader(id), id);
  const auto idFor = [&](const Id* like) {
    Id*& id = have[graph.leader(like)];
    if (id == nullptr) id = tensor.addExtraId(*like);
    return id;
  };
  // IDs that the tensor has derived already, from these very ones or by another route.
  const auto existing = [&](const Domain& sources, const Domain& like) {
    Domain found(like.size());
    for (const Step& step : walk(tensor.transforms, sources)) {
      for (Id* id : step.to()) {
        for (int i = 0; i < count(like); ++i) {
          if (step.transform->kind != TransformKind::Resize && graph.mapped(id, like[i]))
            found[i] = id;
        }
      }
    }
    return contains(found, nullptr) ? Domain{} : found;
  };
  for (const Step& step : reach.wayBack(shared)) {
    Domain sources;
    for (const Id* id : step.from()) sources.push_back(idFor(id));
    Domain results = existing(sources, step.to());
    if (results.empty() && step.forward) {
      results = tensor.derive(*step.transform, sources);
    } else if (results.empty()) {
      tensor.transforms.push_back(tensor.fusion.ids.replayBackward(*step.transform, sources));
      results = tensor.transforms.back()->inputs;
    }
    for (int i = 0; i < count(results); ++i) have[graph.leader(step.to()[i])] = results[i];
  }

  Domain loop;
  for (const Id* like : reference) {
    const auto found = have.find(graph.leader(like));
    loop.push_back(found != have.end() ? found->second : tensor.addExtraId(*like));
    if (found == have.end()) {
      loop.back()->kind = IdKind::Broadcast;
      loop.back()->extent = 1;
    }
  }
  appendAll(loop, own);
  tensor.setLoopDomain(std::move(loop));
}

}  // namespace

void scheduleLoopDomainsLike(const std::vector<Tensor*>& tensors, const Domain& reference,
                             StartFrom start, const IdGraph* graph) {
  if (tensors.empty()) return;
  const IdGraph exact = graph == nullptr
                            ? buildGraph(tensors[0]->fusion, Mapping::Exact, LoopSwizzles::Keep)
                            : IdGraph();
  const IdGraph& used = graph == nullptr ? exact : *graph;
  const Reach reach(used, reference);
  for (Tensor* tensor : tensors) {
    if (tensor->loop != reference) scheduleLike(*tensor, reference, start, used, reach);
  }
}

void parallelizeLike(const std::vector<Tensor*>& tensors, const Domain& reference) {
  for (Tensor* tensor : tensors) {
    for (int i = 0; i < std::min(count(reference), count(tensor->loop)); ++i) {
      tensor->loop[i]->parallel = reference[i]->parallel;
    }
  }
}

}  // namespace fuser
