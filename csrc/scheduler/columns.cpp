// Reductions over outer axes, and normalizations over them.
//
//   [columns: blocks, threads x] [rows: parts, threads y, steps, unroll] [columns: vector]
//
// Threads side by side read neighbouring columns. Long columns are shared out among blocks that
// leave partial results. Short ones that are needed again stay in registers.
#include "scheduler/tools/reductions.h"
#include "scheduler/tools/traffic.h"
#include "scheduler/tune.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kThreads = 512;
constexpr int64_t kHeldBytes = 128;  // for each thread

struct ColumnShape {
  int vector = 1;
  int64_t threadsX = 1;
  int64_t threadsY = 1;
  int64_t unroll = 1;
  int64_t parts = 1;
  bool streams = true;
};

ScheduledKernel schedule(const FlatFusion& whole, const ColumnShape& shape) {
  const Reductions reductions = analyzeReductions(whole);
  std::vector<int> held = shape.streams ? std::vector<int>{} : fullLoads(whole);
  const FlatFusion flat = recomputeEachPass(whole, reductions, held, Memory::Local);
  Canvas canvas(flat, reductions.passes > 1 ? "outer normalization" : "outer reduction",
                shape.parts);
  Reference loops = canvas.reference();
  const auto [vectors, lane] = loops.split(loops.merge(reductions.kept(flat)), shape.vector);
  const auto [block, thread] = loops.split(vectors, shape.threadsX);
  const auto [turns, rowThread] =
      loops.split(loops.merge(reductions.main), shape.threadsY,
                  shape.streams ? std::nullopt : std::optional(shape.unroll));
  const auto [steps, unroll] =
      shape.streams ? loops.split(turns, shape.unroll) : std::pair<Id*, Id*>{nullptr, turns};
  const auto [step, part] = loops.split(steps, shape.parts);
  loops.order({{block, Parallel::BlockX},
               {thread, Parallel::ThreadX},
               {part, Parallel::BlockY},
               {rowThread, Parallel::ThreadY},
               {step},
               {unroll},
               {lane}});
  loops.applyTo(canvas.tensors());
  placePartials(canvas, loops, part);
  std::vector<Tensor*> early = shape.streams ? canvas.loads() : std::vector<Tensor*>{};
  for (const int value : held) early.push_back(canvas.value(value));
  loops.mark(early, unroll, Parallel::Unroll);
  loops.mark(canvas.accesses(), lane, Parallel::Vectorize);
  return canvas.finish();
}

}  // namespace

Proposal proposeColumns(const FlatFusion& flat, const Reductions& reductions, const Device& device,
                        SecondKernel second) {
  const Traffic traffic(flat);
  const AxisSet kept = reductions.kept(flat);
  ColumnShape shape{.vector = traffic.vectorElements(kept)};
  int64_t stateBytes = 0;
  for (const FlatValue& value : flat.values) {
    if (value.reduced != 0) stateBytes += byteSize(value.type);
  }
  while (shape.vector > 1 && shape.vector * stateBytes > kHeldBytes) shape.vector /= 2;
  const int64_t vectorBytes = fullLoadBytes(flat) * shape.vector;
  const int64_t vectors = ceilDiv(flat.estimate(kept), shape.vector);
  const int64_t rows = flat.estimate(reductions.main);
  const int64_t threads = std::min<int64_t>(tune("COL_THREADS", kThreads), device.threadsPerBlock);
  shape.unroll = std::min(std::clamp<int64_t>(tune("COL_BYTES", 64) / vectorBytes, 1, 8), rows);

  // The widest tile, up to a warp, that leaves few threads idle past the last column.
  const int64_t line =
      std::min({powerOfTwoAtLeast(vectors), int64_t{8} * (shape.vector == 1 ? 2 : 1), threads});
  shape.threadsX = std::min({powerOfTwoAtLeast(vectors), tune("COL_X", kWarpSize), threads});
  while (shape.threadsX > line && roundUp(vectors, shape.threadsX) * 8 > vectors * 9)
    shape.threadsX /= 2;
  const auto tiles = [&] { return ceilDiv(vectors, shape.threadsX); };
  const auto steps = [&] { return ceilDiv(rows, shape.threadsY * shape.unroll); };
  const auto deepen = [&](int64_t total) {
    shape.threadsY =
        std::min(total / shape.threadsX, powerOfTwoAtLeast(ceilDiv(rows, shape.unroll)));
  };
  const int64_t resident = int64_t{device.multiprocessors} * device.threadsPerMultiprocessor;
  // Where there are columns enough for every thread, short ones are not shared at all.
  if (rows > tune("COL_SHORT", 8) || vectors < resident) deepen(threads);
  // Short columns need few threads each, so the block takes more of them.
  shape.threadsX =
      std::max(shape.threadsX, std::min(threads / 4 / shape.threadsY, powerOfTwoAtLeast(vectors)));

  const int64_t wantedBlocks = resident * tune("COL_FILL", 50) / 100 / threads;
  const bool maySplit = !reductions.spreadsBack && second == SecondKernel::Allowed;
  // Without a second kernel, a block of the largest size needs this many steps.
  const int64_t loneSteps = ceilDiv(rows * line, device.threadsPerBlock * shape.unroll);
  const bool tooSlowAlone =
      loneSteps > 4 || static_cast<double>(traffic.bytes()) > 2 * launchCost(device);
  if (maySplit && tooSlowAlone && tiles() * 2 <= wantedBlocks && steps() >= 4) {
    shape.parts = std::min(wantedBlocks / tiles(), steps() / 2);
  } else if (tiles() * 2 <= wantedBlocks || reductions.passes > 1) {
    const int64_t mostHeld = std::max<int64_t>(kHeldBytes / 2 / vectorBytes, 1);
    const auto wantsDepth = [&] {
      return steps() > 1 && (tiles() < device.multiprocessors ||
                             (reductions.passes > 1 && rows > shape.threadsY * mostHeld));
    };
    while (wantsDepth() && shape.threadsX > line) {
      shape.threadsX /= 2;
      deepen(threads);
    }
    for (int64_t total = threads * 2; wantsDepth() && total <= device.threadsPerBlock; total *= 2)
      deepen(total);
  }
  if (reductions.passes > 1 &&
      ceilDiv(rows, shape.threadsY) * vectorBytes <=
          kHeldBytes * kThreads / std::max(shape.threadsX * shape.threadsY, kThreads) &&
      ceilDiv(rows, shape.threadsY) <= 16) {
    shape.streams = false;
    shape.unroll = ceilDiv(rows, shape.threadsY);
  }

  const int rereads = shape.streams ? reductions.passes - 1 : 0;
  const double partials =
      shape.parts > 1 ? 2.0 * static_cast<double>(shape.parts) * partialBytes(flat, reductions.main)
                      : 0;
  const int64_t inFlight = vectors * shape.parts * shape.threadsY * shape.unroll * vectorBytes;
  const double cost = traffic.cost(
      device, {.extraBytes = static_cast<double>(rereads * traffic.readBytes()) + partials,
               .inFlight = static_cast<double>(inFlight)});
  return {cost + (shape.parts > 1 ? launchCost(device) : 0),
          [shape, axes = reductions.main, &device](const FlatFusion& taken) {
            return scheduleWithPartials(
                taken, axes, shape.parts, device,
                [&](const FlatFusion& first) { return schedule(first, shape); });
          }};
}

}  // namespace fuser
