// A softmax that weights a sum, with whatever computes its logits: attention for a few queries.
//
// A block takes a chunk of the positions into its registers, with lanes along the width, and all
// the queries that share those keys and values. With several chunks, each stores its maximum, its
// sum and its weighted sum, and a second kernel combines them.
#include "flat/reindex.h"
#include "scheduler/tools/attention_chunks.h"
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

AttentionShape assignRoles(const FlatFusion& flat, int index) {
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

void chooseShape(const FlatFusion& flat, const Device& device, AttentionShape& shape) {
  const AxisSet positions = setOf(shape.positions);
  int64_t elementBytes = 2;
  for (const Access& access : accessesOf(flat)) {
    const auto isAdjacent = [&](int axis) { return flat.stride(access.address, axis) == 1; };
    const bool isKey = (access.axes & setOf(shape.keyWidth)) != 0;
    if ((access.axes & positions) == 0 || (!isKey && (access.axes & setOf(shape.valueWidth)) == 0))
      continue;
    FUSER_VETO_UNLESS(!isKey || std::ranges::none_of(shape.positions, isAdjacent),
                      "the keys are stored transposed");
    elementBytes =
        std::max<int64_t>(elementBytes, byteSize(flat.source->buffers[access.buffer].type));
  }
  const int64_t keyWidth = flat.estimate(setOf(shape.keyWidth));
  const int64_t valueWidth = flat.estimate(setOf(shape.valueWidth));
  const int64_t threads = std::min<int64_t>(kThreads, device.threadsPerBlock);
  shape.vector = std::min(kVectorBytes / elementBytes, powerOfTwoAtLeast(valueWidth));
  shape.lanes = std::min<int64_t>(
      powerOfTwoAtLeast(ceilDiv(std::max(keyWidth, valueWidth), shape.vector)), kWarpSize);
  shape.keyVectors = ceilDiv(keyWidth, shape.lanes * shape.vector);
  FUSER_VETO_UNLESS(shape.keyVectors <= kMostKeyVectors,
                    "the keys are too wide for a block to hold");
  const int64_t queries = flat.estimate(setOf(shape.queries));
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
  if (shape.unroll * shape.threadsY >= length) return;
  const int64_t others = flat.estimate(setOf(shape.batch)) * ceilDiv(queries, shape.queriesEach);
  while (shape.unroll > 1 && 16 * others * ceilDiv(length, shape.unroll * shape.threadsY) <
                                 15 * int64_t{device.multiprocessors})
    shape.unroll /= 2;
  shape.chunks =
      flat.source->sizes.extent(ceilDiv(flat.volume(positions), shape.unroll * shape.threadsY));
}

}  // namespace

std::optional<Proposal> proposeAttention(const FlatFusion& flat, const Device& device,
                                         SecondKernel /*second*/) {
  const std::vector<int> means = flat.contractions(Contraction::SoftmaxMean);
  if (means.empty()) return std::nullopt;
  FUSER_VETO_UNLESS(means.size() == 1, "each softmax that weights a sum needs a kernel of its own");
  AttentionShape shape = assignRoles(flat, means[0]);
  chooseShape(flat, device, shape);
  const double launches = launchCost(device) * (shape.chunks == 1 ? 1 : 2);
  return Proposal{
      launches + static_cast<double>(Traffic(flat).bytes()),
      [shape, &device](const FlatFusion& taken) { return scheduleAttention(taken, shape, device); },
      /*isFinal=*/true};
}

}  // namespace fuser
