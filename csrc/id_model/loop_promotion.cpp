#include "id_model/loop_promotion.h"

#include "id_model/id_model.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {

LoopPromotion::LoopPromotion(const Fusion& fusion)
    : graph_(buildGraph(fusion, Mapping::AlmostExactSplit)),
      pool_(fusion.ids.nextNumber()),
      nests_(fusion.tensorCount()) {
  std::vector<Tensor*> tensors = fusion.sorted();
  std::erase_if(tensors, [](const Tensor* tensor) { return !tensor->hasLoops(); });
  int depths = 0;
  for (const Tensor* tensor : tensors) {
    nests_[tensor->number] = {
        .ids = tensor->loop, .extra = tensor->extra, .transforms = tensor->transforms};
    depths = std::max(depths, count(tensor->loop));
    for (const Tensor* operand : tensor->operands) {
      FUSER_CHECK(operand->inlinePosition <= count(tensor->loop), "axis ", tensor->loop.size(),
                  " of ", operand->name(), " is inlined, but ", tensor->name(),
                  " has no such loop");
    }
    for (const Transform* transform : tensor->transforms) {
      if (transform->kind == TransformKind::Resize) continue;
      for (const Id* id : transform->outputs) definitions_.emplace(id, transform);
    }
  }

  const IdGraph shared = buildGraph(fusion, Mapping::Loop);
  for (int depth = 0; depth < depths; ++depth) {
    const int first = count(loops_);
    std::unordered_map<const Id*, Loop*> byLeader;
    for (const Tensor* tensor : tensors) {
      if (depth >= count(tensor->loop)) continue;
      Loop*& loop = byLeader[shared.leader(tensor->loop[depth])];
      if (loop == nullptr) loop = &loops_.emplace_back(Loop{.number = count(loops_)});
      loop->members.push_back(tensor);
      nests_[tensor->number].loops.push_back(loop);
    }
    for (int i = first; i < count(loops_); ++i) promote(loops_[i], depth);
  }
}

void LoopPromotion::promote(Loop& loop, int depth) {
  const auto idOf = [&](const Tensor* tensor) { return nests_[tensor->number].ids[depth]; };
  const auto where = [&](const Tensor* tensor) {
    return str("axis ", depth, " of ", tensor->name(), ", ", toString(*tensor->loop[depth]));
  };
  const Tensor* typed = nullptr;
  for (const Tensor* member : loop.members) {
    const Parallel parallel = member->loop[depth]->parallel;
    if (parallel == Parallel::Serial) continue;
    FUSER_CHECK(typed == nullptr || parallel == loop.parallel,
                "one loop has two parallel types: ", where(typed), ", and ", where(member));
    typed = member;
    loop.parallel = parallel;
  }

  const Tensor* widest = *std::ranges::max_element(
      loop.members, {}, [&](const Tensor* tensor) { return realSources(idOf(tensor)); });
  loop.promotion = idOf(widest);
  if (loop.promotion->isBroadcast()) return;  // then all are, and there is nothing to loop over
  for (const Tensor* member : loop.members) widenLoop(*widest, depth, idOf(member));
  loop.promotion = idOf(widest);
  for (const Tensor* member : loop.members) {
    widenLoop(*member, depth, loop.promotion);
    FUSER_CHECK(idOf(member)->extent == loop.promotion->extent, where(member),
                ", cannot share a loop with ", where(widest));
  }
}

void LoopPromotion::widenLoop(const Tensor& tensor, int depth, const Id* other) {
  Nest& nest = nests_[tensor.number];
  if (!compatible(nest.ids[depth], other)) return;
  Replaced replaced;
  nest.ids[depth] = widen(nest, replaced, nest.ids[depth], other);
  if (replaced.empty()) return;
  for (int i = depth + 1; i < count(nest.ids); ++i)
    nest.ids[i] = refresh(nest, replaced, nest.ids[i]);
}

// `own`, with every axis added that `other` has and it lacks.
Id* LoopPromotion::widen(Nest& nest, Replaced& replaced, Id* own, const Id* other) {
  if (const auto found = replaced.find(own); found != replaced.end()) return found->second;
  if (other->isBroadcast() || graph_.mapped(own, other)) return own;
  if (own->isBroadcast()) return replaced[own] = cloneInto(nest, other);

  if (inLockstep(own, other)) {
    Domain inputs = definition(own)->inputs;
    for (int i = 0; i < count(inputs); ++i) {
      inputs[i] = widen(nest, replaced, inputs[i], definition(other)->inputs[i]);
    }
    return replayOn(nest, replaced, own, inputs);
  }
  if (const int side = forwardedInput(other, own); side >= 0) {
    const Domain& theirs = definition(other)->inputs;
    Domain inputs(2);
    inputs[side] = widen(nest, replaced, own, theirs[side]);
    inputs[1 - side] = cloneInto(nest, theirs[1 - side]);
    return replaced[own] = replay(nest, *definition(other), inputs)->outputs[0];
  }
  const int side = forwardedInput(own, other);
  Domain inputs = definition(own)->inputs;
  inputs.at(side) = widen(nest, replaced, inputs.at(side), other);
  return replayOn(nest, replaced, own, inputs);
}

