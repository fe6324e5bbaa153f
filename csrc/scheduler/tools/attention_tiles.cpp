// A lane stands for one position in the keys and for others in the values, and for one query in the
// logits and for another in the result. So each of those four is copied with formulas of its own.
#include "scheduler/tools/attention_tiles.h"

#include "scheduler/tools/axis_loops.h"

namespace fuser {
namespace {

constexpr int64_t kLanesX = 4;
constexpr int64_t kLanesY = 8;
constexpr int64_t kFragmentRun = 4;

class TileRewriter : AttentionRewriter {
 public:
  TileRewriter(const FlatFusion& old, const AttentionAxes& axes, const AttentionTiles& shape)
      : AttentionRewriter(old, axes), shape_(shape) {
    const int64_t width = shape.valueVectors * AttentionTiles::kValueWidth;
    const Expr queryBlocks = ceilDiv(old.volume(setOf(axes.queries)), shape.queriesEach);
    const Expr widthBlocks = ceilDiv(old.volume(setOf(axes.valueWidth)), width);
    addAxes(old.volume(setOf(axes.batch)) * shape.chunks * queryBlocks * widthBlocks);
    const Expr outer = block_ / widthBlocks / queryBlocks;
    const Expr firstQuery = block_ / widthBlocks % queryBlocks * shape.queriesEach;
    const Expr firstColumn = block_ % widthBlocks * width;
    for (Reindexer* side : {&logits_, &keys_, &values_, &result_})
      side->place(axes.batch, outer / shape.chunks);
    chunk_ = {shape.chunks, outer % shape.chunks};
    placeOperands(firstQuery, firstColumn);
    placeResult(firstQuery, firstColumn);
  }

  ScheduledKernels schedule(const Device& device) {
    const AxisSet queries = setOf(anyQuery_.digits());
    wantsKey_ = toAnyQuery(isVisible(keys_, withinKeys_), queries);
    wantsValue_ = toAnyQuery(isVisible(values_, withinValues_), queries);
    const int visible = isVisible(logits_, withinLogits_);
    const int logits = hiddenUnless(visible, logits_.value(mean_.operands[0]));
    const int values = maskedValues(values_, wantsValue_, withinValues_);
    const int softmax = addTile(
        shape_.softmaxTile(), {logits, values},
        flat_.axesOf(step_ + unrolled_ + half_ + odd_ + valueVector_) | setOf(value_.digits()), 0);
    const int collected = builder_.add({.op = {.kind = OpKind::Collect, .expr = element_},
                                        .type = {DType::Float, Tuple::Fragment},
                                        .operands = {softmax}});
    flat_.values[collected].axes = threads() | flat_.axesOf(round_);
    return finish(result_, {field(collected, 0), field(collected, 1), field(collected, 2)}, chunk_,
                  device);
  }

 private:
  // Of the result, in each block.
  int64_t elements() const {
    return shape_.queriesEach * shape_.valueVectors * AttentionTiles::kValueWidth /
           shape_.clusterBlocks;
  }
  AxisSet threads() const { return flat_.axesOf(block_ + rank_ + row_ + lane_); }

  void addAxes(const Expr& blocks) {
    const int64_t warps = shape_.chunks * shape_.clusterBlocks * shape_.warps;
    block_ = addAxis(flat_, "block", blocks);
    rank_ = addAxis(flat_, "rank", shape_.clusterBlocks);
    row_ = addAxis(flat_, "row", shape_.warps * kLanesY);
    lane_ = addAxis(flat_, "lane", kLanesX);
    round_ = addAxis(flat_, "round", ceilDiv(elements(), shape_.warps * kWarpSize));
    step_ = addAxis(flat_, "step",
                    ceilDiv(old_.volume(setOf(axes_.positions)),
                            warps * shape_.unroll * AttentionTiles::kPositions));
    unrolled_ = addAxis(flat_, "unrolled", shape_.unroll);
    half_ = addAxis(flat_, "half", 2);
    odd_ = addAxis(flat_, "odd", 2);
    anyQuery_ = addRun(flat_, "query", old_, axes_.queries, shape_.queriesEach);
    keyVector_ = addAxis(flat_, "keyVector", shape_.keyVectors);
    key_ = addRun(flat_, "key", old_, axes_.keyWidth, AttentionTiles::kVector, kFragmentRun);
    valueVector_ = addAxis(flat_, "valueVector", shape_.valueVectors);
    value_ = addRun(flat_, "value", old_, axes_.valueWidth, AttentionTiles::kVector);
  }

