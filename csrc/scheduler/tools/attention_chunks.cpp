#include "scheduler/tools/attention_chunks.h"

#include <array>
#include <limits>

#include "flat/passes.h"
#include "flat/reindex.h"
#include "scheduler/tools/axis_loops.h"

namespace fuser {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

// A maximum, the sum of the exponentials below it, and the values weighted by those.
using Sums = std::array<int, 3>;

class Arithmetic {
 public:
  explicit Arithmetic(ValueBuilder& builder) : builder_(builder) {}

  int constant(double number) { return builder_.constant(number, DType::Float); }
  int math(Math function, std::vector<int> operands) {
    return builder_.math(function, std::move(operands),
                         info(function).predicate ? DType::Bool : DType::Float);
  }
  int reduce(Op op, std::vector<int> operands, AxisSet axes, DType dtype = DType::Float) {
    op.kind = OpKind::Reduce;
    return builder_.add(
        {.op = op, .type = dtype, .operands = std::move(operands), .reduced = axes});
  }

  // `counts` is the sum that each logit stands for, or -1 for one each.
  Sums weigh(int logits, int counts, int values, AxisSet axes) {
    const int maximum = reduce({.reducer = Reducer::Max}, {logits}, axes);
    const int shift =
        math(Math::Where, {math(Math::Equal, {maximum, constant(kHidden)}), constant(0), maximum});
    const int weights = math(Math::FastExp, {math(Math::Sub, {logits, shift})});
    if (counts >= 0) {
      return {maximum, reduce({}, {math(Math::Mul, {weights, counts})}, axes),
              reduce({}, {math(Math::Mul, {weights, values})}, axes)};
    }
    return {maximum, reduce({}, {weights}, axes),
            reduce({.contraction = Contraction::Product}, {weights, values}, axes)};
  }

  int mean(const Op& op, const Sums& sums) {
    const int quotient = math(Math::Mul, {sums[2], math(Math::Div, {constant(1), sums[1]})});
    if (toDouble(op.value) == 0) return quotient;
    return math(Math::Where, {math(Math::Equal, {sums[1], constant(0)}), constant(0), quotient});
  }

 private:
  ValueBuilder& builder_;
};

class ChunkRewriter {
 public:
  ChunkRewriter(const FlatFusion& old, const AttentionShape& shape)
      : old_(old), shape_(shape), mean_(old.values[shape.mean]), flat_{old.source} {
    const int64_t width = shape.lanes * shape.vector;
    const Expr queryBlocks = ceilDiv(old.volume(setOf(shape.queries)), shape.queriesEach);
    const Expr widthBlocks = ceilDiv(old.volume(setOf(shape.valueWidth)), width);
    block_ = addAxis(flat_, "block",
                     old.volume(setOf(shape.batch)) * shape.chunks * queryBlocks * widthBlocks);
    row_ = addAxis(flat_, "row", shape.threadsY);
    lane_ = addAxis(flat_, "lane", shape.lanes);
    unrolled_ = addAxis(flat_, "unrolled", shape.unroll);
    query_ = addRun(flat_, "query", old, shape.queries, shape.queriesEach);
    keyVector_ = addAxis(flat_, "keyVector", shape.keyVectors);
    key_ = addRun(flat_, "key", old, shape.keyWidth, shape.keyWidth.empty() ? 1 : shape.vector);
    value_ = addRun(flat_, "value", old, shape.valueWidth, shape.vector);

    const Expr outer = block_ / widthBlocks / queryBlocks;
    chunk_ = outer % shape.chunks;
    copies_.place(shape.batch, outer / shape.chunks);
    withinPositions_ =
        copies_.place(shape.positions, (chunk_ * shape.unroll + unrolled_) * shape.threadsY + row_);
    withinKey_ = copies_.place(shape.keyWidth,
                               (keyVector_ * shape.lanes + lane_) * shape.vector + key_.index);
    isFirstColumn_ = less(block_ % widthBlocks, 1);
    const Expr query = copies_.place(
        shape.queries, block_ / widthBlocks % queryBlocks * shape.queriesEach + query_.index);
    withinQueries_ = query;
    withinResult_ =
        both(query, copies_.place(shape.valueWidth, block_ % widthBlocks * width +
                                                        lane_ * shape.vector + value_.index));
    copies_.intercept = [this](int value) { return intercept(value); };
    sums_ = sumChunk();
  }

