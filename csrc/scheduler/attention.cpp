// A softmax that weights a sum, with whatever computes its logits: attention for a few queries.
//
// Keys and values of 16 bits go to the tensor cores, and others to FMA. If one block or cluster
// cannot take all the positions, each stores its maximum, its sum and its weighted sum, and a
// second kernel combines them.
#include "flat/reindex.h"
#include "scheduler/tools/attention_chunks.h"
#include "scheduler/tools/attention_tiles.h"
#include "scheduler/tools/traffic.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int64_t kThreads = 256;
constexpr int64_t kThreadRegisters = 128;
constexpr int64_t kMostPositions = 8;  // in each thread
constexpr int64_t kMostQueries = 4;
constexpr int64_t kMostKeyVectors = 4;
constexpr int64_t kNarrowestTile = 16;
constexpr int64_t kWidestTile = 256;
constexpr int64_t kLoadedRegisters = 64;  // for the keys and the values of a step
constexpr int64_t kLeastWarps = 4;        // in a block of a cluster
constexpr int64_t kMostClusterBlocks = 8;
constexpr int64_t kStepsOfLaunch = 3;  // that take as long as a second kernel

AttentionAxes assignRoles(const FlatFusion& flat, int index) {
  const FlatValue& mean = flat.values[index];
  const AxisSet kept = flat.allAxes() & ~flat.reducedAxes();
  const AxisSet ofLogits = flat.values[mean.operands[0]].axes & kept;
  const AxisSet ofValues = flat.values[mean.operands[1]].axes & kept;
  const AxisSet keyWidth = flat.reducedAxes() & ~mean.reduced;
  const std::vector<bool> fromReduction =
      flat.computedFrom([&](int i) { return flat.values[i].reduced != 0; });
  const char* const kMixed = "they reduce different axes";
  FUSER_VETO_UNLESS((mean.axes & keyWidth) == 0 && !fromReduction[mean.operands[1]], kMixed);
  std::vector<bool> inEpilogue(flat.values.size());
  for (const FlatStore& store : flat.stores) {
    FUSER_VETO_UNLESS(store.axes == kept, "only the weighted sum has a thread to store it");
    for (const int operand : store.operands()) inEpilogue[operand] = true;
  }
  for (int i = count(flat.values) - 1; i >= 0; --i) {
    const FlatValue& value = flat.values[i];
    if (i == index) continue;
    FUSER_VETO_UNLESS(value.ordered == 0, "a softmax's kernel cannot scan or sort");
    FUSER_VETO_UNLESS(value.reduced == 0 || (value.reduced == keyWidth && !inEpilogue[i]), kMixed);
    for (const int operand : value.operands)
      inEpilogue[operand] = inEpilogue[operand] || inEpilogue[i];
  }
  return {.mean = index,
          .batch = members(ofLogits & ofValues),
          .queries = members(ofLogits & ~ofValues),
          .positions = members(mean.reduced),
          .keyWidth = members(keyWidth),
          .valueWidth = members(kept & ~ofLogits)};
}

// Of the keys and the values in memory.
int64_t largestElement(const FlatFusion& flat, const AttentionAxes& axes) {
  const AxisSet positions = setOf(axes.positions);
  int64_t elementBytes = 2;
  for (const Access& access : accessesOf(flat)) {
    const auto isAdjacent = [&](int axis) { return flat.stride(access.address, axis) == 1; };
    const bool isKey = (access.axes & setOf(axes.keyWidth)) != 0;
    if ((access.axes & positions) == 0 || (!isKey && (access.axes & setOf(axes.valueWidth)) == 0))
      continue;
    FUSER_VETO_UNLESS(!isKey || std::ranges::none_of(axes.positions, isAdjacent),
                      "the keys are stored transposed");
    elementBytes =
        std::max<int64_t>(elementBytes, byteSize(flat.source->buffers[access.buffer].type));
  }
  return elementBytes;
}

