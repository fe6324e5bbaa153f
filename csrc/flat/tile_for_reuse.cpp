#include "flat/accesses.h"
#include "flat/passes.h"
#include "support/containers.h"

namespace fuser {
namespace {

// In elements, so that memory is still read and written in long runs.
constexpr int64_t kLargestTile = 16384;
constexpr int64_t kSmallestTile = 1024;
constexpr int64_t kVectorElements = 8;

// The outermost axis of the largest load that would be read from memory again and again, or -1.
int axisToTile(const FlatFusion& flat, int64_t cacheBytes) {
  const std::vector<Access> accesses = accessesOf(flat);
  int64_t total = 0;
  for (const Access& access : accesses) total += access.bytes;
  if (total <= cacheBytes / 4) return -1;
  int axis = -1;
  int64_t mostWasted = total / 128;
  for (const Access& access : accesses) {
    if (access.isStore() || access.axes == 0 || access.isIndirect) continue;
    const int outermost = members(access.axes)[0];
    const int64_t sweeps = flat.estimate(only(outermost) - 1);
    const int64_t wasted = access.bytes * (sweeps - 1);
    if (total / sweeps <= cacheBytes / 8 || wasted <= mostWasted) continue;
    mostWasted = wasted;
    axis = outermost;
  }
  return axis;
}

}  // namespace

void tileForReuse(FlatFusion& flat, int64_t cacheBytes) {
  const int rank = count(flat.axes);
  // Rows of odd width are made whole vectors by taking them in the order of memory.
  if (rank < 2 || !exactQuotient(flat.extent(rank - 1), kVectorElements)) return;
  const int axis = axisToTile(flat, cacheBytes);
  if (axis < 0 || rank == kMaxAxes || (flat.reducedAxes() & only(axis)) != 0) return;
  const int64_t inner = flat.estimate(flat.allAxes() & ~(only(axis + 1) - 1));
  const Expr extent = flat.extent(axis);
  const int64_t largest = std::max<int64_t>(powerOfTwoAtLeast(ceilDiv(kLargestTile, inner)), 2);
  const int64_t tile =
      alignment(extent, std::min(largest, powerOfTwoAtMost(extent.range().low / 2)));
  if (tile < 2 || tile * inner < kSmallestTile) return;

  Indices axes = {Expr::index("tile", extent / tile)};
  appendAll(axes, flat.axes);
  axes[axis + 1] = Expr::index("within", tile);
  Indices oldAsNew = flat.axes;
  oldAsNew[axis] = axes[0] * tile + axes[axis + 1];
  flat.replaceAxes(axes, oldAsNew,
                   [&](AxisSet set) { return set << 1U | ((set & only(axis)) != 0 ? 1 : 0); });
}

}  // namespace fuser
