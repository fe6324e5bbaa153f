#include "ir/tensor.h"

#include <numeric>

#include "ir/fusion.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

std::string names(const Domain& domain) {
  return str("[", join(domain, ", ", [](const Id* id) { return name(*id); }), "]");
}

bool isPowerOfTwo(const Expr& extent) {
  return extent.isConstant() && powerOfTwoAtLeast(extent.constant()) == extent.constant();
}

// The IDs, besides the logical ones, that `domain` descends from.
Domain sourcesBeyondLogical(const Tensor& tensor, const Domain& domain) {
  Domain start = tensor.logical;
  appendAll(start, tensor.extra);
  Domain used = domain;
  for (const Step& step : path(tensor.transforms, start, domain)) appendAll(used, step.from());
  Domain sources = tensor.extra;
  std::erase_if(sources, [&](const Id* id) { return !contains(used, id); });
  return sources;
}

// Why the step would mix elements that must stay apart, or lose some. Null if it is sound.
const char* objection(TransformKind kind, const Domain& from) {
  if (from.size() < 2 || kind == TransformKind::Align) return nullptr;
  const bool swizzles = kind == TransformKind::Swizzle || kind == TransformKind::Swizzle2D;
  if (from[0] == from[1]) return "the two axes are the same";
  if (swizzles && std::ranges::any_of(from, &Id::isBroadcast))
    return "a broadcast cannot be swizzled";
  if (kind == TransformKind::Swizzle && !isPowerOfTwo(from[1]->extent)) {
    return "the extent of the second must be a power of two";
  }
  const bool mixes = from[0]->kind != from[1]->kind && !from[0]->isBroadcast() &&
                     !from[1]->isBroadcast() && !(swizzles && from[1]->isReduction());
  return mixes ? "one is reduced and the other is not" : nullptr;
}

void requireCover(const Tensor& tensor, const char* action, const Domain& domain) {
  const Domain own = tensor.allIds();
  for (const Id* id : domain) {
    FUSER_CHECK(contains(own, id), action, "(", tensor.name(), "): ", name(*id),
                " is not an axis of ", tensor.name());
  }
  Domain whole = tensor.logical;
  appendAll(whole, sourcesBeyondLogical(tensor, domain));
  // Transforms that were replayed backward have not been through derive().
  for (const Step& step : path(tensor.transforms, whole, domain)) {
    if (step.forward) continue;
    const Transform& transform = *step.transform;
    const bool loses = transform.kind == TransformKind::Split && !transform.divides();
    const char* fault = loses ? "it does not divide" : objection(transform.kind, step.from());
    FUSER_CHECK(fault == nullptr, action, "(", tensor.name(), "): cannot undo ",
                toString(transform), ": ", fault);
  }
  const DomainDifference difference = compareDomains(tensor, whole, domain);
  FUSER_CHECK(difference.repeated.empty(), action, "(", tensor.name(), "): ", names(domain),
              " repeats ", names(difference.repeated));
  FUSER_CHECK(difference.empty(), action, "(", tensor.name(), "): ", names(domain),
              " does not cover the logical domain ", names(tensor.logical), ": it misses ",
              names(difference.onlyInFirst));
}

}  // namespace

Expr Tensor::extent(int axis) const {
  return logical.at(axis)->isReduction() ? 1 : logical[axis]->extent;
}

Shape Tensor::shape() const {
  Shape extents;
  for (int i = 0; i < rank(); ++i) extents.push_back(extent(i));
  return extents;
}

std::string Tensor::name() const { return "T" + std::to_string(number); }

Domain Tensor::allIds() const {
  Domain ids;
  for (const Domain* domain : {&root, &logical, &extra, &loop}) appendAll(ids, *domain);
  for (const Transform* transform : transforms) {
    appendAll(ids, transform->inputs);
    appendAll(ids, transform->outputs);
  }
  std::ranges::sort(ids, {}, &Id::number);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
  return ids;
}

int Tensor::producerPosition() const {
  int position = 0;
  for (const Tensor* operand : operands) position = std::max(position, operand->inlinePosition);
  return position;
}

int Tensor::wrapAxis(const char* action, int position) const {
  FUSER_CHECK(position >= -count(loop) && position < count(loop), action, "(", name(), ", axis ",
              position, "): ", name(), " has ", loop.size(), " loop axes: ", names(loop));
  return position < 0 ? position + count(loop) : position;
}

Id* Tensor::axis(int position) const { return loop[wrapAxis("axis", position)]; }

Domain Tensor::derive(const TransformSpec& spec, const Domain& inputs) {
  const auto what = [&] {
    return str(toString(spec), " of ", names(inputs), " in ", name(), ": ");
  };
  if (spec.kind == TransformKind::Split || spec.kind == TransformKind::Swizzle) {
    FUSER_CHECK(spec.factor.range().high > 0, what(), "the factor must be positive");
  }
  const char* fault = objection(spec.kind, inputs);
  FUSER_CHECK(fault == nullptr, what(), fault);
  transforms.push_back(fusion.ids.replay(spec, inputs));
  return transforms.back()->outputs;
}

