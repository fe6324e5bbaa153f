// Moving repeats forward.
//
// A tensor is "in copies" if it is a repeat, or is computed from equal repeats by an op that does
// not tell their copies apart. A repeat moves to a post-dominator if all that lies between is in
// copies, so it never becomes two repeats.
#include <unordered_set>

#include "ir/ops.h"
#include "passes/passes.h"
#include "passes/post_dominators.h"
#include "support/containers.h"

namespace fuser {
namespace {

// Each round moves the outermost of the repeats that x.repeat(2, 3) is made of.
constexpr int kMostRounds = 4;

struct Copies {
  int axis = 0;
  int64_t times = 1;
  Repeat how = Repeat::Tile;

  bool operator==(const Copies&) const = default;
};

// Each use of a tensor may widen or unsqueeze it anew.
bool sameValue(const Tensor* a, const Tensor* b) {
  for (; a != b; a = a->operands[0], b = b->operands[0]) {
    const bool thin = a->op.kind == OpKind::Cast || a->op.kind == OpKind::Unsqueeze;
    if (!thin || a->op != b->op || a->type != b->type || a->rank() != b->rank()) return false;
  }
  return true;
}

void turnCatsIntoRepeats(Fusion& fusion) {
  std::unordered_map<const Tensor*, Tensor*> replacements;
  for (const Tensor* tensor : fusion.sorted()) {
    const std::vector<Tensor*>& parts = tensor->operands;
    const auto isFirst = [&](const Tensor* part) { return sameValue(part, parts[0]); };
    if (tensor->op.kind != OpKind::Cat || !std::ranges::all_of(parts, isFirst)) continue;
    fusion.statement = tensor->statement;
    replacements[tensor] = repeat(parts[0], tensor->op.position, count(parts), Repeat::Tile);
  }
  if (!replacements.empty()) replaceUses(fusion, replacements);
}

Tensor* behindClones(Tensor* tensor) {
  while (tensor->op.kind == OpKind::Copy) tensor = tensor->operands[0];
  return tensor;
}

bool expandsAlong(const Tensor& tensor, int axis) {
  return tensor.op.kind == OpKind::Expand && tensor.operands[0]->extent(axis) == 1;
}

// The same expand, but to another extent along one axis.
Tensor* expandedTo(const Tensor& expanded, int axis, const Expr& extent) {
  Shape shape = expanded.shape();
  shape[axis] = extent;
  return expand(expanded.operands[0], shape);
}

struct StaticRepeat {
  Copies copies;
  const Tensor* expanded = nullptr;
  int expandedAxis = 0;
};

// A reshape that only merges two axes, one of which was expanded by a constant.
std::optional<StaticRepeat> asStaticRepeat(const Tensor& tensor) {
  if (tensor.op.kind != OpKind::Reshape || tensor.transforms.size() != 1) return std::nullopt;
  const Transform& merge = *tensor.transforms[0];
  const Tensor* source = behindClones(tensor.operands[0]);
  for (int side = 0; merge.kind == TransformKind::Merge && side < 2; ++side) {
    const Expr& times = merge.inputs[side]->extent;
    const int axis = indexOf(tensor.op.axes, indexOf(tensor.root, merge.inputs[side]));
    if (!times.isConstant() || !expandsAlong(*source, axis)) continue;
    const Repeat how = side == 0 ? Repeat::Tile : Repeat::Interleave;
    return {{{indexOf(tensor.logical, merge.outputs[0]), times.constant(), how}, source, axis}};
  }
  return std::nullopt;
}

class RepeatMover {
 public:
  explicit RepeatMover(Fusion& fusion)
      : fusion_(fusion), tensors_(fusion.sorted()), facts_(fusion.tensorCount()) {
    for (const Store& store : fusion.stores) stored_.insert(store.tensor);
  }

  // Says whether anything moved.
  bool run() {
    bool anyPasses = false;
    for (const Tensor* tensor : tensors_) {
      Facts& facts = of(tensor);
      facts.origin = asStaticRepeat(*tensor);
      facts.copies = facts.origin ? facts.origin->copies : copiesThrough(*tensor);
      anyPasses |= passes(tensor);
    }
    if (!anyPasses) return false;
    findFurthest();
    chooseMoves();

    std::unordered_map<const Tensor*, Tensor*> replacements;
    for (const Tensor* tensor : tensors_) {
      Facts& facts = of(tensor);
      if (!facts.narrowed || !facts.copies) continue;
      fusion_.statement = tensor->statement;
      const auto [axis, times, how] = *facts.copies;
      facts.once = computeOnce(*tensor, axis, tensor->extent(axis) / times);
      // Only the last of these is still read once all are replaced.
      if (passes(tensor)) replacements[tensor] = repeat(facts.once, axis, times, how);
    }
    replaceUses(fusion_, replacements);
    return !replacements.empty();
  }

