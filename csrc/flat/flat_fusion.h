// What one kernel computes, with every view sunk into the addresses of its loads.
//
// All values live on one list of axes, and each depends on some of them. For
// (x + bias).chunk(2, 1) multiplied together, with x of [4, 16]:
//
//   axes a0 < 4, a1 < 8
//   v0 = read<16 * a0 + a1>   v1 = read<a1>       v2 = add(v0, v1)
//   v3 = read<16 * a0 + a1 + 8>   v4 = read<a1 + 8>   v5 = add(v3, v4)
//   v6 = mul(v2, v5)
//
// It has no IDs, so the segmenter can afford one for each merge that it considers.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "ir/fusion.h"
#include "ir/indices.h"

namespace fuser {

using AxisSet = uint64_t;
constexpr int kMaxAxes = 62;
constexpr AxisSet only(int axis) { return AxisSet{1} << static_cast<unsigned>(axis); }

struct FlatValue {
  Op op;  // `symbols` has those of the last operands alone
  Type type;
  std::vector<int> operands;
  int buffer = -1;      // of a Read
  AxisSet axes = 0;     // that it varies along
  AxisSet reduced = 0;  // of a Reduce
  int statement = -1;
};

struct FlatStore {
  int value = 0;
  Layout layout;  // with a stride for each axis: 0 for those that the result does not have
  // The value is a reduction that blocks share. Each stores its part, this far from the last.
  std::optional<Expr> partStride;

  AxisSet axes() const;
};

// A load or a store.
struct Access {
  int buffer = 0;
  int value = 0;
  bool isStore = false;
  Expr address;
  AxisSet axes = 0;
  int64_t bytes = 0;  // an estimate, if sizes are symbolic
};

struct FlatFusion {
  Fusion* source = nullptr;       // has the buffers and the sizes
  Indices axes;                   // index symbols, from the outermost in memory to the innermost
  std::vector<FlatValue> values;  // operands first
  std::vector<FlatStore> stores;

  AxisSet allAxes() const { return only(static_cast<int>(axes.size())) - 1; }
  // The axes that lie inside all of these.
  AxisSet inside(AxisSet set) const { return allAxes() & ~(only(std::bit_width(set)) - 1); }
  Expr extent(int axis) const { return axes[axis].limit().value_or(1); }
  Expr volume(AxisSet set) const;
  int64_t estimate(AxisSet set) const { return source->sizes.atMost(volume(set)); }
  AxisSet axesOf(const Expr& expr) const;
  // How far one step along the axis moves the address, at the origin.
  Expr stride(const Expr& address, int axis) const;

  std::vector<Access> accesses() const;
  // Whether it moves an element for each point of the axes, with no mask, gather or broadcast.
  bool isPlain(const Access& access) const;
  // For each value, whether one of the stores needs it.
  std::vector<bool> neededBy(std::span<const FlatStore> some) const;
  // For each value, whether it passes the test or is computed from one that does.
  std::vector<bool> computedFrom(const std::function<bool(int value)>& isSource) const;
  // Drops the values that no store needs.
  void prune();
};

std::vector<int> members(AxisSet set);

// Whether two addresses in one buffer are less than a row apart, as x's and rotate_half(x)'s are.
// The second load then finds its memory in a cache.
bool inSameRows(const Expr& first, const Expr& second, const Expr& innermostAxis);

// Turns a choice between two like computations on masked loads into one computation.
void mergeBranches(FlatFusion& flat);

// Orders the axes as the heaviest accesses lie in memory, and joins neighbours that nothing tells
// apart, so that a contiguous [2, 3, 4] is one axis of 24.
void arrangeAxes(FlatFusion& flat);

// Marks the divisions whose divisor is the same all along the innermost axis, as a row's norm is,
// or along the reduced axes.
void shareDivisors(FlatFusion& flat);

// A table that is too large for the cache to keep, such as an attention bias that every batch adds,
// is taken a tile at a time. The tiles become the outermost axis, so its readers run together.
void tileForReuse(FlatFusion& flat, int64_t cacheBytes);

std::string toString(const FlatFusion& flat);

}  // namespace fuser
