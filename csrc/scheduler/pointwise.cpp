// Kernels without reductions: [blocks, threads, unroll, vector].
//
// All axes are flattened, so that an odd width still gets whole vectors. If work can be saved, the
// unrolled loop is taken from the axis that it does not depend on: a bias is loaded once for
// several rows, and what comes before a repeat is loaded and computed once, with only the store
// looping over the copies. Slices, pads and cats need nothing more: they are masks on loads by now,
// and a mask that cuts between vectors, as rotate_half's does, keeps them whole.
#include "scheduler/tools/canvas.h"
#include "scheduler/tools/traffic.h"
#include "scheduler/tune.h"
#include "support/containers.h"
#include "support/options.h"

namespace fuser {
namespace {

constexpr int kThreads = 128;
constexpr int kBytesPerThread = 16;  // loaded before the first use
constexpr int kMostLoadRegisters = 40;
constexpr int kMostCopies = 8;
constexpr int kLongRow = 512;
constexpr int kLongKernel = 200;  // values; unrolling more would cost compile time and gain nothing

struct PointwiseShape {
  int vector = 1;
  int64_t unroll = 1;
  int unrolledAxis = -1;
  int threads = kThreads;
  std::optional<TransformSpec> align;
};

// The work for each element that a thread need not repeat along the axis.
int64_t savedAlong(const FlatFusion& flat, int axis) {
  int64_t saved = 0;
  for (const FlatValue& value : flat.values) {
    if ((value.axes & only(axis)) != 0 || (value.axes & only(count(flat.axes) - 1)) == 0) continue;
    saved += value.op.kind == OpKind::Math ? info(value.op.math).cost : byteSize(value.type);
  }
  return saved;
}

PointwiseShape chooseShape(const FlatFusion& flat, const Traffic& traffic, const Device& device) {
  PointwiseShape shape{
      .vector = traffic.vectorElements(flat.allAxes()),
      .threads = std::min<int>(tune("PW_THREADS", kThreads), device.threadsPerBlock)};
  const int innermost = count(flat.axes) - 1;
  // Until there are threads enough to fill the GPU, each should have as little to do as can be.
  const int64_t resident = int64_t{device.multiprocessors} * device.threadsPerMultiprocessor;
  const bool large =
      flat.source->sizes.isLess(resident * shape.vector, flat.volume(flat.allAxes()));

  int64_t mostSaved = 0;
  const bool wholeVectors = innermost > 0 && exactQuotient(flat.extent(innermost), shape.vector);
  for (int axis = 0; wholeVectors && optimizationEnabled("ending_repeat") && axis < innermost;
       ++axis) {
    const int64_t saved = savedAlong(flat, axis);
    if (saved > 0 && saved >= mostSaved) shape.unrolledAxis = axis;
    mostSaved = std::max(mostSaved, saved);
  }
  // A flat vector may span two rows, so what belongs to a row is worked out for each element.
  // Aligning long rows instead costs only a part of a vector at each end.
  if (innermost > 0 && !exactQuotient(flat.extent(innermost), traffic.fullVector()) &&
      flat.estimate(only(innermost)) >= kLongRow && tune("PW_ALIGN", 1)) {
    const bool perRow = std::ranges::any_of(flat.values, [&](const FlatValue& value) {
      return value.axes != 0 && (value.axes & only(innermost)) == 0;
    });
    if (perRow || shape.vector < traffic.fullVector() || tune("PW_ALIGN", 1) == 2)
      shape.align = traffic.rowAlignment();
    if (shape.align) {
      shape.vector = traffic.fullVector();
      shape.unrolledAxis = -1;
    }
  }
  const AxisSet unrolled = shape.unrolledAxis < 0 ? flat.allAxes() : only(shape.unrolledAxis);
  int64_t registers = 0;
  int64_t heavyBytes = 0;
  bool repeats = shape.unrolledAxis >= 0;
  for (const Access& access : traffic.accesses()) {
    if (access.isStore || (access.axes & unrolled) == 0) continue;
    const bool spansVector = (access.axes & only(innermost)) != 0;
    const int64_t bytes = int64_t{traffic.elementBytes(access)} * (spansVector ? shape.vector : 1);
    registers += ceilDiv(bytes, 4);
    // A masked load is taken by only some of the threads.
    if (traffic.isHeavy(access))
      heavyBytes += flat.values[access.value].op.condition == 1 ? bytes : bytes / 4;
    repeats = false;
  }

  const Expr copies = flat.volume(unrolled);
  if (repeats && copies.isConstant() && copies.constant() <= kMostCopies) {
    shape.unroll = copies.constant();
    return shape;
  }
  if (large && count(flat.values) < kLongKernel) {
    int64_t wanted = ceilDiv(tune("PW_BYTES", kBytesPerThread), std::max<int64_t>(heavyBytes, 4));
    wanted = std::max(
        wanted,
        std::min<int64_t>(mostSaved * shape.vector / std::max<int64_t>(heavyBytes, 4) / 2, 4));
    const int64_t room = std::max<int64_t>(kMostLoadRegisters / std::max<int64_t>(registers, 1), 1);
    shape.unroll = powerOfTwoAtMost(std::min({wanted, room, flat.estimate(unrolled)}));
    shape.unroll = tune("PW_UNROLL", shape.unroll);
    if (copies.isConstant() && copies.constant() < 2 * shape.unroll)
      shape.unroll = copies.constant();
  }
  if (shape.unroll == 1) shape.unrolledAxis = -1;
  return shape;
}

ScheduledKernel schedule(const FlatFusion& flat, const PointwiseShape& shape) {
  const bool resizes = std::ranges::any_of(flat.values, [](const FlatValue& value) {
    bool chooses = value.op.condition != 1;
    visit(value.op.expr, [&](const Expr& part) { chooses |= part.kind() == Expr::Kind::Negative; });
    return value.op.kind == OpKind::Read && chooses;
  });
  Canvas canvas(flat, resizes ? "resize" : "pointwise");
  Reference loops = canvas.reference();
  Id* unroll = nullptr;
  Domain axes;
  for (int axis = 0; axis < count(flat.axes); ++axis) {
    axes.push_back(loops.merge(only(axis)));
    if (axis == shape.unrolledAxis)
      std::tie(axes.back(), unroll) = loops.split(axes.back(), shape.unroll);
  }
  if (shape.align) {
    const Domain rowAndColumn = {loops.merge(Domain(axes.begin(), axes.end() - 1)), axes.back()};
    if (!contains(rowAndColumn, nullptr)) axes = loops.derive(*shape.align, rowAndColumn);
  }
  const auto [vectors, lane] = loops.split(loops.merge(axes), shape.vector);
  auto [block, thread] = loops.split(vectors, shape.threads);
  if (shape.unrolledAxis < 0) std::tie(block, unroll) = loops.split(block, shape.unroll);
  loops.order({{block, Parallel::BlockX}, {thread, Parallel::ThreadX}, {unroll}, {lane}});
  loops.applyTo(canvas.tensors());
  loops.mark(canvas.loads(), unroll, Parallel::Unroll);
  loops.mark(canvas.accesses(), lane, Parallel::Vectorize);
  return canvas.finish();
}

}  // namespace

Proposal proposePointwise(const FlatFusion& flat, const Device& device) {
  return {Traffic(flat).cost(device, {}), [&device](const FlatFusion& taken) {
            std::vector<ScheduledKernel> kernels;
            kernels.push_back(schedule(taken, chooseShape(taken, Traffic(taken), device)));
            return kernels;
          }};
}

}  // namespace fuser