void Tensor::replaceAxes(const char* action, const std::vector<int>& positions,
                         const TransformSpec& spec) {
  std::vector<int> at;
  Domain inputs;
  for (const int position : positions) {
    at.push_back(wrapAxis(action, position));
    inputs.push_back(loop[at.back()]);
    FUSER_CHECK(inputs.back()->parallel == Parallel::Serial, action, "(", name(), ", axis ",
                position, "): ", toString(*inputs.back()), " is parallelized already");
    FUSER_CHECK(at.back() >= std::max(inlinePosition, producerPosition()), action, "(", name(),
                ", axis ", position, "): that loop is shared with another tensor already");
  }
  const Domain outputs = derive(spec, inputs);
  if (outputs.size() == inputs.size()) {
    for (int i = 0; i < count(at); ++i) loop[at[i]] = outputs[i];
    return;
  }
  std::erase_if(loop, [&](const Id* id) { return contains(inputs, id); });
  loop.insert(loop.begin() + std::ranges::min(at), outputs.begin(), outputs.end());
}

void Tensor::split(int position, const Expr& factor) {
  replaceAxes("split", {position}, {.kind = TransformKind::Split, .factor = factor});
}

void Tensor::splitOuter(int position, const Expr& factor) {
  replaceAxes("split", {position},
              {.kind = TransformKind::Split, .factor = factor, .factorIsOuter = true});
}

void Tensor::merge(int outer, int inner) {
  replaceAxes("merge", {outer, inner}, {.kind = TransformKind::Merge});
}

void Tensor::swizzle(int x, int y, const TransformSpec& spec) {
  replaceAxes("swizzle", {x, y}, spec);
}

void Tensor::reorder(const std::vector<int>& order) {
  Domain reordered;
  for (const int position : order) appendUnique(reordered, loop[wrapAxis("reorder", position)]);
  FUSER_CHECK(order.size() == loop.size() && reordered.size() == loop.size(), "reorder(", name(),
              ", [", join(order), "]): name each axis of ", names(loop), " once");
  for (int i = 0; i < std::max(inlinePosition, producerPosition()); ++i) {
    FUSER_CHECK(reordered[i] == loop[i], "reorder(", name(), ", axis ", i,
                "): that loop is shared with another tensor already");
  }
  loop = std::move(reordered);
}

Id* Tensor::addExtraId(const Id& like) {
  extra.push_back(
      fusion.ids.make(like.extent, like.isBroadcast() ? IdKind::Broadcast : IdKind::Iteration));
  extra.back()->cloneOf = &like;
  return extra.back();
}

void Tensor::setLoopDomain(Domain domain) {
  requireCover(*this, "set_loop_domain", domain);
  for (int i = 0; i < std::max(inlinePosition, producerPosition()); ++i) {
    FUSER_CHECK(i < count(domain) && domain[i] == loop[i], "set_loop_domain(", name(), ", axis ", i,
                "): that loop is shared with another tensor already");
  }
  loop = std::move(domain);
}

void Tensor::setAllocationDomain(Domain domain) {
  requireCover(*this, "set_allocation_domain", domain);
  allocation = std::move(domain);
}

std::vector<int> rootAxes(const Tensor& consumer, int operand) {
  if (operand == 0 && !consumer.op.axes.empty()) return consumer.op.axes;
  std::vector<int> axes(consumer.operands[operand]->rank());
  std::iota(axes.begin(), axes.end(), 0);
  if (consumer.op.kind == OpKind::Cat) axes[consumer.op.position] = -1;
  if (consumer.op.kind == OpKind::Scatter && operand == 1) std::ranges::fill(axes, -1);
  return axes;
}

DomainDifference compareDomains(const Tensor& tensor, const Domain& first, const Domain& second,
                                Broadcasts broadcasts) {
  const auto counts = [&](const Id* id) {
    return broadcasts == Broadcasts::Count || !id->isBroadcast();
  };
  // A broadcast that is not counted may be missing from either side.
  Domain start = first;
  for (Id* id : tensor.allIds()) {
    if (!counts(id)) appendUnique(start, id);
  }
  DomainDifference difference;
  // Carry the first domain toward the second. An ID that is used up twice is covered twice.
  Domain frontier = first;
  const auto useUp = [&](Id* id) {
    const auto found = std::ranges::find(frontier, id);
    if (found == frontier.end()) return false;
    frontier.erase(found);
    return true;
  };
  Domain reached = first;
  for (const Step& step : path(tensor.transforms, start, second)) {
    // A slice's result does not cover its source, nor the other way round.
    if (step.transform->kind == TransformKind::Resize) continue;
    if (!std::ranges::all_of(step.from(),
                             [&](const Id* id) { return !counts(id) || contains(reached, id); })) {
      continue;
    }
    for (Id* id : step.from()) {
      if (!useUp(id) && counts(id)) appendUnique(difference.repeated, id);
    }
    appendAll(frontier, step.to());
    appendAll(reached, step.to());
  }
  for (Id* id : second) {
    if (useUp(id) || !counts(id)) continue;
    appendUnique(contains(reached, id) ? difference.repeated : difference.onlyInSecond, id);
  }
  for (Id* id : frontier) {
    if (!counts(id)) continue;
    const bool twice = std::ranges::count(reached, id) > 1;
    appendUnique(twice ? difference.repeated : difference.onlyInFirst, id);
  }
  return difference;
}

}  // namespace fuser
