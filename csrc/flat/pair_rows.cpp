// A rotation after a product, as in RoPE, needs each of its results twice:
//
//   out[d] = q[d] * cos[d] + (d < 32 ? -q[d + 32] : q[d - 32]) * sin[d]
//
// That is three sums, which read the weight twice. Split at 32, with one thread making both halves,
// it is two sums that read it once.
#include <numeric>

#include "flat/passes.h"
#include "flat/reindex.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {
namespace {

constexpr int64_t kMostParts = 8;

// The longest parts of the axis within which no mask and no choice changes, and no index wraps.
int64_t partLength(const FlatFusion& flat, int axis) {
  const Expr& index = flat.axes[axis];
  int64_t length = flat.extent(axis).constant();
  const auto look = [&](const Expr& part) {
    if (part.kind() != Expr::Kind::Negative && part.kind() != Expr::Kind::Mod) return;
    const Expr rising = part.operands()[0] - index;
    const Expr falling = part.operands()[0] + index;
    if (rising.isConstant()) length = std::gcd(length, rising.constant());
    if (falling.isConstant()) length = std::gcd(length, falling.constant() + 1);
  };
  for (const FlatValue& value : flat.values) {
    visit(value.op.expr, look);
    visit(value.op.condition, look);
  }
  return length;
}

// The parts become the last axis.
void splitInParts(FlatFusion& flat, int axis, int64_t length) {
  const int parts = count(flat.axes);
  Indices axes = flat.axes;
  axes.push_back(Expr::index(str("parts", axis), flat.extent(axis) / length));
  axes[axis] = Expr::index(str("inPart", axis), length);
  Indices oldAsNew = flat.axes;
  oldAsNew[axis] = axes[parts] * length + axes[axis];
  flat.replaceAxes(axes, oldAsNew,
                   [&](AxisSet set) { return (set & only(axis)) != 0 ? set | only(parts) : set; });
}

}  // namespace

void pairRows(FlatFusion& flat) {
  for (int axis = count(flat.axes) - 1; axis >= 0 && count(flat.axes) < kMaxAxes; --axis) {
    if (!flat.extent(axis).isConstant()) continue;
    const int64_t length = partLength(flat, axis);
    const int64_t parts = flat.extent(axis).constant() / length;
    if (length > 1 && parts > 1 && parts <= kMostParts) splitInParts(flat, axis, length);
  }
  const auto sums = [](const FlatFusion& some) {
    return count(some.contractions(Contraction::Product));
  };
  for (int axis = count(flat.axes) - 1; axis >= 0 && sums(flat) > 1; --axis) {
    const Expr extent = flat.extent(axis);
    const auto isKept = [&](int sum) { return (flat.values[sum].axes & only(axis)) != 0; };
    if (!extent.isConstant() || extent.constant() > kMostParts ||
        std::ranges::none_of(flat.contractions(Contraction::Product), isKept) ||
        (flat.reducedAxes() & only(axis)) != 0) {
      continue;
    }
    FlatFusion unrolled = unrollAxis(flat, axis);
    if (sums(unrolled) > sums(flat)) continue;
    flat = std::move(unrolled);
    flat.axes[axis] = 0;
  }
}

}  // namespace fuser
