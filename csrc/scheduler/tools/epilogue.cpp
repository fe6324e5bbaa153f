// The epilogue is a kernel whose blocks are warps. Each takes half of its 16 rows of a tile,
// which it loads like any input. A lane takes one vector of several rows or, where rows are
// reduced, several vectors of one.
#include "scheduler/tools/epilogue.h"

#include "flat/reindex.h"
#include "scheduler/tools/axis_loops.h"
#include "scheduler/tools/traffic.h"

namespace fuser {
namespace {

using Reduces = Epilogue::Reduces;

constexpr int64_t kHalfElements = 8 * Mainloop::kTileSide;
constexpr int64_t kRowPadding = 8;     // in shared memory
constexpr int kDeferredPieces = 4;     // of a half, so that each fits beside its steps along K
constexpr int64_t kDeferredBytes = 6;  // loaded for an element, which must fit beside the next sums
constexpr int64_t kLoadedBytes = 256;  // that a lane asks for at once
constexpr int64_t kUnrolledInstructions = 1024;  // NVRTC's time grows with them

// A half is as long as it can be along what is reduced, so that it leaves few partial results.
int64_t heightOf(const Epilogue& epilogue) { return epilogue.reduces == Reduces::Rows ? 8 : 16; }

int64_t strideOf(const Epilogue& epilogue) {
  return kHalfElements / heightOf(epilogue) + kRowPadding;
}

int64_t widthOf(const FlatFusion& flat, const Epilogue& epilogue) {
  return kHalfElements / heightOf(epilogue) / count(flat.contractions(Contraction::Matmul));
}

// Likewise, a lane takes all that it can of a reduced column.
int64_t vectorOf(const Epilogue& epilogue) { return epilogue.reduces == Reduces::Columns ? 4 : 8; }

int64_t lanesInRow(const FlatFusion& flat, const Epilogue& epilogue) {
  return epilogue.reduces == Reduces::Rows ? kWarpSize / heightOf(epilogue)
                                           : widthOf(flat, epilogue) / vectorOf(epilogue);
}

class EpilogueRewriter {
 public:
  EpilogueRewriter(const FlatFusion& old, const Epilogue& epilogue, Mainloop mainloop)
      : old_(old), epilogue_(epilogue), mainloop_(std::move(mainloop)), flat_{old.source} {
    measure();
    mainloop_.defers = loadedBytes_ <= kDeferredBytes;
    mainloop_.showsWholeRows = reducesRows();
    mainloop_.staged = count(old.source->buffers);
    old.source->buffers.push_back({.type = mainloop_.dtype,
                                   .sizes = {heightOf(epilogue) * strideOf(epilogue)},
                                   .strides = {1}});
    addAxes();
    copies_.intercept = [this](int value) { return replace(value); };
    for (const FlatStore& store : old.stores) {
      copies_.store(store);
      if (!isReduction(store.value)) continue;
      FlatStore& copy = flat_.stores.back();
      copy.address = copy.address + partial_ * (reducesRows() ? mainloop_.m : mainloop_.n);
    }
    flat_.prune();
  }

  ScheduledKernel schedule() const {
    AxisLoops loops(flat_, "matmul");
    loops.add(block_, Parallel::BlockX);
    loops.add(team_, Parallel::ThreadY);
    loops.add(lane_, Parallel::ThreadX);
    const int inLane = loops.depth();
    loops.add(step_);
    const int inStep = loops.depth();
    // With loads ahead of it, the loop is unrolled anyway, and its values can be inlined.
    loops.add(unrolled_, loadedBytes_ > 0 ? Parallel::Serial : Parallel::Unroll);
    const int inRow = loops.depth();
    loops.add(vector_.digits());
    loops.apply();
    for (const Access& access : accessesOf(flat_)) {
      const bool isEarly = !access.isStore() && access.buffer != mainloop_.staged;
      const bool hasRows = (access.axes & flat_.axesOf(step_ + unrolled_)) != 0;
      loops.moveTogether(access, !hasRows ? inLane : isEarly ? inStep : inRow);
    }
    for (Tensor* reduction : loops.builder.tensors(takesVectors))
      reduction->loop.back()->parallel = Parallel::Vectorize;
    ScheduledKernel kernel = loops.builder.finish(/*minimumBlocks=*/1);
    const auto [read, written] = bytesMoved(old_, Precision::Exact);
    kernel.bytesMoved = read + written;
    kernel.mainloop = mainloop_;
    return kernel;
  }

 private:
  bool reducesRows() const { return epilogue_.reduces == Reduces::Rows; }

  bool isReduction(int value) const {
    return old_.values[value].op.kind == OpKind::Reduce && !contains(epilogue_.staged, value) &&
           old_.values[value].op.contraction == Contraction::None;
  }