  ScheduledKernels schedule(const Device& device) {
    if (shape_.chunks == 1) {
      for (const FlatStore& store : old_.stores) copies_.store(store, withinResult_);
      return alone(scheduleChunks());
    }
    const FlatFusion second = storeAndCombine();
    ScheduledKernels kernels = alone(scheduleChunks());
    for (ScheduledKernel& kernel :
         propose(second, device, SecondKernel::Forbidden).schedule(second)) {
      kernel.cut = "the chunks of a softmax are combined by a second kernel";
      kernels.push_back(std::move(kernel));
    }
    return kernels;
  }

 private:
  int withoutCasts(int value) const {
    while (old_.values[value].op.kind == OpKind::Cast &&
           isFloating(old_.values[old_.values[value].operands[0]].type.dtype))
      value = old_.values[value].operands[0];
    return value;
  }

  bool isHidden(int value) const {
    const Op& op = old_.values[withoutCasts(value)].op;
    return op.kind == OpKind::Constant && toDouble(op.value) == kHidden;
  }

  // Conditions under which the logit is not -inf, that are known before any key is loaded.
  void findMasks(int logit, const std::vector<bool>& needsKeys, std::vector<int>& masks) {
    logit = withoutCasts(logit);
    const FlatValue& value = old_.values[logit];
    if (!needsKeys[logit]) {
      if ((value.axes & setOf(shape_.positions)) != 0)
        masks.push_back(
            math_.math(Math::NotEqual, {copies_.value(logit), math_.constant(kHidden)}));
      return;
    }
    if (value.op.kind != OpKind::Math) return;
    if (value.op.math == Math::Add) {
      for (const int operand : value.operands) findMasks(operand, needsKeys, masks);
    }
    if (value.op.math != Math::Where || needsKeys[value.operands[0]]) return;
    for (const int side : {1, 2}) {
      if (!isHidden(value.operands[side])) continue;
      const int test = copies_.value(value.operands[0]);
      masks.push_back(side == 2 ? test : builder_.math(Math::Not, {test}, DType::Bool));
      return findMasks(value.operands[3 - side], needsKeys, masks);
    }
  }

  Sums sumChunk() {
    std::vector<int> masks;
    findMasks(mean_.operands[0],
              old_.computedFrom([&](int i) { return old_.values[i].reduced != 0; }), masks);
    builder_.statement = mean_.statement;
    int visible = builder_.truth(both(withinPositions_, withinQueries_));
    for (const int mask : masks) visible = builder_.math(Math::And, {visible, mask}, DType::Bool);
    const AxisSet queries = flat_.values[visible].axes & setOf(query_.digits());
    const int toAny =
        queries == 0 ? visible
                     : math_.reduce({.reducer = Reducer::Max}, {visible}, queries, DType::Bool);
    if (!masks.empty())
      isWanted_ =
          builder_.add({.op = {.kind = OpKind::Cast}, .type = DType::Int64, .operands = {toAny}});

    int logits = copies_.value(mean_.operands[0]);
    int values = copies_.value(mean_.operands[1]);
    builder_.statement = mean_.statement;
    if (!masks.empty() || withinPositions_ != 1) {
      logits = math_.math(Math::Where, {visible, logits, math_.constant(kHidden)});
      const FlatValue& loaded = flat_.values[values];
      const bool isZero = loaded.op.kind == OpKind::Read && hasZero(loaded.type.dtype) &&
                          isKeyOrValue(old_.values[mean_.operands[1]]) &&
                          both(loaded.op.condition, withinPositions_) == loaded.op.condition;
      if (!isZero) values = math_.math(Math::Where, {toAny, values, math_.constant(0)});
    }
    return math_.weigh(logits, -1, values, flat_.axesOf(row_ + unrolled_));
  }

