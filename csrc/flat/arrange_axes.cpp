#include "flat/accesses.h"
#include "flat/passes.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {
namespace {

// The axes, outermost first, without those that are 0. Each access votes, by its size, on each pair
// that it has.
std::vector<int> memoryOrder(const FlatFusion& flat) {
  Sizes& sizes = flat.source->sizes;
  const int rank = count(flat.axes);
  std::vector<std::vector<int64_t>> outerVotes(rank, std::vector<int64_t>(rank));
  for (const Access& access : accessesOf(flat)) {
    std::vector<std::pair<int, Expr>> strides;
    for (const int axis : members(access.axes)) {
      const Expr stride = flat.stride(access.address, axis);
      if (stride != 0) strides.emplace_back(axis, stride.range().high < 0 ? -stride : stride);
    }
    for (const auto& [outer, large] : strides) {
      for (const auto& [inner, small] : strides) {
        // A tie goes to a store: scattered writes cost more than scattered reads.
        if (outer != inner && sizes.isLess(small, large)) {
          outerVotes[outer][inner] += access.bytes + (access.isStore() ? 1 : 0);
        }
      }
    }
  }
  std::vector<int> left;
  for (int axis = 0; axis < rank; ++axis) {
    if (flat.axes[axis] != 0) left.push_back(axis);
  }
  std::vector<int> order;
  while (!left.empty()) {
    const auto outermost = std::ranges::min_element(left, {}, [&](int axis) {
      return std::ranges::count_if(
          left, [&](int other) { return outerVotes[other][axis] > outerVotes[axis][other]; });
    });
    order.push_back(*outermost);
    left.erase(outermost);
  }
  return order;
}

// Threads along an axis of a few coordinates that only small tensors have, as in the backward of
// pairwise distances, would all load the same element of the large ones.
bool isPoorInnermost(const FlatFusion& flat, int axis) {
  constexpr int64_t kFewCoordinates = 4;
  if (flat.extent(axis).range().high > kFewCoordinates) return false;
  int64_t with = 0;
  int64_t without = 0;
  for (const Access& access : accessesOf(flat))
    ((access.axes & only(axis)) != 0 ? with : without) += access.bytes;
  return with < without / 8;
}

bool canJoin(const FlatFusion& flat, int outer, int inner) {
  const AxisSet pair = only(outer) | only(inner);
  const auto whole = [&](AxisSet set) { return (set & pair) == 0 || (set & pair) == pair; };
  const Indices symbols = {flat.axes[outer], flat.axes[inner]};
  const Expr joined = Expr::index("joined", flat.volume(pair));
  const Indices apart = {joined / flat.extent(inner), joined % flat.extent(inner)};
  const auto linear = [&](const Expr& expr) {
    return substitute(expr, symbols, apart) == substitute(expr, symbols, {0, joined});
  };
  // The same for an address made of strides. It needs no division, so symbolic ones pass too.
  const auto contiguous = [&](const Expr& address) {
    return address ==
           substitute(address, symbols, {0, symbols[0] * flat.extent(inner) + symbols[1]});
  };
  const auto storeAllows = [&](const FlatStore& store) {
    return whole(store.axes) && contiguous(store.address) && linear(store.mask);
  };
  const auto valueAllows = [&](const FlatValue& value) {
    return whole(value.axes) && whole(value.reduced) && whole(value.ordered) &&
           linear(value.op.expr) && linear(value.op.condition);
  };
  return std::ranges::all_of(flat.stores, storeAllows) &&
         std::ranges::all_of(flat.values, valueAllows);
}

}  // namespace

void arrangeAxes(FlatFusion& flat) {
  std::vector<int> order = memoryOrder(flat);
  if (order.size() > 1 && isPoorInnermost(flat, order.back()))
    std::swap(order.back(), order[order.size() - 2]);
  Indices axes;
  Indices values(flat.axes.size(), 0);
  std::vector<int> to(flat.axes.size());
  Expr extent = 1;
  for (int i = 0; i < count(order); ++i) {
    const int axis = order[i];
    to[axis] = count(axes);
    extent = extent * flat.extent(axis);
    if (i + 1 < count(order) && canJoin(flat, axis, order[i + 1])) continue;
    // The innermost of a run carries the index of the whole run.
    axes.push_back(values[axis] = Expr::index(str("axis", axes.size()), extent));
    extent = 1;
  }
  flat.replaceAxes(axes, values, [&](AxisSet set) {
    AxisSet carried = 0;
    for (const int axis : members(set)) carried |= only(to[axis]);
    return carried;
  });
}

}  // namespace fuser