 private:
  struct Facts {
    std::optional<StaticRepeat> origin;
    std::optional<Copies> copies;
    const Tensor* furthest = nullptr;  // that a repeat which has come this far can go
    bool narrowed = false;
    Tensor* once = nullptr;  // one of its copies
  };

  Facts& of(const Tensor* tensor) { return facts_[tensor->number]; }
  bool passes(const Tensor* tensor) { return of(tensor).copies && !of(tensor).origin; }

  std::optional<Copies> copiesThrough(const Tensor& tensor) {
    const Op& op = tensor.op;
    const bool resizes = has(op.kind, kResizes);
    const bool pointwise = op.kind == OpKind::Cast || op.kind == OpKind::BitCast ||
                           op.kind == OpKind::Copy ||
                           (op.kind == OpKind::Math && op.math != Math::Uniform);
    if (!resizes && !pointwise) return std::nullopt;
    for (const Tensor* candidate : tensor.operands) {
      const std::optional<Copies> copies = of(candidate).copies;
      if (!copies || (resizes && op.position == copies->axis)) continue;
      const auto agrees = [&](const Tensor* operand) {
        if (of(operand).copies == copies) return !stored_.contains(operand);
        return operand->rank() == 0 || operand->extent(copies->axis) == 1 ||
               expandsAlong(*operand, copies->axis);
      };
      return std::ranges::all_of(tensor.operands, agrees) ? copies : std::nullopt;
    }
    return std::nullopt;
  }

  void findFurthest() {
    const std::vector<std::vector<Tensor*>> consumers = consumersOf(fusion_);
    const PostDominators tree(fusion_);
    for (auto next = tensors_.rbegin(); next != tensors_.rend(); ++next) {
      const Tensor* tensor = *next;
      const Tensor* meeting = tree.parent(*tensor);
      const auto getsThere = [&](const Tensor* consumer) {
        return passes(consumer) && of(consumer).copies == of(tensor).copies &&
               tree.depth(*of(consumer).furthest) <= tree.depth(*meeting);
      };
      const bool moves =
          meeting != nullptr && std::ranges::all_of(consumers[tensor->number], getsThere);
      of(tensor).furthest = moves ? of(meeting).furthest : tensor;
    }
  }

  void chooseMoves() {
    for (const Tensor* tensor : tensors_) {
      of(tensor).narrowed = std::ranges::any_of(tensor->operands, [&](const Tensor* operand) {
        return (of(operand).origin || of(operand).narrowed) && of(operand).furthest != operand;
      });
    }
    // The equal repeats that it meets on the way go with it.
    for (auto next = tensors_.rbegin(); next != tensors_.rend(); ++next) {
      if (!of(*next).narrowed || !passes(*next)) continue;
      for (const Tensor* operand : (*next)->operands) {
        if (of(operand).copies == of(*next).copies) of(operand).narrowed = true;
      }
    }
  }

  // The tensor's op on one copy of each operand.
  Tensor* computeOnce(const Tensor& tensor, int axis, const Expr& extent) {
    Shape shape = tensor.shape();
    shape[axis] = extent;
    if (const std::optional<StaticRepeat>& origin = of(&tensor).origin) {
      Tensor* source = expandedTo(*origin->expanded, origin->expandedAxis, 1);
      // The next round must see what lies behind: it may be a repeat of another axis.
      if (source->op.kind == OpKind::Unsqueeze) source = source->operands[0];
      return reshape(source, shape);
    }
    std::vector<Tensor*> operands = tensor.operands;
    for (Tensor*& operand : operands) {
      if (of(operand).copies == of(&tensor).copies) {
        operand = of(operand).once;
      } else if (expandsAlong(*operand, axis)) {
        operand = expandedTo(*operand, axis, extent);
      }
    }
    const Op& op = tensor.op;
    if (op.kind != OpKind::Slice && op.kind != OpKind::Pad) {
      return fusion_.make(tensor.type, op, std::move(operands), shape);
    }
    const Transform& resize = *tensor.transforms[0];
    if (op.kind == OpKind::Slice) {
      return slice(operands[0], op.position, resize.offset, resize.factor, resize.step.constant());
    }
    const Expr after = resize.factor + resize.offset - resize.inputs[0]->extent;
    return pad(operands[0], op.position, -resize.offset, after, op.value);
  }

  Fusion& fusion_;
  const std::vector<Tensor*> tensors_;
  std::vector<Facts> facts_;
  std::unordered_set<const Tensor*> stored_;
};

}  // namespace

void moveRepeats(Fusion& fusion) {
  turnCatsIntoRepeats(fusion);
  for (int round = 0; round < kMostRounds && RepeatMover(fusion).run(); ++round) {
  }
  fusion.statement = -1;
}

}  // namespace fuser
