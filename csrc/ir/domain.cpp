#include "ir/domain.h"

#include <array>
#include <string_view>

#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

// What the IDs are together: a broadcast takes the kind of what it is merged with.
IdKind jointKind(const Domain& ids) {
  IdKind kind = IdKind::Broadcast;
  for (const Id* id : ids) {
    if (!id->isBroadcast() && kind != IdKind::Reduction) kind = id->kind;
  }
  return kind;
}

}  // namespace

bool Transform::divides() const {
  return outputs[0]->extent * outputs[1]->extent == inputs[0]->extent;
}

Id* IdPool::make(const Expr& extent, IdKind kind) {
  return &ids_.emplace_back(Id{.number = next_++, .extent = extent, .kind = kind});
}

const Transform* IdPool::replay(const TransformSpec& spec, const Domain& inputs) {
  const IdKind kind = jointKind(inputs);
  const Expr& first = inputs[0]->extent;
  Domain outputs;
  switch (spec.kind) {
    case TransformKind::Split: {
      const Expr rest = spec.rest.value_or(ceilDiv(first, spec.factor));
      outputs.push_back(make(spec.factorIsOuter ? spec.factor : rest, kind));
      outputs.push_back(make(spec.factorIsOuter ? rest : spec.factor, kind));
      break;
    }
    case TransformKind::Merge:
      outputs.push_back(make(first * inputs[1]->extent, kind));
      break;
    case TransformKind::Resize:
      outputs.push_back(
          make(spec.factor, spec.factor == 1 ? IdKind::Broadcast : IdKind::Iteration));
      break;
    case TransformKind::Swizzle:
    case TransformKind::Swizzle2D:
      for (const Id* input : inputs) outputs.push_back(make(input->extent, input->kind));
      break;
    case TransformKind::Align: {
      // Room for the largest shift, in whole vectors.
      const Expr padded = ceilDiv(inputs[1]->extent + spec.factor - 1, spec.factor) * spec.factor;
      outputs.push_back(make(first, inputs[0]->kind));
      outputs.push_back(make(padded, inputs[1]->kind));
      break;
    }
  }
  return connect(spec, inputs, std::move(outputs));
}

const Transform* IdPool::replayBackward(const Transform& like, const Domain& outputs) {
  Domain inputs;
  for (int i = 0; i < count(like.inputs); ++i) {
    const bool paired = like.inputs.size() == outputs.size();
    inputs.push_back(make(like.inputs[i]->extent, paired ? outputs[i]->kind : jointKind(outputs)));
  }
  return connect(like, std::move(inputs), outputs);
}

const Transform* IdPool::connect(const TransformSpec& spec, Domain inputs, Domain outputs) {
  return &transforms_.emplace_back(Transform{spec, std::move(inputs), std::move(outputs)});
}

std::vector<Step> walk(const std::vector<const Transform*>& transforms, const Domain& start) {
  Domain reached = start;
  const auto known = [&](const Id* id) { return contains(reached, id); };
  std::vector<Step> steps;
  for (bool moved = true; moved;) {
    moved = false;
    for (const Transform* transform : transforms) {
      for (const bool forward : {true, false}) {
        const Step step{transform, forward};
        if (!std::ranges::all_of(step.from(), known) || std::ranges::all_of(step.to(), known)) {
          continue;
        }
        steps.push_back(step);
        appendAll(reached, step.to());
        moved = true;
      }
    }
  }
  return steps;
}

std::vector<Step> path(const std::vector<const Transform*>& transforms, const Domain& start,
                       const Domain& goal) {
  const std::vector<Step> all = walk(transforms, start);
  Domain wanted = goal;
  std::vector<Step> steps;
  for (auto step = all.rbegin(); step != all.rend(); ++step) {
    if (std::ranges::none_of(step->to(), [&](const Id* id) {
          return contains(wanted, id) && !contains(start, id);
        })) {
      continue;
    }
    steps.push_back(*step);
    appendAll(wanted, step->from());
  }
  std::ranges::reverse(steps);
  return steps;
}

std::string toString(Parallel parallel) {
  constexpr std::array<std::string_view, 9> kNames = {"serial",  "block_x",   "block_y",
                                                      "cluster", "thread_x",  "thread_y",
                                                      "unroll",  "vectorize", "unswitch"};
  return std::string(kNames.at(static_cast<size_t>(parallel)));
}

std::string name(const Id& id) {
  return str(std::string_view("irb").at(static_cast<size_t>(id.kind)), id.number);
}

std::string toString(const Id& id) {
  return str(name(id), "{", id.extent, "}",
             id.parallel == Parallel::Serial ? "" : "@" + toString(id.parallel));
}

std::string toString(const Domain& domain) {
  return str("[", join(domain, ", ", [](const Id* id) { return toString(*id); }), "]");
}

std::string toString(const TransformSpec& spec) {
  switch (spec.kind) {
    case TransformKind::Split:
      return str(spec.factorIsOuter ? "outer split by " : "split by ", spec.factor);
    case TransformKind::Merge:
      return "merge";
    case TransformKind::Resize:
      return str("resize from ", spec.offset, spec.step == 1 ? "" : str(" step ", spec.step));
    case TransformKind::Swizzle:
      return "swizzle";
    case TransformKind::Swizzle2D:
      return "swizzle 2D";
    case TransformKind::Align:
      break;
  }
  return str("align to ", spec.factor);
}

std::string toString(const Transform& transform) {
  return str(toString(static_cast<const TransformSpec&>(transform)), ": ",
             toString(transform.inputs), " -> ", toString(transform.outputs));
}

}  // namespace fuser
