// A lane stands for a row in the weight, for a token in x, and for an element of the tile in the
// epilogue. So each of those three is copied with formulas of its own for the old axes, and the
// device functions of product.cuh take the sums from the first two to the third.
#include "scheduler/tools/product_tiles.h"

#include "flat/reindex.h"
#include "scheduler/tools/axis_loops.h"
#include "scheduler/tools/quantized_weights.h"

namespace fuser {
namespace {

// What one mma takes from a lane.
constexpr int64_t kFragmentRows = 2;
constexpr int64_t kFragmentRun = 4;
constexpr int64_t kFragmentLanes = 4;       // along K
constexpr int64_t kShortestScaledRun = 16;  // whose sums are fewer than its pairs of weights
// Bytes. Half as many blocks at once would leave no room for those of the next kernel.
constexpr int kBearableSpill = 16;

class TileRewriter {
 public:
  TileRewriter(const FlatFusion& old, const ProductAxes& axes, const ProductShape& shape)
      : old_(old),
        shape_(shape),
        tile_(std::make_shared<ProductTile>(shape.tile)),
        flat_{old.source} {
    const ProductTile& tile = shape.tile;
    const Expr tiles = ceilDiv(old.volume(setOf(axes.rows)), tile.tileRows() * shape.turns);
    block_ = addAxis(flat_, "block", old.volume(setOf(axes.batch)) * tiles * shape.tokenBlocks);
    thread_ = addAxis(flat_, "thread", tile.threads());
    turn_ = addAxis(flat_, "turn", shape.turns);
    const int64_t elements = int64_t{tile.tokens} * tile.tileRows();
    round_ = addAxis(flat_, "round", ceilDiv(elements, int64_t{tile.threads()}));
    step_ = addAxis(flat_, "step", shape.steps);
    unrolled_ = addAxis(flat_, "unrolled", shape.unroll);
    addRunAlongK(axes.k);
    rows_ = addRun(flat_, "row", old, axes.rows, tile.rows, kFragmentRows);
    slot_ = addAxis(flat_, "slot", tile.slots);

    const Expr across = thread_ / tile.lanes % tile.across();
    const Expr warpRun = (step_ * shape.unroll + unrolled_) * tile.warps + thread_ / kWarpSize;
    const Expr k = (warpRun * tile.lanes + thread_ % tile.lanes) * shape.run + run_.index;
    const Expr firstToken = block_ % shape.tokenBlocks * tile.tokens;
    const Expr firstRow = (turn_ * tiles + block_ / shape.tokenBlocks % tiles) * tile.tileRows();
    for (Reindexer* side : {&weights_, &tokens_, &epilogue_})
      side->place(axes.batch, block_ / shape.tokenBlocks / tiles);
    for (Reindexer* side : {&weights_, &tokens_}) {
      withinK_ = side->place(axes.k, k);
      side->intercept = [this, side](int value) { return beforeProduct(*side, value); };
    }
    weights_.place(axes.rows, firstRow + across * tile.rows + rows_.index);
    tokens_.place(axes.tokens,
                  firstToken + (tile.usesMma ? slot_ * tile.across() + across : slot_));

    const Expr position = round_ * tile.threads() + thread_;
    element_ = position % elements + turn_ % buffers() * tile.warps * elements;
    const Expr stores =
        both(less(position, elements),
             both(epilogue_.place(axes.rows, firstRow + position % tile.tileRows()),
                  epilogue_.place(axes.tokens, firstToken + position / tile.tileRows())));
    epilogue_.intercept = [this](int value) { return afterProduct(value); };
    for (const FlatStore& store : old.stores) epilogue_.store(store, stores);
    flat_.prune();
  }

