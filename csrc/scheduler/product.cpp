// Products of a large weight and a few tokens, with whatever computes their operands and follows
// them. Their time is that of reading the weight once.
//
// A block takes a tile of the weight's rows at a time, and all its warps lie along K. It asks for
// the whole tile at once if that fits its registers. A norm of x must then be redone by each block,
// from the registers that hold x.
#include "flat/reindex.h"
#include "scheduler/tools/product_tiles.h"
#include "scheduler/tools/quantized_weights.h"
#include "scheduler/tools/traffic.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int64_t kMostWarps = 8;
constexpr int64_t kThreadRegisters = 128;  // so two such blocks fill a multiprocessor
constexpr int64_t kDataRegisters = 104;    // of those, for the weights, the tokens and the sums
constexpr int64_t kWeightRegisters = 64;
constexpr int64_t kSumRegisters = 32;
constexpr int64_t kHeldRegisters = 32;  // for x, and for the weights, in a block of several tiles
constexpr int64_t kMostWeights = 256;   // elements in a thread at once
constexpr int64_t kMostLoads = 16;
constexpr int64_t kMostRows = 16;
constexpr int64_t kMostTurns = 8;  // or the slowest multiprocessor would keep the others waiting
constexpr int64_t kMostSlots = 8;
constexpr int64_t kLongestRun = 32;
constexpr int64_t kMostPacked = 8;        // weights in one element of memory
constexpr int64_t kLeastWeightShare = 2;  // times the bytes of x, in a tile
constexpr int kMostProducts = 4;
constexpr int64_t kLeastWeights = 512;  // the other schedulers take several smaller ones a block
constexpr int64_t kLineLanes = 8;       // that read one whole line of the cache

class ProductPlanner {
 public:
  ProductPlanner(const FlatFusion& flat, std::vector<int> products, const Device& device)
      : flat_(flat), products_(std::move(products)), device_(device) {}

  std::optional<Proposal> plan() {
    const FlatValue& first = flat_.values[products_[0]];
    const std::optional<Access> weight = weightLoad(first);
    if (!weight) return std::nullopt;
    assignRoles(first, *weight);
    if (rows_ * k_ < kLeastWeights) return std::nullopt;
    requireOneKind(*weight);
    chooseShape(first, *weight);
    // Only partial results can spread a few long rows over the GPU.
    const bool isLong = static_cast<double>(weight->bytes) > launchCost(device_) / 2;
    if (isLong && 8 * blocks() < device_.multiprocessors) return std::nullopt;
    FUSER_VETO_UNLESS(!hasNorm_ || shape_.steps == 1,
                      "a block cannot hold all that it would normalize");
    return Proposal{cost(),
                    [axes = axes_, shape = shape_](const FlatFusion& taken) {
                      return alone(scheduleProducts(taken, axes, shape));
                    },
                    /*isFinal=*/true, shape_.tile.threads()};
  }

 private:
  std::vector<bool> neededBy(int value) const {
    const FlatStore store{value};
    return flat_.neededBy({&store, 1});
  }

  // The largest of the loads that the weight is computed from.
  std::optional<Access> weightLoad(const FlatValue& product) const {
    const std::vector<bool> needed = neededBy(product.operands[weightOperand(flat_, product)]);
    std::optional<Access> largest;
    for (const Access& access : accesses_) {
      if (!access.isStore() && needed[access.value] && (!largest || access.bytes > largest->bytes))
        largest = access;
    }
    return largest;
  }

  bool runsAlongRows(const Access& load) const {
    return std::ranges::any_of(axes_.rows,
                               [&](int axis) { return flat_.stride(load.address, axis) == 1; });
  }

  // An axis along which the weights share an element of memory, as two of 4 bits do a byte, goes
  // innermost. `packed` becomes the product of their extents.
  std::vector<int> withPackedInnermost(AxisSet set, const Access& load, int64_t& packed) const {
    std::vector<int> axes = members(set);
    std::ranges::stable_partition(axes, [&](int axis) {
      const Expr extent = flat_.extent(axis);
      const bool isPacked = extent.isConstant() && kMostPacked / packed % extent.constant() == 0 &&
                            (flat_.stride(load.address, axis) == 0 ||
                             dependsOn(flat_.values[load.value].op.condition, flat_.axes[axis]));
      if (isPacked) packed *= extent.constant();
      return !isPacked;
    });
    return axes;
  }

  std::pair<AxisSet, AxisSet> operandAxes(const FlatValue& product) const {
    const int weight = weightOperand(flat_, product);
    return {flat_.values[product.operands[weight]].axes & ~product.reduced,
            flat_.values[product.operands[1 - weight]].axes & ~product.reduced};
  }