  bool isKeyOrValue(const FlatValue& value) const {
    return value.op.kind == OpKind::Read && (value.axes & setOf(shape_.positions)) != 0 &&
           (value.axes & (setOf(shape_.keyWidth) | setOf(shape_.valueWidth))) != 0;
  }

  std::optional<int> intercept(int index) {
    const FlatValue& old = old_.values[index];
    if (index == shape_.mean) return math_.mean(old.op, sums_);
    const bool skipsHidden = isWanted_ >= 0 && isKeyOrValue(old);
    if (old.op.kind != OpKind::Reduce && !skipsHidden) return std::nullopt;
    FlatValue value = copies_.draft(index);
    if (skipsHidden) {
      value.op.symbols.push_back(Expr::index("wanted", 2));
      value.op.condition = both(value.op.condition, less(0, value.op.symbols.back()));
      value.operands.push_back(isWanted_);
    } else {
      value.op.condition = withinKey_;
      value.reduced = flat_.axesOf(keyVector_ + lane_ + key_.index);
    }
    return copies_.add(std::move(value));
  }

  // Gives the first kernel its stores, and returns the second.
  FlatFusion storeAndCombine() {
    FlatFusion second{old_.source};
    const AxisSet kept = old_.allAxes() & ~old_.reducedAxes();
    for (const int axis : members(kept)) second.axes.push_back(old_.axes[axis]);
    const Expr chunk = addAxis(second, "chunk", shape_.chunks);
    ValueBuilder builder(second);
    Sums loads{};
    for (int i = 0; i < count(sums_); ++i) {
      const bool isWide = i == 2;
      Expr address = chunk;
      Expr elements = shape_.chunks;
      for (const int axis : members(isWide ? kept : kept & ~setOf(shape_.valueWidth))) {
        address = address * old_.extent(axis) + old_.axes[axis];
        elements = elements * old_.extent(axis);
      }
      std::vector<Buffer>& buffers = old_.source->buffers;
      buffers.push_back({.type = DType::Float, .sizes = {elements}, .strides = {1}});
      FlatStore store{.value = sums_[i],
                      .buffer = count(buffers) - 1,
                      .address = copies_.formula(substitute(address, {chunk}, {chunk_})),
                      .mask = isWide ? withinResult_ : both(withinQueries_, isFirstColumn_)};
      store.axes =
          flat_.axesOf(store.address) | flat_.axesOf(store.mask) | flat_.values[store.value].axes;
      loads[i] = builder.add({.op = {.kind = OpKind::Read, .expr = address},
                              .type = DType::Float,
                              .buffer = store.buffer});
      flat_.stores.push_back(std::move(store));
    }
    builder.statement = mean_.statement;
    Arithmetic math(builder);
    const int mean =
        math.mean(mean_.op, math.weigh(loads[0], loads[1], loads[2], second.axesOf(chunk)));
    Reindexer copies(old_, second, builder);
    copies.intercept = [&](int value) {
      return value == shape_.mean ? std::optional(mean) : std::nullopt;
    };
    for (const FlatStore& store : old_.stores) copies.store(store);
    arrangeAxes(second);
    return second;
  }

  ScheduledKernel scheduleChunks() {
    flat_.prune();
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

  const FlatFusion& old_;
  const AttentionShape& shape_;
  const FlatValue& mean_;
  FlatFusion flat_;
  ValueBuilder builder_{flat_};
  Arithmetic math_{builder_};
  Reindexer copies_{old_, flat_, builder_};
  Expr block_, row_, lane_, unrolled_, keyVector_, chunk_;
  Run query_, key_, value_;
  Expr withinPositions_, withinKey_, withinQueries_, withinResult_, isFirstColumn_;
  int isWanted_ = -1;  // whether some query of the thread sees the position
  Sums sums_{};
};

}  // namespace

ScheduledKernels scheduleAttention(const FlatFusion& flat, const AttentionShape& shape,
                                   const Device& device) {
  return ChunkRewriter(flat, shape).schedule(device);
}

}  // namespace fuser
