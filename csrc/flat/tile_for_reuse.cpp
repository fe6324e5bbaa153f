#include "flat/accesses.h"
#include "flat/passes.h"
#include "support/containers.h"
#include "support/options.h"

namespace fuser {
namespace {

// In elements, so that memory is still read and written in long runs.
constexpr int64_t kLargestTile = 16384;
constexpr int64_t kSmallestTile = 1024;
constexpr int64_t kVectorElements = 8;
constexpr int64_t kShortestRunBytes = 64;  // what memory delivers at once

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

// The tiles of the axis become the outermost axis.
void tileAxis(FlatFusion& flat, int axis, int64_t tile) {
  const Expr extent = flat.extent(axis);
  Indices axes = {Expr::index("tile", extent / tile)};
  appendAll(axes, flat.axes);
  axes[axis + 1] = Expr::index("within", tile);
  Indices oldAsNew = flat.axes;
  oldAsNew[axis] = axes[0] * tile + axes[axis + 1];
  flat.replaceAxes(axes, oldAsNew,
                   [&](AxisSet set) { return set << 1U | ((set & only(axis)) != 0 ? 1 : 0); });
}

// Rows that are gathered or scattered in any order, each several times, stay in the cache if only a
// few of their columns are under way. Returns how many, or 0 if that does not help.
int64_t columnsThatFit(const FlatFusion& flat, int64_t cacheBytes) {
  const int innermost = count(flat.axes) - 1;
  if (!flat.extent(innermost).isConstant() || flat.reducedAxes() != 0) return 0;
  const int64_t width = flat.extent(innermost).constant();
  int64_t tableBytes = 0;
  int64_t least = 0;
  for (const Access& access : accessesOf(flat)) {
    if (!access.isIndirect || flat.stride(access.address, innermost) != 1) continue;
    const Buffer& table = flat.source->buffers[access.buffer];
    const int64_t elements = flat.source->sizes.atMost(product(table.sizes));
    if (flat.estimate(access.axes) < 2 * elements) continue;
    tableBytes += elements * byteSize(table.type);
    least = std::max(least, kShortestRunBytes / byteSize(table.type));
  }
  if (tableBytes <= cacheBytes / 2) return 0;
  const int64_t fit = powerOfTwoAtMost(std::max<int64_t>(width * (cacheBytes / 2) / tableBytes, 1));
  const int64_t columns = alignment(width, std::max(fit, least));
  return columns >= least && columns < width && columns <= 2 * fit ? columns : 0;
}

}  // namespace

void tileForReuse(FlatFusion& flat, int64_t cacheBytes) {
  const int rank = count(flat.axes);
  // Rows of odd width are made whole vectors by taking them in the order of memory.
  if (rank < 2 || !exactQuotient(flat.extent(rank - 1), kVectorElements)) return;
  if (rank == kMaxAxes) return;
  const int64_t columns =
      optimizationEnabled("tile_columns") ? columnsThatFit(flat, cacheBytes) : 0;
  if (columns > 0) return tileAxis(flat, rank - 1, columns);
  const int axis = axisToTile(flat, cacheBytes);
  if (axis < 0 || (flat.reducedAxes() & only(axis)) != 0) return;
  const int64_t inner = flat.estimate(flat.allAxes() & ~(only(axis + 1) - 1));
  const Expr extent = flat.extent(axis);
  const int64_t largest = std::max<int64_t>(powerOfTwoAtLeast(ceilDiv(kLargestTile, inner)), 2);
  const int64_t tile =
      alignment(extent, std::min(largest, powerOfTwoAtMost(extent.range().low / 2)));
  if (tile < 2 || tile * inner < kSmallestTile) return;

  tileAxis(flat, axis, tile);
}

}  // namespace fuser