  void placeOperands(const Expr& firstQuery, const Expr& firstColumn) {
    const Expr g = row_ % kLanesY;
    const Expr turn = (step_ * shape_.unroll + unrolled_) * shape_.chunks + chunk_.index;
    const Expr warp = (turn * shape_.clusterBlocks + rank_) * shape_.warps + row_ / kLanesY;
    const Expr first = warp * AttentionTiles::kPositions + half_ * kLanesY;
    const Expr own = first + 2 * lane_ + odd_;
    withinKeys_ = keys_.place(axes_.positions, first + g);
    withinValues_ = values_.place(axes_.positions, own);
    withinLogits_ =
        both(logits_.place(axes_.positions, own), logits_.place(axes_.queries, firstQuery + g));
    for (Reindexer* side : {&keys_, &values_})
      side->place(axes_.queries, firstQuery + anyQuery_.index);
    for (Reindexer* side : {&keys_, &logits_}) {
      withinWidth_ = side->place(
          axes_.keyWidth, (keyVector_ * kLanesX + lane_) * AttentionTiles::kVector + key_.index);
    }
    values_.place(
        axes_.valueWidth,
        firstColumn + (valueVector_ * kLanesY + g) * AttentionTiles::kVector + value_.index);
    logits_.intercept = [this](int value) {
      return value == shape_.scores ? scores() : reducedAlongWidth(logits_, value);
    };
    keys_.intercept = [this](int value) {
      const std::optional<int> loaded = loadIf(keys_, value, wantsKey_);
      return loaded ? loaded : reducedAlongWidth(keys_, value);
    };
    values_.intercept = [this](int value) { return loadIf(values_, value, wantsValue_); };
  }

  // In the order that `collect` has them.
  void placeResult(const Expr& firstQuery, const Expr& firstColumn) {
    const int64_t share = kLanesY / shape_.clusterBlocks;
    const Expr position = (round_ * shape_.warps * kLanesY + row_) * kLanesX + lane_;
    element_ = position % elements();
    const Expr g = rank_ * share + element_ / shape_.queriesEach % share;
    const Expr own = element_ / shape_.queriesEach / share;
    const Expr column = firstColumn + own % AttentionTiles::kVector +
                        (own / AttentionTiles::kVector * kLanesY + g) * AttentionTiles::kVector;
    const Expr hasQuery =
        both(less(position, elements()),
             result_.place(axes_.queries, firstQuery + element_ % shape_.queriesEach));
    chunk_.isWithinResult = both(hasQuery, result_.place(axes_.valueWidth, column));
    chunk_.storesTotals = both(hasQuery, less(column, 1));
  }

  // A norm of a query or a key.
  std::optional<int> reducedAlongWidth(Reindexer& side, int index) {
    if (old_.values[index].op.kind != OpKind::Reduce) return std::nullopt;
    FlatValue value = side.draft(index);
    value.op.condition = withinWidth_;
    value.reduced = flat_.axesOf(keyVector_ + lane_ + key_.index);
    return side.add(std::move(value));
  }

  int scoresOperand(Reindexer& side, int index) {
    // Widening a 16-bit float would hide that it is exact.
    while (old_.values[index].op.kind == OpKind::Cast && old_.values[index].type == DType::Float &&
           computeType(old_.values[old_.values[index].operands[0]].type.dtype) == DType::Float)
      index = old_.values[index].operands[0];
    const int value = side.value(index);
    if (withinWidth_ == 1) return value;
    return builder_.math(Math::Where, {builder_.truth(withinWidth_), value, constant(0)},
                         DType::Float);
  }

  int scores() {
    const FlatValue& old = old_.values[shape_.scores];
    const std::vector<int> operands = {scoresOperand(logits_, old.operands[1 - shape_.keys]),
                                       scoresOperand(keys_, old.operands[shape_.keys])};
    builder_.statement = old.statement;
    const int sums =
        addTile({.role = ProductTile::Role::Scores, .lanes = kLanesX}, operands,
                flat_.axesOf(keyVector_ + key_.index), flat_.axesOf(step_ + unrolled_ + half_));
    return math(Math::Where, {builder_.truth(less(odd_, 1)), field(sums, 0), field(sums, 1)});
  }