  void assignRoles(const FlatValue& product, const Access& load) {
    const auto [ofWeight, ofTokens] = operandAxes(product);
    kept_ = flat_.allAxes() & ~flat_.reducedAxes();
    axes_ = {.batch = members(ofWeight & ofTokens),
             .tokens = members(ofTokens & ~ofWeight),
             .rows = withPackedInnermost(kept_ & ~ofTokens, load, packedRows_),
             .k = withPackedInnermost(product.reduced, load, packedK_)};
    tokens_ = flat_.estimate(setOf(axes_.tokens));
    rows_ = flat_.estimate(setOf(axes_.rows));
    k_ = flat_.estimate(product.reduced);
  }

  void requireOneKind(const Access& load) {
    const FlatValue& first = flat_.values[products_[0]];
    FUSER_VETO_UNLESS(count(products_) <= kMostProducts, "one kernel would have too many products");
    for (const int index : products_) {
      const FlatValue& product = flat_.values[index];
      const std::optional<Access> own = weightLoad(product);
      FUSER_VETO_UNLESS(product.reduced == first.reduced && product.op.source == first.op.source &&
                            operandAxes(product) == operandAxes(first) && own &&
                            runsAlongRows(*own) == runsAlongRows(load),
                        "the products have unlike shapes");
    }
    FUSER_VETO_UNLESS(!flat_.has(OpKind::Scan) && !flat_.has(OpKind::Sort),
                      "a product's kernel cannot scan or sort");
    const std::vector<bool> follows =
        flat_.computedFrom([&](int i) { return contains(products_, i); });
    std::vector<bool> inEpilogue(flat_.values.size());
    for (const FlatStore& store : flat_.stores) {
      FUSER_VETO_UNLESS(store.axes == kept_ && follows[store.value],
                        "only the product's elements have a thread to store them");
      for (const int operand : store.operands()) inEpilogue[operand] = true;
    }
    for (int i = count(flat_.values) - 1; i >= 0; --i) {
      const FlatValue& value = flat_.values[i];
      const bool reduces = value.op.kind == OpKind::Reduce;
      for (const int operand : value.operands) {
        FUSER_VETO_UNLESS(!reduces || !follows[operand],
                          "every block would need all of a product's result");
        if (!reduces && inEpilogue[i]) inEpilogue[operand] = true;
      }
      if (!reduces || contains(products_, i)) continue;
      hasNorm_ = true;
      FUSER_VETO_UNLESS(!inEpilogue[i] || (value.axes & ~setOf(axes_.batch)) == 0,
                        "other threads than the epilogue's have the reduction's result");
    }
  }

  int64_t blocks() const {
    return flat_.estimate(setOf(axes_.batch)) * ceilDiv(rows_, shape_.tile.tileRows()) *
           ceilDiv(tokens_, shape_.tile.tokens);
  }
  bool fillsDevice() const {
    // With several slots of x a thread has few loads in flight, so it takes two blocks.
    const int64_t each = shape_.tile.usesMma && tokens_ > kWarpSize / kLineLanes ? 2 : 1;
    return 16 * blocks() >= 15 * each * device_.multiprocessors;
  }

  int64_t sumRegisters() const {
    return int64_t{count(products_)} * shape_.tile.rows * shape_.tile.slots *
           (shape_.tile.usesMma ? 2 : 1);
  }
  // They pass through shared memory.
  int64_t mostSumRegisters() const {
    return std::min<int64_t>(2 * kSumRegisters,
                             device_.sharedBytesPerBlock / (8 * kWarpSize * mostWarps()));
  }
  int64_t mostWarps() const {
    return std::min<int64_t>(kMostWarps, device_.threadsPerBlock / kWarpSize);
  }

  int64_t weightRegisters(int64_t unroll) const {
    return count(products_) * shape_.tile.rows * shape_.run * unroll * weightBytes_ /
           (4 * packedK_ * packedRows_);
  }

  bool fitsRegisters(int64_t unroll) const {
    const int64_t weights = count(products_) * shape_.tile.rows * shape_.run * unroll;
    const int64_t loaded = weightRegisters(unroll);
    // A norm holds all of x, and as much of its own weight.
    const int64_t runs = hasNorm_ ? (shape_.tile.slots + 1) * unroll
                                  : shape_.tile.slots * std::min<int64_t>(unroll, 2);
    const int64_t tokens = runs * shape_.run * tokenBytes_ / 4;
    // ptxas loads x far ahead, and copies the weights for each mma, so several slots need more
    // room.
    const bool isCrowded = shape_.tile.usesMma && shape_.tile.slots > 1;
    if (isCrowded &&
        (2 * loaded > kWeightRegisters || 2 * (tokens + sumRegisters()) > kDataRegisters))
      return false;
    // With a norm there is one step, so each product is done before the next starts.
    const int64_t sums = sumRegisters() / (hasNorm_ && !isCrowded ? count(products_) : 1);
    return weights <= kMostWeights && weights <= kMostLoads * loadElements_ &&
           loaded <= kWeightRegisters && loaded + tokens + sums <= kDataRegisters;
  }

