// Kernels without reductions: [blocks, threads, unroll, vector].
//
// All axes are flattened, so that an odd width still gets whole vectors. If work can be saved, the
// unrolled loop is taken from the axis that it does not depend on: a bias is loaded once for
// several rows, and what comes before a repeat is loaded and computed once, with only the store
// looping over the copies. Slices, pads and cats need nothing more: they are masks on loads by now,
// and a mask that cuts between vectors, as rotate_half's does, keeps them whole.
#include "scheduler/tools/schedule_builder.h"
#include "scheduler/tools/traffic.h"
#include "support/containers.h"
#include "support/options.h"

namespace fuser {
namespace {

constexpr int kThreads = 128;
constexpr int kBytesPerThread = 16;  // loaded before the first use
constexpr int kMostLoadRegisters = 40;
constexpr int kMostCopies = 8;
constexpr int kManyLoads = 5;
constexpr int64_t kLongLoop = 32;
constexpr int kLongKernel = 200;  // values; unrolling more would cost compile time and gain nothing

struct PointwiseShape {
  int vector = 1;
  int64_t unroll = 1;
  AxisSet unrolled = 0;     // none, if the unrolled loop is a part of all the axes merged
  bool loadsAtOnce = true;  // for all iterations of that loop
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

// A flat vector may span two rows of odd width, so what belongs to a row is worked out for each
// element. Aligning long rows instead costs only a part of a vector at each end.
std::optional<TransformSpec> chooseAlignment(const FlatFusion& flat, const Traffic& traffic,
                                             int vector) {
  const int innermost = count(flat.axes) - 1;
  if (innermost < 1 || exactQuotient(flat.extent(innermost), traffic.fullVector())) {
    return std::nullopt;
  }
  const bool perRow = std::ranges::any_of(flat.values, [&](const FlatValue& value) {
    return value.axes != 0 && (value.axes & only(innermost)) == 0;
  });
  return perRow || vector < traffic.fullVector() ? traffic.rowAlignment() : std::nullopt;
}

// `saved` is what each further iteration of the unrolled loop need not do again.
int64_t chooseUnroll(const FlatFusion& flat, const Traffic& traffic, const Device& device,
                     const PointwiseShape& shape, int64_t saved) {
  const AxisSet unrolled = shape.unrolled == 0 ? flat.allAxes() : shape.unrolled;
  int64_t registers = 0;
  int64_t heavyBytes = 0;
  for (const Access& access : traffic.accesses()) {
    if (access.isStore() || (access.axes & unrolled) == 0) continue;
    const bool spansVector = (access.axes & only(count(flat.axes) - 1)) != 0;
    const int64_t bytes = int64_t{traffic.elementBytes(access)} * (spansVector ? shape.vector : 1);
    registers += ceilDiv(bytes, 4);
    // A masked load is taken by only some of the threads.
    if (traffic.isHeavy(access)) heavyBytes += access.isMasked ? bytes / 4 : bytes;
  }
  const Expr iterations = flat.volume(unrolled);
  const bool large = flat.source->sizes.isLess(residentThreads(device) * shape.vector,
                                               flat.volume(flat.allAxes()));
  // One thread takes all of a short axis, so that nothing before it is loaded twice.
  if (shape.unrolled != 0 && iterations.isConstant() && iterations.constant() <= kMostCopies &&
      iterations.constant() * registers <= (large ? kMostLoadRegisters : 0)) {
    return iterations.constant();
  }

  // Until there are threads enough to fill the GPU, each should have as little to do as can be.
  if (!large || count(flat.values) >= kLongKernel) return 1;
  // The loads of a stencil overlap, and only what is new to them keeps the memory busy.
  const int64_t elements = std::max<int64_t>(flat.estimate(flat.allAxes()), 1);
  const int64_t newBytes = ceilDiv(traffic.readBytes(), elements) * shape.vector;
  heavyBytes = std::max<int64_t>(std::min(heavyBytes, newBytes), 4);
  const int64_t wanted = std::max(ceilDiv(kBytesPerThread, heavyBytes),
                                  std::min<int64_t>(saved * shape.vector / heavyBytes / 2, 4));
  const int64_t unroll = powerOfTwoAtMost(
      std::min({wanted, timesWithin(kMostLoadRegisters, registers), flat.estimate(unrolled)}));
  return iterations.isConstant() && iterations.constant() < 2 * unroll ? iterations.constant()
                                                                       : unroll;
}

// Whether a thread loads much that does not change along the axes, and beside it only what is the
// same for its whole warp. The longer it keeps that, the better.
bool sharesManyLoads(const FlatFusion& flat, AxisSet axes) {
  int shared = 0;
  for (const FlatValue& value : flat.values) {
    if (value.op.kind != OpKind::Read || (value.axes & only(count(flat.axes) - 1)) == 0) continue;
    if ((value.axes & axes) != 0) return false;
    ++shared;
  }
  return axes != 0 && shared >= kManyLoads;
}

PointwiseShape chooseShape(const FlatFusion& flat, const Traffic& traffic, const Device& device) {
  PointwiseShape shape{.vector = traffic.vectorElements(flat.allAxes()),
                       .threads = std::min(kThreads, device.threadsPerBlock)};
  shape.align = chooseAlignment(flat, traffic, shape.vector);
  if (shape.align) shape.vector = traffic.fullVector();

  const int innermost = count(flat.axes) - 1;
  const bool wholeVectors = innermost > 0 && exactQuotient(flat.extent(innermost), shape.vector);
  int64_t mostSaved = 0;
  for (int axis = 0; wholeVectors && optimizationEnabled("ending_repeat") && axis < innermost;
       ++axis) {
    const int64_t saved = savedAlong(flat, axis);
    if (saved > 0 && saved >= mostSaved) shape.unrolled = only(axis);
    mostSaved = std::max(mostSaved, saved);
  }
  // One thread makes all the copies of a repeat along several axes, if they are few.
  AxisSet repeated = flat.allAxes() >> 1U;
  for (const Access& access : traffic.accesses()) {
    if (!access.isStore()) repeated &= ~access.axes;
  }
  if ((repeated & shape.unrolled) != 0 && flat.volume(repeated).range().high <= kMostCopies)
    shape.unrolled = repeated;
  shape.unroll = chooseUnroll(flat, traffic, device, shape, mostSaved);
  if (sharesManyLoads(flat, shape.unrolled) &&
      flat.source->sizes.isLess(residentThreads(device) * kLongLoop, flat.volume(flat.allAxes()))) {
    shape.unroll = std::min(kLongLoop, powerOfTwoAtMost(flat.estimate(shape.unrolled)));
    shape.loadsAtOnce = false;
  } else if (shape.unroll == 1) {
    shape.unrolled = 0;
  }
  return shape;
}

ScheduledKernel schedule(const FlatFusion& flat, const PointwiseShape& shape) {
  const bool resizes = std::ranges::any_of(flat.values, [](const FlatValue& value) {
    bool chooses = value.op.condition != 1;
    visit(value.op.expr, [&](const Expr& part) { chooses |= part.kind() == Expr::Kind::Negative; });
    return value.op.kind == OpKind::Read && chooses;
  });
  ScheduleBuilder builder(flat, resizes ? "resize" : "pointwise");
  Reference loops = builder.reference();
  Id* unroll = nullptr;
  Domain axes;
  for (int axis = 0; axis < count(flat.axes); ++axis) {
    if ((shape.unrolled & only(axis)) == 0) {
      axes.push_back(loops.merge(only(axis)));
    } else if (unroll == nullptr) {
      std::tie(axes.emplace_back(), unroll) =
          loops.split(loops.merge(shape.unrolled), shape.unroll);
    }
  }
  if (shape.align) {
    const Domain rowAndColumn = {loops.merge(Domain(axes.begin(), axes.end() - 1)), axes.back()};
    if (!contains(rowAndColumn, nullptr)) axes = loops.derive(*shape.align, rowAndColumn);
  }
  const auto [vectors, element] =
      loops.splitVectors(axes, shape.vector, !shape.align && movesWholeRows(flat, shape.vector));
  auto [block, thread] = loops.split(vectors, shape.threads);
  if (shape.unrolled == 0) std::tie(block, unroll) = loops.split(block, shape.unroll);
  loops.order({{block, Parallel::BlockX}, {thread, Parallel::ThreadX}, {unroll}, {element}});
  loops.applyTo(builder.tensors());
  if (shape.loadsAtOnce) loops.mark(builder.loads(), unroll, Parallel::Unroll);
  // The compiler can then ask for what a later store needs before it makes the copies.
  const auto storesCopies = [&](const Tensor& tensor) {
    return unroll != nullptr && tensor.memory == Memory::Global && tensor.operands[0]->hasLoops() &&
           tensor.operands[0]->loop[loops.position(unroll)]->isBroadcast();
  };
  loops.mark(builder.tensors(storesCopies), unroll, Parallel::Unroll);
  loops.mark(builder.accesses(), element, Parallel::Vectorize);
  return builder.finish();
}

}  // namespace

std::optional<Proposal> proposePointwise(const FlatFusion& flat, const Device& device,
                                         SecondKernel) {
  if (flat.reducedAxes() != 0) return std::nullopt;
  return Proposal{.cost = Traffic(flat).cost(device, {}),
                  .schedule =
                      [&device](const FlatFusion& taken) {
                        return alone(schedule(taken, chooseShape(taken, Traffic(taken), device)));
                      },
                  .isPointwise = true};
}

}  // namespace fuser
