#include "scheduler/tools/row_loops.h"

#include <cmath>

#include "scheduler/tools/partials.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kFewScalars = 6;
constexpr int64_t kShortestStaged = 5;
constexpr int64_t kManyRows = 64;

// Whether there are rows enough for a block to take only those of one alignment.
bool sumsWholeColumns(const FlatFusion& flat, const Reductions& reductions) {
  return reductions.across == reductions.kept(flat) &&
         flat.estimate(reductions.across) >= kManyRows &&
         std::ranges::all_of(flat.values, [&](const FlatValue& value) {
           return value.reduced != reductions.across || value.axes == reductions.main;
         });
}

// Threads that reduce together are fastest as part of a warp, or as whole warps.
int64_t teamSize(int64_t threads) {
  return threads <= kWarpSize ? powerOfTwoAtLeast(threads) : roundUp(threads, kWarpSize);
}

// In shared memory, neighbouring threads keep neighbouring vectors.
void holdInShared(Tensor& load, int threadPosition) {
  Domain allocation = load.loop;
  if (threadPosition >= 0) {
    const bool hasLane = load.loop.back()->parallel == Parallel::Vectorize;
    std::rotate(allocation.begin() + threadPosition, allocation.begin() + threadPosition + 1,
                allocation.end() - (hasLane ? 1 : 0));
  }
  load.setAllocationDomain(allocation);
}

// The loops along a row, from the outermost.
struct ColumnLoops {
  Id* part = nullptr;
  Id* rank = nullptr;
  Id* thread = nullptr;
  Id* step = nullptr;
  Id* wholeStep = nullptr;
  Id* unroll = nullptr;
  Id* wholeVector = nullptr;
  Id* lane = nullptr;

  std::vector<Reference::Axis> after(std::vector<Reference::Axis> outer) const {
    outer.insert(outer.end(), {{part, Parallel::BlockY},
                               {rank, Parallel::Cluster},
                               {thread, Parallel::ThreadX},
                               {step},
                               {wholeStep, Parallel::Unswitch},
                               {unroll},
                               {wholeVector, Parallel::Unswitch},
                               {lane}});
    return outer;
  }
};

// Aligning the columns also replaces `rows`.
ColumnLoops splitColumns(Reference& loops, Id*& rows, const Reductions& roles,
                         const RowShape& shape) {
  Id* columns = loops.merge(roles.main);
  if (shape.align && rows != nullptr && columns != nullptr) {
    const Domain aligned = loops.derive(*shape.align, {rows, columns});
    rows = aligned[0];
    columns = aligned[1];
  }
  ColumnLoops result;
  Id* team = nullptr;
  const int64_t ranks = shape.clusterIsNested ? 1 : shape.cluster;
  std::tie(columns, result.lane) = loops.split(columns, shape.vector);
  std::tie(result.unroll, team) = loops.split(
      columns, ranks * shape.threadsX, shape.streams ? std::nullopt : std::optional(shape.unroll));
  std::tie(result.rank, result.thread) = loops.split(team, shape.threadsX);
  if (shape.streams) {
    std::tie(result.step, result.unroll) = loops.split(result.unroll, shape.unroll);
    std::tie(result.step, result.part) = loops.split(result.step, shape.parts);
  }
  // Only the ends of a shifted row need a test for each element. One test is made for each step,
  // or for each vector of a row that is held.
  if (Id*& tested = shape.streams ? result.step : result.unroll; shape.align && tested != nullptr) {
    const Domain parts = loops.derive({.kind = TransformKind::Split, .factor = 1}, {tested});
    tested = parts[0];
    (shape.streams ? result.wholeStep : result.wholeVector) = parts[1];
  }
  return result;
}

// A block's rows are a multiple of the vector apart, so they are all shifted as its first is. Its
// column sums are stored with that shift.
void placeShiftedPartials(Tensor& store, const Reductions& roles, const RowShape& shape) {
  Reference own(store);
  Id* block = store.logical.back();
  const ColumnLoops columns = splitColumns(own, block, roles, shape);
  own.order(columns.after({{block, Parallel::BlockY}}));
}