  void chooseSlots() {
    ProductTile& tile = shape_.tile;
    const int64_t each = tile.usesMma ? tile.across() : 1;
    tile.slots = static_cast<int>(std::min(ceilDiv(tokens_, each), kMostSlots));
    while (tile.slots > 1 && sumRegisters() > mostSumRegisters()) tile.slots = (tile.slots + 1) / 2;
    tile.tokens = static_cast<int>(std::min(tile.slots * each, tokens_));
  }

  // Returns the runs that each thread takes.
  int64_t chooseWarps() {
    const int64_t warpRuns = ceilDiv(k_, shape_.run * shape_.tile.lanes);
    const int64_t runs = ceilDiv(warpRuns, mostWarps());
    shape_.tile.warps = static_cast<int>(ceilDiv(warpRuns, runs));
    return runs;
  }

  // For weight[N, K]: a vector lies along K, and a thread takes as many rows as it can hold.
  int64_t shapeAlongK() {
    ProductTile& tile = shape_.tile;
    shape_.run = std::clamp<int64_t>(kVectorBytes / weightBytes_ * packedK_, 4, kLongestRun);
    while (shape_.run > 4 && 4 * shape_.run > k_) shape_.run /= 2;
    tile.lanes = static_cast<int>(std::clamp<int64_t>(powerOfTwoAtLeast(ceilDiv(k_, shape_.run)), 4,
                                                      tile.usesMma ? kLineLanes : kWarpSize));
    // The fewer lanes hold the same elements of x, the less often those are normalized and packed.
    // That is worth shorter loads, if they have many weights.
    while (tile.usesMma && 2 * tile.lanes * tokens_ <= kWarpSize) {
      if (2 * tile.lanes * shape_.run * mostWarps() > k_) {
        if (shape_.run < kLongestRun) break;
        shape_.run /= 2;
      }
      tile.lanes *= 2;
    }
    tile.rows = 2;
    chooseSlots();
    // Half a line for each row is slower to load, but it halves what a thread holds of many tokens.
    if (tile.usesMma && tile.slots > 2) {
      const ProductTile whole = tile;
      tile.lanes = 4;
      chooseSlots();
      if (!fillsDevice()) tile = whole;
    }
    while (shape_.run > 8 && shape_.run * tile.slots > 2 * kLongestRun) shape_.run /= 2;
    loadElements_ = shape_.run * packedRows_;
    const int64_t runs = chooseWarps();
    // Each block reads all of x, so its tile should have several times the bytes.
    const auto isTooTall = [&] {
      const int64_t enough = timesWithin(kMostLoads / 2, int64_t{count(products_)} * tile.rows);
      const bool outweighsTokens = count(products_) * tile.tileRows() * weightBytes_ >
                                   kLeastWeightShare * tile.tokens * tokenBytes_ * packedK_;
      return !fillsDevice() || sumRegisters() > std::min(kSumRegisters, mostSumRegisters()) ||
             !fitsRegisters(outweighsTokens || hasNorm_ ? runs : std::min(runs, enough));
    };
    for (tile.rows = kMostRows; tile.rows > 2 && isTooTall();) tile.rows /= 2;
    return runs;
  }

  // For weight[K, N]: a vector lies along the rows, and the tile narrows down to one sector.
  int64_t shapeAlongRows() {
    ProductTile& tile = shape_.tile;
    shape_.run = std::max<int64_t>(packedK_, 4);
    tile.rows =
        static_cast<int>(std::clamp<int64_t>(kVectorBytes / weightBytes_ * packedRows_, 2, 8));
    tile.slots = 1;
    while (tile.rows > 2 && sumRegisters() > std::min(kSumRegisters, mostSumRegisters()))
      tile.rows /= 2;
    loadElements_ = tile.rows * packedK_;
    for (tile.lanes = 4;; tile.lanes *= 2) {
      chooseSlots();
      const int64_t runs = chooseWarps();
      if ((fillsDevice() && (!hasNorm_ || fitsRegisters(runs))) || tile.lanes == kWarpSize / 2)
        return runs;
    }
  }

