#include "flat/accesses.h"

#include <map>

#include "support/containers.h"

namespace fuser {
namespace {

// Whether two addresses in one buffer are less than a row apart, as x's and rotate_half(x)'s are.
// The second load then finds its memory in a cache.
bool inSameRows(const Expr& first, const Expr& second, const Expr& innermostAxis) {
  if (!dependsOn(first, innermostAxis) || !dependsOn(second, innermostAxis)) return first == second;
  const Expr gap = substitute(first - second, {innermostAxis}, {0});
  // x[::2] and x[1::2] have no element in common.
  const Expr step =
      substitute(first, {innermostAxis}, {1}) - substitute(first, {innermostAxis}, {0});
  const int64_t stride = step.isConstant() ? std::max<int64_t>(std::abs(step.constant()), 1) : 1;
  return gap.isConstant() && gap.constant() % stride == 0 &&
         std::abs(gap.constant()) <= innermostAxis.limit().value_or(1).range().low - 1;
}

// As the store of a row's first few elements is, or of its last.
bool isSparse(const FlatFusion& flat, const FlatStore& store) {
  return store.mask != 1 && store.indices.empty() && store.mode == StoreMode::Set &&
         flat.source->sizes.isLess(2 * product(flat.source->buffers[store.buffer].sizes),
                                   flat.volume(store.axes));
}

}  // namespace

std::vector<Access> accessesOf(const FlatFusion& flat) {
  std::vector<Access> accesses;
  const auto add = [&](Access access) {
    const Buffer& buffer = flat.source->buffers[access.buffer];
    const bool isAtomic = access.isStore() && flat.stores[access.store].mode != StoreMode::Set;
    access.isFull = (access.axes & flat.values[access.value].axes) == flat.allAxes() &&
                    !access.isIndirect && !isAtomic && !access.isSparse;
    int64_t elements = flat.estimate(access.axes);
    if (!access.isStore() || access.isSparse)
      elements = std::min(elements, flat.source->sizes.atMost(product(buffer.sizes)));
    access.bytes = elements * byteSize(buffer.type);
    accesses.push_back(std::move(access));
  };
  for (int i = 0; i < count(flat.values); ++i) {
    const FlatValue& load = flat.values[i];
    if (load.op.kind != OpKind::Read) continue;
    add({.buffer = load.buffer,
         .value = i,
         .address = load.op.expr,
         .axes = load.axes,
         .isMasked = load.op.condition != 1,
         .isIndirect = !load.operands.empty()});
  }
  for (int i = 0; i < count(flat.stores); ++i) {
    const FlatStore& store = flat.stores[i];
    add({.buffer = store.buffer,
         .value = store.value,
         .store = i,
         .address = store.address,
         .axes = store.axes,
         .isMasked = store.mask != 1,
         .isIndirect = !store.indices.empty(),
         .isSparse = isSparse(flat, store),
         .takesVectors = storesVectors(store.mode, flat.source->buffers[store.buffer].type)});
  }
  return accesses;
}

BytesMoved bytesMoved(const FlatFusion& flat, Precision precision) {
  const bool exact = precision == Precision::Exact;
  const auto measure = [&](const Expr& elements) {
    return exact ? elements : Expr(flat.source->sizes.atMost(elements));
  };
  const Expr innermost = flat.axes.empty() ? 0 : flat.axes.back();
  std::map<int, std::vector<const FlatValue*>> distinct;  // loads, by buffer
  for (const FlatValue& load : flat.values) {
    const auto covers = [&](const FlatValue* earlier) {
      return inSameRows(earlier->op.expr, load.op.expr, innermost);
    };
    if (load.op.kind == OpKind::Read && std::ranges::none_of(distinct[load.buffer], covers))
      distinct[load.buffer].push_back(&load);
  }
  BytesMoved moved;
  for (const auto& [index, loads] : distinct) {
    const Buffer& buffer = flat.source->buffers[index];
    Expr elements = 0;
    for (const FlatValue* load : loads) elements = elements + measure(flat.volume(load->axes));
    Expr most = measure(product(buffer.sizes));
    if (exact) most = minimum(most, buffer.span());  // its elements may overlap
    moved.read = moved.read + minimum(elements, most) * byteSize(buffer.type);
  }
  for (const FlatStore& store : flat.stores) {
    const Buffer& buffer = flat.source->buffers[store.buffer];
    const Expr elements = isSparse(flat, store) ? product(buffer.sizes) : flat.volume(store.axes);
    moved.written = moved.written + measure(elements) * store.splitFactor * byteSize(buffer.type);
  }
  return moved;
}

}  // namespace fuser