// The loops over the rows, from the outermost.
struct RowLoops {
  Id* batch = nullptr;
  Id* block = nullptr;
  Id* thread = nullptr;
  Id* step = nullptr;
};

RowLoops mergeRows(Reference& loops, const FlatFusion& flat, const Reductions& roles) {
  if (roles.across == 0) return {.block = loops.merge(roles.kept(flat))};
  return {loops.merge(roles.kept(flat) & ~roles.across), loops.merge(roles.across)};
}

void splitRows(Reference& loops, RowLoops& rows, const Reductions& roles, const RowShape& shape) {
  const bool persists = roles.across != 0;
  if (persists && shape.align) {
    std::tie(rows.step, rows.block) = loops.split(rows.block, shape.parts);
    std::tie(rows.step, rows.thread) = loops.split(rows.step, shape.threadsY);
  } else if (roles.nested == 0) {
    std::tie(rows.block, rows.thread) = loops.split(rows.block, shape.threadsY);
    if (persists) std::tie(rows.step, rows.block) = loops.split(rows.block, shape.parts);
  }
}

void scheduleStaging(const StagedRows& staged, Canvas& canvas, const FlatFusion& flat,
                     const Reductions& roles, const RowShape& shape) {
  Reference loops = canvas.reference();
  RowLoops rows = mergeRows(loops, flat, roles);
  splitRows(loops, rows, roles, shape);
  const Parallel block = roles.across != 0 ? Parallel::BlockY : Parallel::BlockX;
  staged.schedule(loops, {{{rows.block, block}, {rows.step}}, rows.thread, loops.merge(roles.main)},
                  shape.threadsX, shape.threadsY);
}

ScheduledKernel scheduleFirst(const FlatFusion& whole, const Reductions& roles,
                              const RowShape& shape) {
  std::vector<int> held = shape.streams ? std::vector<int>{} : fullLoads(whole);
  const FlatFusion flat =
      shape.recomputes ? recomputeEachPass(whole, analyzeReductions(whole), held, shape.heldIn)
                       : whole;

  Canvas canvas(flat, shape.scheduler, shape.parts);
  Reference loops = canvas.reference();
  const bool persists = roles.across != 0;
  RowLoops rows = mergeRows(loops, flat, roles);
  const ColumnLoops columns = splitColumns(loops, rows.block, roles, shape);
  splitRows(loops, rows, roles, shape);
  std::optional<StagedRows> staged;
  if (shape.staging) staged.emplace(canvas, flat);
  const auto [nestedRest, nestedThread] = loops.split(loops.merge(roles.nested), shape.threadsY);
  const auto [nestedStep, nestedRank] =
      loops.split(nestedRest, shape.clusterIsNested ? shape.cluster : 1);
  loops.order(columns.after({{rows.batch, Parallel::BlockX},
                             {rows.block, persists ? Parallel::BlockY : Parallel::BlockX},
                             {staged ? rows.step : nullptr},
                             {rows.thread, Parallel::ThreadY},
                             {staged ? nullptr : rows.step},
                             {nestedRank, Parallel::Cluster},
                             {nestedThread, Parallel::ThreadY},
                             {nestedStep}}));

  std::vector<Tensor*> early = shape.streams ? canvas.loads() : std::vector<Tensor*>{};
  for (const int value : held) {
    canvas.value(value)->prefetches = shape.prefetches;
    Tensor* load = staged ? staged->scalarsOf(canvas.value(value)) : canvas.value(value);
    load->memory = shape.heldIn;
    load->staysPacked = shape.recomputes;
    // All that is held is asked for at the start, not after a barrier.
    canvas.keepOutside(*load, loops,
                       {nestedRank, nestedThread, nestedStep, columns.rank, columns.thread});
    early.push_back(load);
  }
  loops.applyTo(
      canvas.tensors([&](const Tensor& tensor) { return !staged || !staged->moves(tensor); }));
  if (staged) scheduleStaging(*staged, canvas, flat, roles, shape);
  loops.mark(early, columns.unroll, Parallel::Unroll);
  if (!shape.streams) loops.mark(early, nestedStep, Parallel::Unroll);
  loops.mark(canvas.accesses(), columns.lane, Parallel::Vectorize);
  // These divide or rescale once for a whole vector.
  const auto takesVectors = [](const Tensor& tensor) {
    return tensor.op.kind == OpKind::Reduce && tensor.operands[0]->type.tuple == Tuple::None &&
           (tensor.type.tuple == Tuple::Moments || tensor.type.tuple == Tuple::MaxSum) &&
           !tensor.loop.empty() && tensor.loop.back()->isReduction();
  };
  loops.mark(canvas.tensors(takesVectors), columns.lane, Parallel::Vectorize);
  for (Tensor* load : early) {
    if (load->memory == Memory::Shared) holdInShared(*load, loops.position(columns.thread));
  }
  if (persists && shape.align) {
    for (Tensor* store : canvas.stores()) {
      if (store->op.kind == OpKind::Partials) placeShiftedPartials(*store, roles, shape);
    }
  } else {
    placePartials(canvas, loops, persists ? rows.block : columns.part);
  }
  return canvas.finish(shape.minimumBlocks);
}

}  // namespace

