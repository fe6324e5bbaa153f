// Row reductions and column sums in one pass: the backward of a norm, with its weight's gradient.
//
// As many blocks as the GPU holds at once each walk a fixed subset of the rows. A thread keeps its
// columns for the whole walk, and their sums in registers. It asks the L2 cache for the next
// row while it works on this one. A second kernel adds up the blocks' sums.
#include <numeric>

#include "scheduler/tools/partials.h"
#include "scheduler/tools/row_loops.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int64_t kOtherRegisters = 32;
constexpr int64_t kUsualKeptRegisters = 48;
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

int64_t registersFor(int64_t vectors, int64_t perVector) {
  return roundUp(vectors * perVector + kOtherRegisters, 8);
}

// Sets the cluster, threadsX and unroll. One block for a row is best. In a cluster, two blocks on a
// multiprocessor let one work while the other waits for its peers.
bool distributeRow(int64_t vectors, int64_t perVector, const Device& device, RowShape& shape) {
  const auto fits = [&](int64_t cluster, int64_t blocks) {
    shape.cluster = cluster;
    for (int64_t most = std::min<int64_t>(kMostKeptRegisters / perVector, 16); most > 0; --most) {
      const int64_t threads =
          device.registersPerMultiprocessor / blocks / registersFor(most, perVector);
      const Cover cover{ceilDiv(vectors, cluster), timesWithin(kUsualKeptRegisters, perVector),
                        most, std::min<int64_t>(threads, device.threadsPerBlock)};
      if (coverRow(cover, shape)) return true;
    }
    return false;
  };
  if (fits(1, 2) || fits(1, 1)) return true;
  for (const int64_t blocks : {2, 1}) {
    for (int64_t cluster = 2; cluster <= std::min(device.blocksPerCluster, 8); cluster *= 2) {
      if (fits(cluster, blocks)) return true;
    }
  }
  return false;
}

// Among how many blocks the rows are split, of the `resident` that could.
int64_t chooseSplitFactor(const FlatFusion& flat, AxisSet rows, const RowShape& shape,
                          int64_t resident) {
  const int64_t steps = ceilDiv(flat.estimate(rows), shape.threadsY);
  if (shape.align) return timesWithin(std::min(resident, steps), shape.vector) * shape.vector;
  if (steps <= 4) return 1;
  if (!flat.volume(rows).isConstant()) return std::min(resident, roundUp(steps, 64));
  return ceilDiv(steps, ceilDiv(steps, resident));  // no more than even out the last step
}

}  // namespace

std::optional<Proposal> proposeRowsAndColumns(const FlatFusion& flat, const Device& device,
                                              SecondKernel) {
  const Reductions reductions = analyzeReductions(flat);
  if (reductions.kind != Reductions::Kind::RowsAndColumns) return std::nullopt;
  const Traffic traffic(flat);
  RowShape shape{.scheduler = "rows and columns", .prefetches = true};
  int64_t perVector = 0;
  const auto distribute = [&](OddRows odd) {
    const int64_t vectors = describeRows(flat, reductions, traffic, device, shape, odd);
    perVector = registersPerVector(flat, reductions, shape);
    return distributeRow(vectors, perVector, device, shape);
  };
  // Shifting rows pays only for 16-bit elements, where a lone block's threads have several vectors
  // each. Elsewhere the ragged ends cost more than scalar loads do.
  const bool widened =
      distribute(OddRows::Widen) && (!shape.staging || shape.cluster == 1) &&
      (!shape.align || (shape.vector == 8 && shape.cluster == 1 && shape.unroll > 1));
  FUSER_REFUSE_UNLESS(widened || distribute(OddRows::Scalar),
                      "a row's column sums would not fit on the chip");
  shape.recomputes = shape.unroll > 1;

  // Large blocks leave few partial sums. Small ones adapt better if the estimate of registers is
  // off, as it is for scalar loads, and hide the barriers of staged rows.
  const int64_t unstaged = kBlockThreads / (shape.vector == 1 || shape.align ? 2 : 1);
  const int64_t block = shape.staging ? kBlockThreads / 4 : unstaged;
  if (shape.cluster == 1) {
    shape.threadsY = rowsTogether(flat, reductions.across, shape,
                                  std::min<int64_t>(block, device.threadsPerBlock));
  }
  const int64_t threads = roundUp(shape.threadsX * shape.threadsY, kWarpSize);
  const int64_t blocks =
      std::min<int64_t>({timesWithin(device.registersPerMultiprocessor,
                                     threads * registersFor(shape.unroll, perVector)),
                         device.threadsPerMultiprocessor / threads, 8});
  shape.minimumBlocks = static_cast<int>(blocks);
  // A cluster must lie in one group of multiprocessors, and a few are left over in each.
  const int64_t usable =
      shape.cluster > 2 ? device.multiprocessors * 9 / 10 : device.multiprocessors;
  const AxisSet batchAxes = reductions.kept(flat) & ~reductions.across;
  const int64_t batches = flat.estimate(batchAxes);
  // Staging may spill, and then fewer blocks fit at once. They should still come in whole waves.
  const int64_t each = shape.staging ? std::lcm(blocks, fewerBlocks(shape.minimumBlocks)) : blocks;
  shape.splitFactor = chooseSplitFactor(flat, reductions.across, shape,
                                        timesWithin(usable * each, shape.cluster * batches));

  const int64_t inFlight = batches * shape.splitFactor * shape.cluster * threads * shape.unroll *
                           shape.vector * fullLoadBytes(flat);
  const double partials =
      2.0 * static_cast<double>(shape.splitFactor) * partialBytes(flat, reductions.across);
  // Other blocks' batches may lie between a block's rows.
  const double lost =
      batchAxes == 0 ? 0 : traffic.lostToRuns(flat.estimate(flat.inside(batchAxes)));
  const double cost = traffic.cost(device, {.extraBytes = partials + lost,
                                            .inFlight = static_cast<double>(inFlight),
                                            .tiled = shape.staging && shape.staging->transposes});
  return Proposal{
      cost + (shape.splitFactor > 1 ? launchCost(device) : 0),
      [shape, &device](const FlatFusion& taken) { return scheduleRows(taken, shape, device); }};
}

}  // namespace fuser