  ScheduledKernel schedule() const {
    AxisLoops loops(flat_, "product");
    loops.add(block_, Parallel::BlockX);
    loops.add(thread_, Parallel::ThreadX);
    loops.add(turn_);
    const int inTurn = loops.depth();
    loops.add(step_);
    const int inStep = loops.depth();
    loops.add(unrolled_);
    const int inRun = loops.depth();
    loops.add(run_.high);
    const int inPiece = loops.depth();
    loops.add(rows_.high);
    loops.add(slot_);
    const int inFragment = loops.depth();
    loops.add(rows_.low);
    loops.add(run_.low);
    loops.add(round_);
    loops.apply();

    // All of a step's weights are asked for before anything waits, and so is what the epilogue
    // adds.
    const AxisSet ofRows = setOf(rows_.digits());
    for (const Access& access : accessesOf(flat_)) {
      if (access.isStore()) continue;
      if ((access.axes & ofRows) != 0 && isLookup(access)) {
        loops.moveTogether(access, inPiece);
        continue;
      }
      const bool isWeight = (access.axes & ofRows) != 0;
      const bool isEarly = isWeight || (access.axes & alongK()) == 0;
      const bool steps = (access.axes & flat_.axesOf(step_)) != 0;
      loops.moveTogether(access, !isEarly ? inRun : steps ? inStep : inTurn);
      Tensor& load = *loops.builder.tensorOf(access);
      load.staysPacked = !isEarly;
      load.isReadOnce = isWeight;
    }
    for (int i = 0; i < count(flat_.values); ++i) {
      if (!flat_.values[i].op.tile) continue;
      Tensor& tensor = *loops.builder.value(i);
      loops.keepAt(tensor, inTurn);
      if (tensor.contracts()) AxisLoops::takeAtOnce(tensor, inFragment);
    }
    ScheduledKernel kernel = loops.builder.finish(shape_.minimumBlocks);
    kernel.bearableSpill = kBearableSpill;
    return kernel;
  }

 private:
  int buffers() const { return shape_.turns > 1 ? 2 : 1; }
  AxisSet alongK() const { return flat_.axesOf(step_ + unrolled_ + run_.index); }

  // Whether each weight of a run has an index of its own, as into a codebook. What a step looks up
  // would not fit in registers, and its table stays in the cache.
  bool isLookup(const Access& load) const {
    return std::ranges::any_of(flat_.values[load.value].operands, [&](int index) {
      return (flat_.values[index].axes & setOf(run_.low)) != 0;
    });
  }

  // A fragment's elements come in pairs, which one mask cuts from a word if they lie 16 bits apart.
  void addRunAlongK(const std::vector<int>& k) {
    const int64_t apart = shape_.pairDistance;
    if (apart == 1) {
      run_ = addRun(flat_, "run", old_, k, shape_.run, kFragmentRun);
      return;
    }
    run_ = addRun(flat_, "run", old_, k, shape_.run, 2, {apart, 2 * apart});
    const auto digit = std::ranges::find(run_.high, apart,
                                         [&](int axis) { return flat_.stride(run_.index, axis); });
    run_.low.push_back(*digit);
    run_.high.erase(digit);
  }

  std::optional<int> beforeProduct(Reindexer& side, int index) {
    const FlatValue& old = old_.values[index];
    if (old.op.kind == OpKind::Reduce) {
      FlatValue value = side.draft(index);
      value.op.tile = tile_;
      value.op.condition = withinK_;
      value.reduced = alongK();
      return side.add(std::move(value));
    }
    return Dequantizer(old_, flat_, builder_, side).cast(index);
  }

  // Past the end of K.
  int zeroed(int value) {
    const Op& op = flat_.values[value].op;
    const bool isMasked = op.kind == OpKind::Read && both(op.condition, withinK_) == op.condition &&
                          hasZero(flat_.values[value].type.dtype);
    if (withinK_ == 1 || isMasked) return value;
    return builder_.math(Math::Where,
                         {builder_.truth(withinK_), value, builder_.constant(0.0, DType::Float)},
                         DType::Float);
  }

  int operand(Reindexer& side, const FlatValue& product, int position) {
    int index = product.operands[position];
    // An mma rounds its operands as it packs them.
    const FlatValue& last = old_.values[index];
    if (tile_->usesMma && last.op.kind == OpKind::Cast && last.type == product.op.source &&
        old_.values[last.operands[0]].type == DType::Float) {
      index = last.operands[0];
    }
    return zeroed(side.value(index));
  }

