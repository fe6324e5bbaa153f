// A scan of few, long rows or columns as three kernels, so that blocks never wait for each other.
//
// The axis is cut into pieces. The first kernel stores the total of each piece, the second scans
// those totals, and the third scans each piece again, starting from the total of all before it.
#include <algorithm>

#include "flat/passes.h"
#include "scheduler/tools/partials.h"
#include "scheduler/tools/reductions.h"
#include "scheduler/tools/traffic.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kShortestPiece = 32;
constexpr int64_t kRowPiece = 4;  // elements, for each thread of the largest block
constexpr int64_t kFewestPieces = 4;
constexpr int64_t kMostPieces = 512;

// Each piece's scans must be computable from memory alone, and end in the piece's total.
bool scansOnlyLoads(const FlatFusion& flat) {
  const std::vector<bool> follows =
      flat.computedFrom([&](int i) { return flat.values[i].ordered != 0; });
  return std::ranges::none_of(flat.values, [&](const FlatValue& value) {
    const auto isLate = [&](int operand) -> bool { return follows[operand]; };
    return value.reduced != 0 || value.op.exclusive ||
           (value.ordered != 0 && std::ranges::any_of(value.operands, isLate));
  });
}

// The same fusion, with `axis` as two: the piece, and the position in it. Scans start again with
// each piece.
FlatFusion inPieces(FlatFusion flat, int axis, int64_t length) {
  const Expr extent = flat.extent(axis);
  Indices axes = flat.axes;
  axes[axis] = Expr::index("inPiece", length);
  axes.insert(axes.begin() + axis, Expr::index("piece", ceilDiv(extent, length)));
  Indices oldAsNew = flat.axes;
  oldAsNew[axis] = axes[axis] * length + axes[axis + 1];
  flat.replaceAxes(axes, oldAsNew, [&](AxisSet set) {
    return (set & (only(axis + 1) - 1)) | (set & ~(only(axis) - 1)) << 1U;
  });
  // The last piece may reach past the end.
  const Expr exists = less(oldAsNew[axis], extent);
  for (FlatValue& value : flat.values) {
    value.ordered &= ~only(axis);
    const bool isMasked =
        contains(std::array{OpKind::Read, OpKind::CheckIndex, OpKind::Scan}, value.op.kind);
    if (isMasked && (value.axes & only(axis)) != 0)
      value.op.condition = both(value.op.condition, exists);
  }
  for (FlatStore& store : flat.stores) {
    if ((store.axes & only(axis)) != 0) store.mask = both(store.mask, exists);
  }
  return flat;
}

std::vector<FlatFusion> threeKernels(const FlatFusion& flat, int axis, int64_t length,
                                     bool reverse) {
  const FlatFusion pieces = inPieces(flat, axis, length);
  const Expr piece = pieces.axes[axis];
  const Expr position = pieces.axes[axis + 1];
  const Expr isFirst = less(position, 1);
  const Expr isLast = lessEqual(length - 1, position);
  const Expr before = reverse ? piece + 1 : piece - 1;

  FlatFusion totals{pieces.source, pieces.axes, pieces.values};
  FlatFusion middle{pieces.source, pieces.axes};
  FlatFusion last{pieces.source, pieces.axes, {}, pieces.stores};
  std::vector<int> renumbered;
  for (int i = 0; i < count(pieces.values); ++i) {
    FlatValue value = pieces.values[i];
    for (int& operand : value.operands) operand = renumbered[operand];
    if (value.ordered != 0) {
      FlatValue ofTotals{.op = value.op,
                         .type = value.type,
                         .operands = {count(middle.values)},
                         .axes = value.axes & ~value.ordered,
                         .statement = value.statement,
                         .ordered = only(axis)};
      ofTotals.op.condition = 1;
      appendAll(middle.values, std::array{ofTotals, ofTotals});
      FlatStore total = storeToScratch(middle, ofTotals.operands[0]);
      middle.values[total.value] = loadOf(total, value.type);
      FlatValue start =
          loadOf(middle.stores.emplace_back(storeToScratch(middle, total.value + 1)), value.type);

      total.value = i;
      total.axes = value.axes;
      total.mask = reverse ? isFirst : isLast;
      totals.stores.push_back(total);

      start.op.expr = substitute(start.op.expr, {piece}, {before});
      start.op.condition = inRange(before, pieces.extent(axis));
      value.op.expr = both(start.op.condition, reverse ? isLast : isFirst);
      value.operands.push_back(count(last.values));
      last.values.push_back(start);
    }
    renumbered.push_back(count(last.values));
    last.values.push_back(std::move(value));
  }
  for (FlatStore& store : last.stores) store.renumber([&](int i) { return renumbered[i]; });
  totals.prune();
  middle.axes[axis + 1] = 0;
  arrangeAxes(middle);
  return {std::move(totals), std::move(middle), std::move(last)};
}

}  // namespace

std::optional<Proposal> proposeSplitScan(const FlatFusion& flat, const Device& device,
                                         SecondKernel second) {
  const Reductions reductions = analyzeReductions(flat);
  if (!reductions.scans() || reductions.scansBothWays() || second == SecondKernel::Forbidden ||
      !scansOnlyLoads(flat) || count(flat.axes) == kMaxAxes) {
    return std::nullopt;
  }
  const int64_t resident = residentThreads(device);
  const int64_t others = flat.estimate(reductions.kept(flat));
  const bool alongRows = reductions.kind == Reductions::Kind::Rows;
  if (others >= (alongRows ? device.multiprocessors : resident)) return std::nullopt;
  const int64_t extent = flat.estimate(reductions.main);
  const int64_t longest = kRowPiece * device.threadsPerBlock;
  // Pieces enough to fill the GPU, but no more than one block can scan in a few steps.
  const int64_t fills = std::max(others * extent / resident / 2, extent / kMostPieces);
  const int64_t length =
      alongRows ? longest : std::clamp(powerOfTwoAtMost(fills), kShortestPiece, longest);
  if (extent < kFewestPieces * length) return std::nullopt;
  return proposeAll(
      threeKernels(flat, members(reductions.main)[0], length, reductions.scansBackward), device,
      "blocks never wait for each other, so a long scan goes by the totals of its pieces",
      SecondKernel::Forbidden);
}

}  // namespace fuser
