#include "scheduler/tools/attention_chunks.h"

#include "scheduler/tools/axis_loops.h"

namespace fuser {
namespace {

class ChunkRewriter : AttentionRewriter {
 public:
  ChunkRewriter(const FlatFusion& old, const AttentionAxes& axes, const AttentionChunks& shape)
      : AttentionRewriter(old, axes), shape_(shape) {
    const int64_t width = shape.lanes * shape.vector;
    const Expr queryBlocks = ceilDiv(old.volume(setOf(axes.queries)), shape.queriesEach);
    const Expr widthBlocks = ceilDiv(old.volume(setOf(axes.valueWidth)), width);
    block_ = addAxis(flat_, "block",
                     old.volume(setOf(axes.batch)) * shape.chunks * queryBlocks * widthBlocks);
    row_ = addAxis(flat_, "row", shape.threadsY);
    lane_ = addAxis(flat_, "lane", shape.lanes);
    unrolled_ = addAxis(flat_, "unrolled", shape.unroll);
    query_ = addRun(flat_, "query", old, axes.queries, shape.queriesEach);
    keyVector_ = addAxis(flat_, "keyVector", shape.keyVectors);
    key_ = addRun(flat_, "key", old, axes.keyWidth, axes.keyWidth.empty() ? 1 : shape.vector);
    value_ = addRun(flat_, "value", old, axes.valueWidth, shape.vector);

    const Expr outer = block_ / widthBlocks / queryBlocks;
    chunk_ = outer % shape.chunks;
    copies_.place(axes.batch, outer / shape.chunks);
    withinPositions_ =
        copies_.place(axes.positions, (chunk_ * shape.unroll + unrolled_) * shape.threadsY + row_);
    withinKey_ = copies_.place(axes.keyWidth,
                               (keyVector_ * shape.lanes + lane_) * shape.vector + key_.index);
    isFirstColumn_ = less(block_ % widthBlocks, 1);
    const Expr query = copies_.place(
        axes.queries, block_ / widthBlocks % queryBlocks * shape.queriesEach + query_.index);
    withinQueries_ = query;
    withinResult_ =
        both(query, copies_.place(axes.valueWidth, block_ % widthBlocks * width +
                                                       lane_ * shape.vector + value_.index));
    copies_.intercept = [this](int value) { return intercept(value); };
  }

  ScheduledKernels schedule(const Device& device) {
    const int visible = isVisible(copies_, both(withinPositions_, withinQueries_));
    wanted_ = toAnyQuery(visible, setOf(query_.digits()));
    const int logits = hiddenUnless(visible, copies_.value(mean_.operands[0]));
    const int values = maskedValues(copies_, wanted_, withinPositions_);
    return finish(copies_, weigh(logits, values, flat_.axesOf(row_ + unrolled_)),
                  {shape_.chunks, chunk_, withinResult_, both(withinQueries_, isFirstColumn_)},
                  device);
  }

 private:
  std::optional<int> intercept(int index) {
    if (old_.values[index].op.kind != OpKind::Reduce) return loadIf(copies_, index, wanted_);
    FlatValue value = copies_.draft(index);
    value.op.condition = withinKey_;
    value.reduced = flat_.axesOf(keyVector_ + lane_ + key_.index);
    return copies_.add(std::move(value));
  }

  ScheduledKernel scheduleLoops() override {
    AxisLoops loops(flat_, "attention");
    loops.add(block_, Parallel::BlockX);
    const int inBlock = loops.depth();
    loops.add(row_, Parallel::ThreadY);
    loops.add(lane_, Parallel::ThreadX);
    const int inThread = loops.depth();
    loops.add(unrolled_);
    loops.add(query_.digits());
    loops.add(keyVector_);
    loops.add(key_.digits());
    loops.add(value_.digits());
    loops.apply();
    // Outside the loop over rows, the values are asked for before the logits' maximum is known.
    for (const Access& access : accessesOf(flat_)) {
      loops.moveTogether(access, inThread);
      loops.keepAt(*loops.builder.tensorOf(access), inBlock);
    }
    return loops.builder.finish(shape_.minimumBlocks);
  }

  const AttentionChunks& shape_;
  Reindexer copies_{old_, flat_, builder_};
  Expr block_, row_, lane_, unrolled_, keyVector_, chunk_;
  Run query_, key_, value_;
  Expr withinPositions_, withinKey_, withinQueries_, withinResult_, isFirstColumn_;
  int wanted_ = -1;  // whether some query of the thread sees the position
};

}  // namespace

ScheduledKernels scheduleAttention(const FlatFusion& flat, const AttentionAxes& axes,
                                   const AttentionChunks& shape, const Device& device) {
  return ChunkRewriter(flat, axes, shape).schedule(device);
}

}  // namespace fuser
