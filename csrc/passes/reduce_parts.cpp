#include "ir/ops.h"
#include "passes/passes.h"
#include "support/containers.h"

namespace fuser {
namespace {

// The cat that made this axis, if only casts and views that keep the axis whole lie between.
const Tensor* catAlong(const Tensor* tensor, int axis) {
  for (; tensor->op.kind != OpKind::Cat; tensor = tensor->operands[0]) {
    const OpKind kind = tensor->op.kind;
    if (kind != OpKind::Cast && !isView(kind)) return nullptr;
    const int root = indexOf(tensor->root, tensor->logical[axis]);
    axis = root < 0 ? -1 : indexOf(rootAxes(*tensor, 0), root);
    if (axis < 0) return nullptr;
  }
  return tensor->op.position == axis ? tensor : nullptr;
}

// Only then do the parts, and their reductions, end up in one kernel.
bool hasFewLikeParts(const Tensor& cat) {
  const Expr length = cat.operands[0]->extent(cat.op.position);
  const auto alike = [&](const Tensor* part) { return part->extent(cat.op.position) == length; };
  return count(cat.operands) <= kFewParts && length.range().low >= kShortestPart &&
         std::ranges::all_of(cat.operands, alike);
}

Tensor* reduceEachPart(const Tensor& reduction, int axis, int parts) {
  Tensor* whole = reduction.operands[0];
  const Expr length = whole->extent(axis) / parts;
  std::vector<Tensor*> results;
  results.reserve(parts);
  for (int part = 0; part < parts; ++part) {
    results.push_back(reduce(reduction.op.reducer, slice(whole, axis, length * part, length),
                             reducedAxes(reduction)));
  }
  return cat(results, axis);
}

}  // namespace

void reduceParts(Fusion& fusion) {
  std::unordered_map<const Tensor*, Tensor*> replacements;
  for (const Tensor* reduction : fusion.sorted()) {
    if (!isPlainReduction(*reduction) || reduction->type.tuple != Tuple::None) continue;
    for (int axis = 0; axis < reduction->rank(); ++axis) {
      if (reduction->extent(axis) == 1) continue;
      const Tensor* joined = catAlong(reduction->operands[0], axis);
      if (joined == nullptr || !hasFewLikeParts(*joined)) continue;
      fusion.statement = reduction->statement;
      replacements[reduction] = reduceEachPart(*reduction, axis, count(joined->operands));
      break;
    }
  }
  replaceUses(fusion, replacements);
}

}  // namespace fuser