  // What it takes for each element.
  void measure() {
    for (const FlatValue& value : old_.values) {
      if ((value.axes & setOf(epilogue_.rows)) == 0 || (value.axes & setOf(epilogue_.columns)) == 0)
        continue;
      if (value.op.kind == OpKind::Read) loadedBytes_ += byteSize(value.type);
      instructions_ += value.op.kind == OpKind::Math ? info(value.op.math).cost : 1;
    }
  }

  // How many of a lane's vectors are unrolled, where they all are in different rows.
  int64_t chooseUnroll(int64_t rows) const {
    const int64_t vector = vectorOf(epilogue_);
    int64_t unroll = mainloop_.defers ? rows / kDeferredPieces : rows;
    while (unroll > 1 && (unroll * vector * loadedBytes_ > kLoadedBytes ||
                          unroll * vector * instructions_ > kUnrolledInstructions)) {
      unroll /= 2;
    }
    return unroll;
  }

  void addAxes() {
    const int64_t height = heightOf(epilogue_);
    const int64_t width = widthOf(old_, epilogue_);
    const int64_t vector = vectorOf(epilogue_);
    const int64_t lanes = lanesInRow(old_, epilogue_);
    const int64_t across = kWarpSize / lanes;
    const int64_t rows = height / across;  // of a lane
    const int64_t unroll = reducesRows() ? 1 : chooseUnroll(rows);
    const Expr halves = ceilDiv(mainloop_.n, width);
    block_ = addAxis(flat_, "block", ceilDiv(mainloop_.m, height) * halves);
    team_ = addAxis(flat_, "team", reducesRows() ? across : 1);
    lane_ = addAxis(flat_, "lane", reducesRows() ? lanes : kWarpSize);
    step_ = addAxis(flat_, "step", reducesRows() ? width / vector / lanes : rows / unroll);
    unrolled_ = addAxis(flat_, "unrolled", unroll);
    vector_ = addRun(flat_, "vector", old_, epilogue_.columns, vector);

    const Expr rowGroup = block_ / halves;
    const Expr half = block_ % halves;
    const Expr row = reducesRows() ? team_ : lane_ / lanes + (step_ * unroll + unrolled_) * across;
    const Expr right = reducesRows() ? step_ : Expr(0);
    const Expr column = (right * lanes + lane_ % lanes) * vector + vector_.index;
    const Expr isRow = copies_.place(epilogue_.rows, rowGroup * height + row);
    const Expr isColumn = copies_.place(epilogue_.columns, half * width + column);
    inHalf_ = row * strideOf(epilogue_) + column;
    isTerm_ = reducesRows() ? isColumn : isRow;
    terms_ = flat_.axesOf(step_ + (reducesRows() ? lane_ + vector_.index : unrolled_));
    partial_ = reducesRows() ? half : rowGroup * across + lane_ / lanes;
  }

  std::optional<int> replace(int index) {
    const FlatValue& old = old_.values[index];
    // The mainloop has rounded it.
    if (old.op.kind == OpKind::Cast && old.type == mainloop_.dtype &&
        contains(epilogue_.staged, old.operands[0])) {
      return copies_.value(old.operands[0]);
    }
    if (const int product = indexOf(epilogue_.staged, index); product >= 0) {
      return copies_.add(
          {.op = {.kind = OpKind::Read, .expr = inHalf_ + product * widthOf(old_, epilogue_)},
           .type = mainloop_.dtype,
           .buffer = mainloop_.staged,
           .statement = old.statement});
    }
    if (!isReduction(index)) return std::nullopt;
    FlatValue value = copies_.draft(index);
    value.op.condition = isTerm_;
    value.reduced = terms_;
    return copies_.add(std::move(value));
  }

  const FlatFusion& old_;
  const Epilogue& epilogue_;
  Mainloop mainloop_;
  FlatFusion flat_;
  ValueBuilder builder_{flat_};
  Reindexer copies_{old_, flat_, builder_};
  int64_t loadedBytes_ = 0;
  int64_t instructions_ = 0;
  Expr block_, lane_, step_, unrolled_;
  Expr team_;  // the lanes that reduce one row together, if any do
  Run vector_;
  Expr inHalf_;
  // Of a reduction: what is added up here, and which of the partial results that is.
  AxisSet terms_ = 0;
  Expr isTerm_;
  Expr partial_;
};

}  // namespace

Expr countPartials(const FlatFusion& flat, const Epilogue& epilogue) {
  if (epilogue.reduces == Reduces::Rows)
    return ceilDiv(flat.volume(setOf(epilogue.columns)), widthOf(flat, epilogue));
  return ceilDiv(flat.volume(setOf(epilogue.rows)), heightOf(epilogue)) *
         (kWarpSize / lanesInRow(flat, epilogue));
}

ScheduledKernel scheduleEpilogue(const FlatFusion& flat, const Epilogue& epilogue,
                                 Mainloop mainloop) {
  return EpilogueRewriter(flat, epilogue, std::move(mainloop)).schedule();
}

}  // namespace fuser