  int addTile(const ProductTile& tile, std::vector<int> operands, AxisSet reduced, AxisSet kept) {
    const int sums = builder_.add({.op = {.kind = OpKind::Reduce,
                                          .contraction = Contraction::Product,
                                          .tile = std::make_shared<ProductTile>(tile),
                                          .source = shape_.dtype},
                                   .type = {DType::Float, Tuple::Fragment},
                                   .operands = std::move(operands),
                                   .reduced = reduced});
    flat_.values[sums].axes = threads() | kept;
    return sums;
  }

  int field(int fragment, int position) {
    return builder_.add({.op = {.kind = OpKind::Field, .position = position},
                         .type = DType::Float,
                         .operands = {fragment}});
  }

  ScheduledKernel scheduleLoops() override {
    AxisLoops loops(flat_, "attention");
    loops.add(block_, Parallel::BlockX);
    loops.add(rank_, Parallel::Cluster);
    loops.add(row_, Parallel::ThreadY);
    const int inThread = loops.depth();
    loops.add(step_);
    loops.add(lane_, Parallel::ThreadX);  // after the step, in which a key's norm reduces it
    const int inStep = loops.depth();
    loops.add(unrolled_);
    const int inTile = loops.depth();
    loops.add(half_);
    loops.add(odd_);
    loops.add(anyQuery_.digits());
    loops.add(keyVector_);
    loops.add(key_.high);
    const int inFragment = loops.depth();
    loops.add(key_.low);
    loops.add(valueVector_);
    loops.add(value_.digits());
    loops.add(round_);
    loops.apply();

    // All of a step's keys and values are asked for before anything waits.
    const AxisSet ofWidth = setOf(key_.digits()) | setOf(value_.digits());
    for (const Access& access : accessesOf(flat_)) {
      if (access.isStore()) continue;
      const bool steps = (access.axes & flat_.axesOf(step_ + half_)) != 0;
      loops.moveTogether(access, inStep);
      if (!steps) loops.keepAt(*loops.builder.tensorOf(access), inThread);
      loops.builder.tensorOf(access)->isReadOnce = steps && (access.axes & ofWidth) != 0;
    }
    for (int i = 0; i < count(flat_.values); ++i) {
      const auto& tile = flat_.values[i].op.tile;
      if (!tile) continue;
      const bool isSoftmax = tile->role == ProductTile::Role::Softmax;
      loops.keepAt(*loops.builder.value(i), isSoftmax ? inThread : inTile);
      AxisLoops::takeAtOnce(*loops.builder.value(i), isSoftmax ? inTile : inFragment);
    }
    return loops.builder.finish(shape_.minimumBlocks);
  }

  const AttentionTiles& shape_;
  Reindexer logits_{old_, flat_, builder_};
  Reindexer keys_{old_, flat_, builder_};
  Reindexer values_{old_, flat_, builder_};
  Reindexer result_{old_, flat_, builder_};
  Expr block_, rank_, row_, lane_, round_, step_, unrolled_, half_, odd_, keyVector_, valueVector_;
  Run anyQuery_, key_, value_;
  Expr withinLogits_, withinKeys_, withinValues_, withinWidth_;
  Expr element_;  // of the block's share, that a thread finishes
  Chunk chunk_;
  int wantsKey_ = -1;  // whether some query of the block sees the position
  int wantsValue_ = -1;
};

}  // namespace

ProductTile AttentionTiles::softmaxTile() const {
  return {.role = ProductTile::Role::Softmax,
          .lanes = kLanesX,
          .warps = static_cast<int>(warps),
          .rows = static_cast<int>(valueVectors * kVector),
          .tokens = static_cast<int>(queriesEach),
          .clusterBlocks = static_cast<int>(clusterBlocks)};
}

ScheduledKernels scheduleAttention(const FlatFusion& flat, const AttentionAxes& axes,
                                   const AttentionTiles& shape, const Device& device) {
  return TileRewriter(flat, axes, shape).schedule(device);
}

}  // namespace fuser