int64_t describeRows(const FlatFusion& flat, const Reductions& reductions, const Traffic& traffic,
                     const Device& device, RowShape& shape, OddRows odd) {
  shape.vector = traffic.vectorElements(reductions.main);
  const int64_t width = flat.source->sizes.atMost(flat.volume(reductions.main), 2);
  const bool plainRows = reductions.main == only(count(flat.axes) - 1) && reductions.nested == 0 &&
                         (reductions.across == 0 || sumsWholeColumns(flat, reductions));
  const bool widens = odd == OddRows::Widen && plainRows && shape.vector < traffic.fullVector();
  const bool stages =
      widens && width >= kShortestStaged && flat.estimate(reductions.kept(flat)) >= kManyRows;
  shape.staging = stages ? planStaging(flat, traffic, device) : std::nullopt;
  shape.align = widens && !shape.staging ? traffic.rowAlignment() : std::nullopt;
  if (shape.staging) shape.vector = 1;
  if (shape.align) shape.vector = traffic.fullVector();
  // A row of a few scalars is one thread's: a warp then reads a run of whole rows.
  const bool alone = shape.staging || width <= kFewScalars;
  shape.fewestThreads = alone ? 1 : shape.vector > 1 ? 8 : std::max(2 * traffic.fullVector(), 8);
  return ceilDiv(width + (shape.align ? shape.vector - 1 : 0), shape.vector);
}

bool coverRow(const Cover& cover, RowShape& shape) {
  const int64_t fewestRows = shape.staging ? shape.staging->multiple : 1;
  double best = INFINITY;
  for (int64_t unroll = 1; unroll <= cover.mostUnroll; ++unroll) {
    const int64_t threads = teamSize(
        std::max(ceilDiv(cover.vectors, unroll), std::min(cover.vectors, shape.fewestThreads)));
    if (threads * fewestRows > cover.mostThreads || ceilDiv(cover.vectors, threads) != unroll)
      continue;
    const double idle = static_cast<double>(threads * unroll) / static_cast<double>(cover.vectors);
    const double doublings =
        std::log2(static_cast<double>(unroll) / static_cast<double>(cover.wanted));
    const double score = idle + std::max(0.3 * doublings, -0.15 * doublings);
    if (score >= best) continue;
    best = score;
    shape.threadsX = threads;
    shape.unroll = unroll;
  }
  return best != INFINITY;
}

int64_t rowsTogether(const FlatFusion& flat, AxisSet rows, const RowShape& shape, int64_t threads) {
  const int64_t most = timesWithin(threads, shape.threadsX);
  if (shape.staging) return std::min(roundUp(most, shape.staging->multiple), shape.staging->most);
  const Expr all = flat.volume(rows);
  return all.isConstant() ? std::min(most, powerOfTwoAtLeast(all.constant())) : most;
}

std::vector<ScheduledKernel> scheduleRows(const FlatFusion& flat, const RowShape& shape,
                                          const Device& device) {
  const Reductions roles = analyzeReductions(flat);
  return scheduleWithPartials(
      flat, roles.across != 0 ? roles.across : roles.main, shape.parts, device,
      [&](const FlatFusion& first) { return scheduleFirst(first, roles, shape); });
}

}  // namespace fuser