AttentionChunks chooseChunks(const FlatFusion& flat, const AttentionAxes& axes,
                             int64_t elementBytes, const Device& device) {
  AttentionChunks shape;
  const AxisSet positions = setOf(axes.positions);
  const int64_t keyWidth = flat.estimate(setOf(axes.keyWidth));
  const int64_t valueWidth = flat.estimate(setOf(axes.valueWidth));
  const int64_t threads = std::min<int64_t>(kThreads, device.threadsPerBlock);
  shape.vector = std::min(kVectorBytes / elementBytes, powerOfTwoAtLeast(valueWidth));
  shape.lanes = std::min<int64_t>(
      powerOfTwoAtLeast(ceilDiv(std::max(keyWidth, valueWidth), shape.vector)), kWarpSize);
  shape.keyVectors = ceilDiv(keyWidth, shape.lanes * shape.vector);
  FUSER_VETO_UNLESS(shape.keyVectors <= kMostKeyVectors,
                    "the keys are too wide for a block to hold");
  const int64_t queries = flat.estimate(setOf(axes.queries));
  shape.queriesEach = std::min(powerOfTwoAtLeast(queries), kMostQueries);

  // One chunk saves a kernel. Of several there should be one for each multiprocessor.
  const int64_t length = flat.estimate(positions);
  shape.threadsY = std::clamp<int64_t>(powerOfTwoAtLeast(length), kWarpSize / shape.lanes,
                                       threads / shape.lanes);
  const int64_t most = timesWithin(
      kMostPositions * 2, shape.keyVectors + std::max<int64_t>(shape.queriesEach * 3 / 4, 1));
  shape.unroll = std::min(ceilDiv(length, shape.threadsY), powerOfTwoAtMost(most));
  shape.minimumBlocks = static_cast<int>(timesWithin(
      device.registersPerMultiprocessor, kThreadRegisters * shape.threadsY * shape.lanes));
  if (shape.unroll * shape.threadsY >= length) return shape;
  const int64_t others = flat.estimate(setOf(axes.batch)) * ceilDiv(queries, shape.queriesEach);
  while (shape.unroll > 1 && 16 * others * ceilDiv(length, shape.unroll * shape.threadsY) <
                                 15 * int64_t{device.multiprocessors})
    shape.unroll /= 2;
  shape.chunks =
      flat.source->sizes.extent(ceilDiv(flat.volume(positions), shape.unroll * shape.threadsY));
  return shape;
}

// Whether the logits take a reduction at their positions other than `scores`, as of the keys' norm.
bool reducesBesideScores(const FlatFusion& flat, const AttentionAxes& axes, int index, int scores) {
  std::vector<bool> needed(flat.values.size());
  needed[index] = true;
  for (int i = index; i >= 0; --i) {
    if (!needed[i] || i == scores) continue;
    if (flat.values[i].reduced != 0 && (flat.values[i].axes & setOf(axes.positions)) != 0)
      return true;
    for (const int operand : flat.values[i].operands) needed[operand] = true;
  }
  return false;
}

// The mma rounds the softmax's weights as PyTorch's kernels do, so the results must be as narrow.
std::optional<AttentionTiles> findTiles(const FlatFusion& flat, const AttentionAxes& axes) {
  const FlatValue& mean = flat.values[axes.mean];
  const std::vector<int> products = flat.contractions(Contraction::Product);
  if (products.size() != 1 || flat.values[products[0]].operands.size() != 2) return std::nullopt;
  const auto operand = [&](int i) { return flat.values[products[0]].operands[i]; };
  const auto has = [&](int i, const std::vector<int>& any) {
    return (flat.values[operand(i)].axes & setOf(any)) != 0;
  };
  const auto dtypeOf = [&](int value) {
    while (flat.values[value].op.kind == OpKind::Cast && flat.values[value].type == DType::Float)
      value = flat.values[value].operands[0];
    return flat.values[value].type.dtype;
  };
  const int keys = has(1, axes.positions) ? 1 : 0;
  const DType dtype = dtypeOf(operand(keys));
  const auto isNarrow = [&](const FlatStore& store) {
    return byteSize(flat.source->buffers[store.buffer].type) <= 2;
  };
  if ((dtype != DType::BFloat16 && dtype != DType::Half) || dtypeOf(mean.operands[1]) != dtype ||
      (mean.op.source != dtype && !std::ranges::all_of(flat.stores, isNarrow)) ||
      !has(keys, axes.positions) || has(keys, axes.queries) || has(1 - keys, axes.positions) ||
      reducesBesideScores(flat, axes, mean.operands[0], products[0]))
    return std::nullopt;
  const int64_t keyWidth = flat.estimate(setOf(axes.keyWidth));
  const int64_t valueWidth = flat.estimate(setOf(axes.valueWidth));
  if (std::min(keyWidth, valueWidth) < kNarrowestTile || keyWidth > kWidestTile)
    return std::nullopt;
  return AttentionTiles{
      .scores = products[0],
      .keys = keys,
      .dtype = dtype,
      .queriesEach = std::min(powerOfTwoAtLeast(flat.estimate(setOf(axes.queries))),
                              AttentionTiles::kMostQueries),
      .keyVectors = ceilDiv(keyWidth, AttentionTiles::kKeyWidth),
      .valueVectors = valueWidth > AttentionTiles::kValueWidth ? 2 : 1};
}