  // Whether a thread has one value of the scale for each run, as have the lanes that an mma adds it
  // to. Several slots would have as many sums to scale as there are weights.
  bool canScaleSums(int scale) const {
    if (tile_->slots > 1 || shape_.run < kShortestScaledRun ||
        (flat_.values[scale].axes & setOf(run_.digits())) != 0)
      return false;
    const Expr lane = Expr::index("lane", kFragmentLanes);
    const Expr thread =
        Expr::index("quad", tile_->threads() / kFragmentLanes) * kFragmentLanes + lane;
    const FlatStore store{scale};
    const std::vector<bool> needed = flat_.neededBy({&store, 1});
    for (int i = 0; i < count(needed); ++i) {
      for (const Expr& formula : {flat_.values[i].op.expr, flat_.values[i].op.condition}) {
        if (needed[i] && dependsOn(substitute(formula, {thread_}, {thread}), lane)) return false;
      }
    }
    return true;
  }

  Expr endsRun() const {
    Expr isLast = 1;
    for (const int axis : run_.high)
      isLast = both(isLast, lessEqual(flat_.extent(axis) - 1, flat_.axes[axis]));
    return isLast;
  }

  std::optional<int> afterProduct(int index) {
    const FlatValue& old = old_.values[index];
    if (old.op.kind != OpKind::Reduce) return std::nullopt;
    if (old.op.contraction == Contraction::None) return tokens_.value(index);
    const int weight = weightOperand(old_, old);
    FlatValue sums{.op = old.op,
                   .type = {DType::Float, Tuple::Fragment},
                   .reduced = alongK() | setOf(rows_.low),
                   .statement = old.statement};
    ProductTile tile = *tile_;
    tile.buffers = buffers();
    const auto paired = findPairedWeight(old_, old.operands[weight], old.op.source);
    const auto codes = tile.usesMma && paired ? Dequantizer(old_, flat_, builder_, weights_)
                                                    .paired(*paired, old.op.source, run_.low.back())
                                              : std::nullopt;
    if (codes) {
      sums.operands = {codes->value, operand(tokens_, old, 1 - weight)};
      tile.codesArePairs = codes->arePairs;
      for (const PairedWeight::Step& step : codes->steps) {
        tile.steps.push_back(step.math);
        for (const int value : step.operands) {
          const bool mayBeInfinite = flat_.values[value].type != DType::Int32 &&
                                     (flat_.values[value].axes & alongK()) != 0;
          sums.operands.push_back(step.math == Math::Mul || mayBeInfinite ? zeroed(value) : value);
        }
      }
      tile.scalesSums =
          paired->isNarrow && tile.steps.back() == Math::Mul && canScaleSums(sums.operands.back());
      if (tile.scalesSums) {
        tile.steps.pop_back();
        sums.operands.push_back(builder_.truth(endsRun()));
      }
    } else {
      sums.operands = {operand(weights_, old, weight), operand(tokens_, old, 1 - weight)};
    }
    sums.op.tile = std::make_shared<ProductTile>(std::move(tile));
    const int fragments = epilogue_.add(std::move(sums));
    flat_.values[fragments].axes =
        flat_.axesOf(block_ + thread_ + turn_ + slot_) | setOf(rows_.high);
    const int collected = epilogue_.add({.op = {.kind = OpKind::Collect, .expr = element_},
                                         .type = DType::Float,
                                         .operands = {fragments},
                                         .statement = old.statement});
    flat_.values[collected].axes = flat_.axesOf(block_ + thread_ + turn_ + round_);
    return collected;
  }

  const FlatFusion& old_;
  const ProductShape& shape_;
  const std::shared_ptr<const ProductTile> tile_;
  FlatFusion flat_;
  ValueBuilder builder_{flat_};
  Reindexer weights_{old_, flat_, builder_};
  Reindexer tokens_{old_, flat_, builder_};
  Reindexer epilogue_{old_, flat_, builder_};
  Expr block_, thread_, turn_, round_, step_, unrolled_, slot_;
  Run run_;
  Run rows_;
  Expr withinK_;
  Expr element_;  // of the tile, that a thread finishes
};

}  // namespace

int weightOperand(const FlatFusion& flat, const FlatValue& product) {
  const auto size = [&](int i) { return flat.estimate(flat.values[product.operands[i]].axes); };
  return size(0) > size(1) ? 0 : 1;
}

ScheduledKernel scheduleProducts(const FlatFusion& flat, const ProductAxes& axes,
                                 const ProductShape& shape) {
  return TileRewriter(flat, axes, shape).schedule();
}

}  // namespace fuser
