// Row reductions and column sums in one pass: the backward of a norm, with its weight's gradient.
//
// As many blocks as the GPU holds at once each walk a fixed share of the rows. A thread keeps its
// columns for the whole walk, and their sums in registers. A second kernel adds up the blocks'
// sums.
#include "scheduler/tools/row_loops.h"
#include "scheduler/tune.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int64_t kOtherRegisters = 32;
constexpr int64_t kMostKeptRegisters = 64;  // with more, the compiler's own needs pass 128
constexpr int64_t kBlockThreads = 512;

// What a thread keeps for each vector of columns: sums, a row's loads, and the weights.
int64_t registersPerVector(const FlatFusion& flat, const Reductions& reductions,
                           const RowShape& shape) {
  int64_t registers = 0;
  for (const FlatValue& value : flat.values) {
    const bool kept = value.reduced == reductions.across ||
                      (value.op.kind == OpKind::Read && (value.axes & reductions.main) != 0);
    if (kept) registers += ceilDiv(int64_t{byteSize(value.type)} * shape.vector, 4);
  }
  return registers;
}

}  // namespace

Proposal proposeRowsAndColumns(const FlatFusion& flat, const Reductions& reductions,
                               const Device& device) {
  const Traffic traffic(flat);
  RowShape shape{.scheduler = "rows and columns",

                 .prefetches = tune("IO_PREFETCH", 1) != 0};
  const int64_t vectors = describeRows(flat, reductions, traffic, shape);
  const int64_t perVector = registersPerVector(flat, reductions, shape);
  const int64_t mostUnroll = std::min<int64_t>(kMostKeptRegisters / perVector, 16);
  FUSER_REFUSE_UNLESS(mostUnroll > 0, "the column sums would not fit in registers");

  // One block for a row is best. In a cluster, two blocks on a multiprocessor let one work while
  // the other waits for its peers.
  const auto fits = [&](int64_t cluster, int64_t blocks) {
    shape.cluster = cluster;
    for (int64_t most = mostUnroll; most > 0; --most) {
      const int64_t registers = roundUp(most * perVector + kOtherRegisters, 8);
      const Cover cover{
          .vectors = ceilDiv(vectors, cluster),
          .wanted = tune("IO_UNROLL", std::max<int64_t>(48 / perVector, 1)),
          .mostUnroll = most,
          .mostThreads = std::min<int64_t>(device.registersPerMultiprocessor / blocks / registers,
                                           device.threadsPerBlock)};
      if (coverRow(cover, shape)) return true;
    }
    return false;
  };
  bool found = fits(1, 2) || fits(1, 1);
  for (const int64_t blocks : {2, 1}) {
    for (int64_t cluster = 2; !found && cluster <= std::min(device.blocksPerCluster, 8);
         cluster *= 2) {
      found = fits(cluster, blocks);
    }
  }
  shape.recomputes = tune("IO_RECOMPUTE", shape.unroll > 1) != 0;
  FUSER_REFUSE_UNLESS(found, "a row's column sums would not fit on the chip");

  const int64_t rows = flat.estimate(reductions.across);
  // Large blocks leave few partial sums. Small ones adapt better if the estimate of registers is
  // off, as it is for scalar loads.
  const int64_t together =
      std::min<int64_t>(kBlockThreads / (shape.vector == 1 ? 2 : 1), device.threadsPerBlock) /
      shape.threadsX;
  shape.threadsY =
      shape.cluster > 1 ? 1 : std::clamp<int64_t>(together, 1, powerOfTwoAtLeast(rows));
  const int64_t threads = roundUp(shape.threadsX * shape.threadsY, kWarpSize);
  const int64_t registers = roundUp(shape.unroll * perVector + kOtherRegisters, 8);
  const int64_t blocks =
      tune("IO_BLOCKS",
           std::clamp<int64_t>(device.registersPerMultiprocessor / (threads * registers), 1,
                               std::min<int64_t>(device.threadsPerMultiprocessor / threads, 8)));
  shape.minimumBlocks = static_cast<int>(blocks);
  // A cluster must lie in one group of multiprocessors, and a few are left over in each.
  const int64_t usable = shape.cluster > 2 ? device.multiprocessors * tune("IO_USABLE", 90) / 100
                                           : device.multiprocessors;
  const int64_t batches = flat.estimate(reductions.kept(flat) & ~reductions.across);
  const int64_t resident = std::max<int64_t>(usable * blocks / shape.cluster / batches, 1);
  const int64_t steps = ceilDiv(rows, shape.threadsY);
  shape.parts = steps <= 4 ? 1
                : flat.volume(reductions.across).isConstant()
                    ? ceilDiv(steps, ceilDiv(steps, resident))
                    : std::min(resident, roundUp(steps, 64));

  if (shape.align)
    shape.parts = std::max<int64_t>(std::min(resident, steps) / shape.vector, 1) * shape.vector;

  const int64_t inFlight = batches * shape.parts * shape.cluster * threads * shape.unroll *
                           shape.vector * fullLoadBytes(flat);
  const double partials =
      2.0 * static_cast<double>(shape.parts) * partialBytes(flat, reductions.across);
  const double cost =
      traffic.cost(device, {.extraBytes = partials, .inFlight = static_cast<double>(inFlight)});
  return {cost + (shape.parts > 1 ? launchCost(device) : 0),
          [shape, &device](const FlatFusion& taken) { return scheduleRows(taken, shape, device); }};
}

}  // namespace fuser
