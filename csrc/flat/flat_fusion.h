// The flat IR: what one kernel computes, with every view folded into the address of an access.
// docs/flat_ir.md describes it.
//
// All values live on one list of axes, and each depends on some of them. For
// (x + bias).chunk(2, 1) multiplied together, with x of [4, 16]:
//
//   axes a0 < 4, a1 < 8
//   v0 = read<16 * a0 + a1>   v1 = read<a1>       v2 = add(v0, v1)
//   v3 = read<16 * a0 + a1 + 8>   v4 = read<a1 + 8>   v5 = add(v3, v4)
//   v6 = mul(v2, v5)
//   store v6 at 8 * a0 + a1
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

using AxisSet = uint64_t;  // a bit for each axis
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
  AxisSet ordered = 0;  // of a Scan or a Sort: its one axis, which is among `axes` too
};

// The mirror of a Read: at each point of `axes` where `mask` holds, the value goes to `address`.
struct FlatStore {
  int value = 0;
  int buffer = 0;
  Expr address;
  AxisSet axes = 0;  // the value's, and any that it is broadcast along
  Expr mask = 1;
  StoreMode mode = StoreMode::Set;
  // Values that the address or the mask depends on, and the symbol that stands for each there.
  std::vector<int> indices;
  std::vector<Expr> symbols;
  // Above 1, the value is a reduction that is split among this many blocks. Their partial results
  // lie one whole result apart.
  int64_t splitFactor = 1;

  std::vector<int> operands() const;  // the value and the indices
  void renumber(const std::function<int(int)>& numberOf);
};

struct FlatFusion {
  Fusion* source = nullptr;       // has the buffers and the sizes
  Indices axes;                   // index symbols, from the outermost in memory to the innermost
  std::vector<FlatValue> values;  // operands first
  std::vector<FlatStore> stores;

  AxisSet allAxes() const { return only(static_cast<int>(axes.size())) - 1; }
  // Those whose elements meet: in a reduction, a scan or a sort.
  AxisSet reducedAxes() const;
  bool has(OpKind kind) const;
  std::vector<int> contractions(Contraction kind) const;
  // The axes that lie inside all of these.
  AxisSet inside(AxisSet set) const { return allAxes() & ~(only(std::bit_width(set)) - 1); }
  Expr extent(int axis) const { return axes[axis].limit().value_or(1); }
  Expr volume(AxisSet set) const;
  // The volume, or if that is symbolic a guarded bound on it.
  int64_t estimate(AxisSet set) const { return source->sizes.atMost(volume(set)); }
  AxisSet axesOf(const Expr& expr) const;
  // How far one step along the axis moves the address, at the origin.
  Expr stride(const Expr& address, int axis) const;

  // For each value, whether one of the stores needs it.
  std::vector<bool> neededBy(std::span<const FlatStore> some) const;
  // For each value, whether it passes the test or is computed from one that does.
  std::vector<bool> computedFrom(const std::function<bool(int value)>& isSource) const;
  // Drops the values that no store needs.
  void prune();
  // Old axis i becomes `oldAsNew[i]`, and each set of old axes becomes `carry(set)`.
  void replaceAxes(const Indices& newAxes, const Indices& oldAsNew,
                   const std::function<AxisSet(AxisSet)>& carry);
};

std::vector<int> members(AxisSet set);

std::string toString(const FlatFusion& flat);

// Throws an InternalError that names the broken rule and the `step` that came last, and lists the
// fusion. It leaves no guard.
void verify(const FlatFusion& flat, std::string_view step);
// Does that under TORCH_FUSER_STRICT.
void verifyIfStrict(const FlatFusion& flat, std::string_view step);

}  // namespace fuser