  void chooseShape(const FlatValue& product, const Access& load) {
    weightBytes_ = byteSize(flat_.source->buffers[load.buffer].type);
    tokenBytes_ = byteSize(product.op.source);
    // For one token FMA holds less of x, unless rounding a weight that is computed would cost more.
    const bool isLoaded = product.operands[weightOperand(flat_, product)] == load.value;
    shape_.tile.usesMma = tokenBytes_ == 2 && (tokens_ > 1 || !isLoaded);
    const int64_t runs = runsAlongRows(load) ? shapeAlongRows() : shapeAlongK();
    int64_t unroll = std::min(runs, kMostLoads);
    while (unroll > 1 && !fitsRegisters(unroll)) --unroll;
    shape_.unroll = ceilDiv(runs, ceilDiv(runs, unroll));
    const ProductTile& tile = shape_.tile;
    if (shape_.unroll < runs) {
      shape_.steps = ceilDiv(flat_.volume(product.reduced),
                             shape_.run * shape_.unroll * tile.lanes * tile.warps);
    }
    if (tile.tokens < tokens_)
      shape_.tokenBlocks = ceilDiv(flat_.volume(setOf(axes_.tokens)), tile.tokens);
    shape_.minimumBlocks = static_cast<int>(
        timesWithin(device_.registersPerMultiprocessor, kThreadRegisters * tile.threads()));
    const int64_t apart = 2 * packedK_ / weightBytes_;
    const bool shareWord = !runsAlongRows(load) || apart < packedK_;
    if (tile.usesMma && shareWord && apart > 1 && 2 * apart <= shape_.run &&
        findPairedWeight(flat_, product.operands[weightOperand(flat_, product)], product.op.source))
      shape_.pairDistance = apart;
    if (!runsAlongRows(load)) chooseTurns(runs);
  }

  // A block that can hold all of x takes several tiles, so that x is loaded and normalized once. A
  // larger tile outweighs that work, unless its weights are so narrow that x is long beside them.
  void chooseTurns(int64_t runs) {
    const int64_t held = shape_.tile.slots * runs * shape_.run * tokenBytes_ / 4;
    if (shape_.steps != 1 || !axes_.batch.empty() || shape_.tokenBlocks != 1 ||
        held > kHeldRegisters || (weightRegisters(runs) > kHeldRegisters && weightBytes_ > 1))
      return;
    const int64_t all = ceilDiv(blocks(), int64_t{device_.multiprocessors} * shape_.minimumBlocks);
    shape_.turns = ceilDiv(all, ceilDiv(all, kMostTurns));
  }

  double cost() const {
    const AxisSet alongK = setOf(axes_.k);
    const AxisSet ofRows = setOf(axes_.rows);
    const auto tokenBlocks = static_cast<double>(ceilDiv(tokens_, shape_.tile.tokens));
    // Two products that read the same weight each take their time.
    double bytes = 0;
    for (const Access& access : accesses_) {
      const bool isWeight = (access.axes & alongK) != 0 && (access.axes & ofRows) != 0;
      const double share =
          access.isMasked && isWeight && packedK_ > 1 ? 1.0 / static_cast<double>(packedK_) : 1;
      bytes += static_cast<double>(access.bytes) * share * (isWeight ? tokenBlocks : 1);
    }
    double ofWeights = 0;
    double ofTokens = 0;  // that each block does again, while its weights wait
    for (const FlatValue& value : flat_.values) {
      if ((value.axes & alongK) == 0 || value.op.kind == OpKind::Read) continue;
      const double each = value.op.kind == OpKind::Math ? info(value.op.math).cost : 1;
      if ((value.axes & ofRows) != 0) {
        ofWeights += each * static_cast<double>(flat_.estimate(value.axes)) * tokenBlocks;
      } else {
        const int64_t launched = blocks() / shape_.turns;
        ofTokens += each * static_cast<double>(launched * shape_.tile.tokens * k_);
      }
    }
    return launchCost(device_) + std::max(bytes, arithmeticCost(ofWeights + ofTokens)) +
           arithmeticCost(ofTokens) / 4;
  }

  const FlatFusion& flat_;
  const std::vector<int> products_;
  const Device& device_;
  const std::vector<Access> accesses_ = accessesOf(flat_);
  ProductAxes axes_;
  AxisSet kept_ = 0;
  int64_t tokens_ = 1;
  int64_t rows_ = 1;
  int64_t k_ = 1;
  int64_t packedK_ = 1;
  int64_t packedRows_ = 1;
  int64_t weightBytes_ = 1;  // of an element in memory
  int64_t tokenBytes_ = 1;
  int64_t loadElements_ = 1;  // the weights that one load brings
  bool hasNorm_ = false;
  ProductShape shape_;
};

}  // namespace

std::optional<Proposal> proposeProduct(const FlatFusion& flat, const Device& device,
                                       SecondKernel /*second*/) {
  std::vector<int> products = flat.contractions(Contraction::Product);
  if (products.empty() || flat.values[products[0]].operands.size() != 2) return std::nullopt;
  return ProductPlanner(flat, std::move(products), device).plan();
}

}  // namespace fuser