// A cluster reaches more multiprocessors, and further chunks are worth their kernel if it is not
// enough.
void spreadTiles(const FlatFusion& flat, const AttentionAxes& axes, const Device& device,
                 AttentionTiles& shape) {
  const int64_t loaded = 8 * shape.keyVectors + 16 * shape.valueVectors;  // registers
  const int64_t tiles = ceilDiv(flat.estimate(setOf(axes.positions)), AttentionTiles::kPositions);
  const int64_t groups = flat.estimate(setOf(axes.batch)) *
                         ceilDiv(flat.estimate(setOf(axes.queries)), shape.queriesEach) *
                         ceilDiv(flat.estimate(setOf(axes.valueWidth)),
                                 shape.valueVectors * AttentionTiles::kValueWidth);
  const int64_t registers = loaded < kLoadedRegisters ? kThreadRegisters : 2 * kThreadRegisters;
  const int64_t resident = device.registersPerMultiprocessor / (registers * kWarpSize);
  shape.unroll = std::min(tiles, timesWithin(kLoadedRegisters, loaded));
  const int64_t turns = ceilDiv(tiles, shape.unroll);
  const int64_t warps =
      std::min(powerOfTwoAtLeast(turns),
               powerOfTwoAtMost(timesWithin(resident * device.multiprocessors, groups)));
  const int64_t blocks = powerOfTwoAtMost(timesWithin(2 * int64_t{device.multiprocessors}, groups));
  shape.clusterBlocks = std::min({blocks, timesWithin(warps, kLeastWarps), kMostClusterBlocks,
                                  int64_t{device.blocksPerCluster}});
  shape.warps = std::min(warps / shape.clusterBlocks,
                         std::min<int64_t>(kThreads, device.threadsPerBlock) / kWarpSize);
  for (int64_t* each : {&shape.warps, &shape.clusterBlocks}) {
    while (*each > 1 && shape.softmaxTile().sharedBytes() > device.sharedBytesPerBlock / 2)
      *each /= 2;
  }
  const int64_t atOnce = shape.clusterBlocks * shape.warps;
  const int64_t chunks = std::min(warps / atOnce, ceilDiv(turns, atOnce));
  if (ceilDiv(turns, atOnce) - ceilDiv(turns, atOnce * chunks) > kStepsOfLaunch &&
      blocks > shape.clusterBlocks)
    shape.chunks = chunks * std::exchange(shape.clusterBlocks, 1);
  if (turns > atOnce) shape.unroll = 1;  // other warps hide the waits, and more steps are skipped
  shape.minimumBlocks = static_cast<int>(timesWithin(resident, shape.warps));
}

}  // namespace

std::optional<Proposal> proposeAttention(const FlatFusion& flat, const Device& device,
                                         SecondKernel /*second*/) {
  const std::vector<int> means = flat.contractions(Contraction::SoftmaxMean);
  if (means.empty()) return std::nullopt;
  FUSER_VETO_UNLESS(means.size() == 1, "each softmax that weights a sum needs a kernel of its own");
  const AttentionAxes axes = assignRoles(flat, means[0]);
  const int64_t elementBytes = largestElement(flat, axes);
  const auto offer = [&](const auto& shape) {
    const double launches = launchCost(device) * (shape.chunks == 1 ? 1 : 2);
    return Proposal{launches + static_cast<double>(Traffic(flat).bytes()),
                    [axes, shape, &device](const FlatFusion& taken) {
                      return scheduleAttention(taken, axes, shape, device);
                    },
                    /*isFinal=*/true};
  };
  std::optional<AttentionTiles> tiles = findTiles(flat, axes);
  if (!tiles) return offer(chooseChunks(flat, axes, elementBytes, device));
  spreadTiles(flat, axes, device, *tiles);
  return offer(*tiles);
}

}  // namespace fuser