// `own`, derived anew if something that it descends from was replaced.
Id* LoopPromotion::refresh(Nest& nest, Replaced& replaced, Id* own) {
  if (const auto found = replaced.find(own); found != replaced.end()) return found->second;
  if (own->isBroadcast() || definition(own) == nullptr) return own;
  Domain inputs = definition(own)->inputs;
  for (Id*& input : inputs) input = refresh(nest, replaced, input);
  return replayOn(nest, replaced, own, inputs);
}

Id* LoopPromotion::replayOn(Nest& nest, Replaced& replaced, Id* own, const Domain& inputs) {
  const Transform& old = *definition(own);
  if (inputs == old.inputs) return own;
  const Transform* replayed = replay(nest, old, inputs);
  for (int i = 0; i < count(old.outputs); ++i) replaced[old.outputs[i]] = replayed->outputs[i];
  return replaced[own];
}

const Transform* LoopPromotion::replay(Nest& nest, const TransformSpec& spec,
                                       const Domain& inputs) {
  const Transform* transform = pool_.replay(spec, inputs);
  nest.transforms.push_back(transform);
  graph_.add(transform);
  for (const Id* id : transform->outputs) definitions_.emplace(id, transform);
  return transform;
}

Id* LoopPromotion::cloneInto(Nest& nest, const Id* id) {
  nest.extra.push_back(
      pool_.make(id->extent, id->isBroadcast() ? IdKind::Broadcast : IdKind::Iteration));
  graph_.map(nest.extra.back(), id);
  return nest.extra.back();
}

const Transform* LoopPromotion::definition(const Id* id) const {
  const auto found = definitions_.find(id);
  return found == definitions_.end() ? nullptr : found->second;
}

int LoopPromotion::realSources(const Id* id) const {
  if (id->isBroadcast()) return 0;
  std::vector<const Id*> seen = {id};
  int sources = 0;
  for (int i = 0; i < count(seen); ++i) {
    if (const Transform* transform = definition(seen[i])) {
      for (const Id* input : transform->inputs) appendUnique(seen, input);
    } else if (!seen[i]->isBroadcast()) {
      ++sources;
    }
  }
  return sources;
}

bool LoopPromotion::compatible(const Id* a, const Id* b) {
  if (a->isBroadcast() || b->isBroadcast() || graph_.mapped(a, b)) return true;
  const std::pair key(a->number, b->number);
  if (const auto found = compatible_.find(key); found != compatible_.end()) return found->second;
  return compatible_[key] =
             inLockstep(a, b) || forwardedInput(a, b) >= 0 || forwardedInput(b, a) >= 0;
}

// Whether both are the same output of equal transforms of compatible inputs.
bool LoopPromotion::inLockstep(const Id* a, const Id* b) {
  const Transform* first = definition(a);
  const Transform* second = definition(b);
  return first != nullptr && second != nullptr &&
         static_cast<const TransformSpec&>(*first) == *second &&
         indexOf(first->outputs, a) == indexOf(second->outputs, b) &&
         std::ranges::equal(first->inputs, second->inputs,
                            [&](const Id* x, const Id* y) { return compatible(x, y); });
}

// If `merged` is `other` merged with something more, the input that `other` stands for. Else -1.
int LoopPromotion::forwardedInput(const Id* merged, const Id* other) {
  const Transform* merge = definition(merged);
  if (merge == nullptr || merge->kind != TransformKind::Merge) return -1;
  for (const int side : {0, 1}) {
    if (!merge->inputs[side]->isBroadcast() && compatible(merge->inputs[side], other)) return side;
  }
  return -1;
}

std::string toString(const LoopPromotion& promotion) {
  std::string text;
  for (const Loop& loop : promotion.loops()) {
    const int depth = indexOf(promotion.nest(*loop.members[0]).loops, &loop);
    text +=
        str("{", join(loop.members, " ", [&](const Tensor* t) { return name(*t->loop[depth]); }),
            "} runs over ", name(*loop.promotion), "{", loop.promotion->extent, "}",
            loop.parallel == Parallel::Serial ? "" : "@" + toString(loop.parallel), "\n");
  }
  return text;
}

}  // namespace fuser
