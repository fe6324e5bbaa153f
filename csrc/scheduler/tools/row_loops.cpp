#include "scheduler/tools/row_loops.h"

#include <cmath>

#include "scheduler/tools/partials.h"
#include "support/containers.h"
#include "support/options.h"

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
int64_t groupSize(int64_t threads) {
  return threads <= kWarpSize ? powerOfTwoAtLeast(threads) : roundUp(threads, kWarpSize);
}

// In shared memory, neighbouring threads keep neighbouring vectors.
void persistInShared(Tensor& load, int threadPosition) {
  Domain allocation = load.loop;
  if (threadPosition >= 0) {
    const bool isVectorized = load.loop.back()->parallel == Parallel::Vectorize;
    std::rotate(allocation.begin() + threadPosition, allocation.begin() + threadPosition + 1,
                allocation.end() - (isVectorized ? 1 : 0));
  }
  load.setAllocationDomain(allocation);
}

// The loops along a row, from the outermost.
struct ColumnLoops {
  Id* partial = nullptr;
  Id* clusterRank = nullptr;
  Id* thread = nullptr;
  Id* step = nullptr;
  Id* wholeStep = nullptr;
  Id* unroll = nullptr;
  Id* wholeVector = nullptr;
  Id* element = nullptr;

  std::vector<Reference::Axis> after(std::vector<Reference::Axis> outer) const {
    outer.insert(outer.end(), {{partial, Parallel::BlockY},
                               {clusterRank, Parallel::Cluster},
                               {thread, Parallel::ThreadX},
                               {step},
                               {wholeStep, Parallel::Unswitch},
                               {unroll},
                               {wholeVector, Parallel::Unswitch},
                               {element}});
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
  Id* group = nullptr;
  const int64_t clusterBlocks = shape.clusterIsNested ? 1 : shape.cluster;
  std::tie(columns, result.element) = loops.split(columns, shape.vector);
  std::tie(result.unroll, group) =
      loops.split(columns, clusterBlocks * shape.threadsX,
                  shape.streams ? std::nullopt : std::optional(shape.unroll));
  std::tie(result.clusterRank, result.thread) = loops.split(group, shape.threadsX);
  if (shape.streams) {
    std::tie(result.step, result.unroll) = loops.split(result.unroll, shape.unroll);
    std::tie(result.step, result.partial) = loops.split(result.step, shape.splitFactor);
  }
  // Only the ends of a shifted row need a test for each element. One test is made for each step,
  // or for each vector of a persistent row.
  if (Id*& tested = shape.streams ? result.step : result.unroll; shape.align && tested != nullptr) {
    const Domain halves = loops.derive({.kind = TransformKind::Split, .factor = 1}, {tested});
    tested = halves[0];
    (shape.streams ? result.wholeStep : result.wholeVector) = halves[1];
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
  const bool sumsColumns = roles.across != 0;
  if (sumsColumns && shape.align) {
    std::tie(rows.step, rows.block) = loops.split(rows.block, shape.splitFactor);
    std::tie(rows.step, rows.thread) = loops.split(rows.step, shape.threadsY);
  } else if (roles.nested == 0) {
    std::tie(rows.block, rows.thread) = loops.split(rows.block, shape.threadsY);
    if (sumsColumns) std::tie(rows.step, rows.block) = loops.split(rows.block, shape.splitFactor);
  }
}

void scheduleStaging(const StagedRows& staged, ScheduleBuilder& builder, const FlatFusion& flat,
                     const Reductions& roles, const RowShape& shape) {
  Reference loops = builder.reference();
  RowLoops rows = mergeRows(loops, flat, roles);
  splitRows(loops, rows, roles, shape);
  const Parallel block = roles.across != 0 ? Parallel::BlockY : Parallel::BlockX;
  staged.schedule(loops, {{{rows.block, block}, {rows.step}}, rows.thread, loops.merge(roles.main)},
                  shape.threadsX, shape.threadsY);
}

ScheduledKernel scheduleFirst(const FlatFusion& whole, const Reductions& roles,
                              const RowShape& shape) {
  std::vector<int> persistent = shape.streams ? std::vector<int>{} : fullLoads(whole);
  const FlatFusion flat = shape.recomputes ? recomputeEachPass(whole, analyzeReductions(whole),
                                                               persistent, shape.persistentIn)
                                           : whole;

  ScheduleBuilder builder(flat, shape.scheduler);
  Reference loops = builder.reference();
  const bool sumsColumns = roles.across != 0;
  RowLoops rows = mergeRows(loops, flat, roles);
  const ColumnLoops columns = splitColumns(loops, rows.block, roles, shape);
  splitRows(loops, rows, roles, shape);
  std::optional<StagedRows> staged;
  if (shape.staging) staged.emplace(builder, flat, *shape.staging);
  const auto [nestedRest, nestedThread] = loops.split(loops.merge(roles.nested), shape.threadsY);
  const auto [nestedStep, nestedClusterRank] =
      loops.split(nestedRest, shape.clusterIsNested ? shape.cluster : 1);
  loops.order(columns.after({{rows.batch, Parallel::BlockX},
                             {rows.block, sumsColumns ? Parallel::BlockY : Parallel::BlockX},
                             {staged ? rows.step : nullptr},
                             {rows.thread, Parallel::ThreadY},
                             {staged ? nullptr : rows.step},
                             {nestedClusterRank, Parallel::Cluster},
                             {nestedThread, Parallel::ThreadY},
                             {nestedStep}}));

  std::vector<Tensor*> early = shape.streams ? builder.loads() : std::vector<Tensor*>{};
  for (const int value : persistent) {
    builder.value(value)->prefetches = shape.prefetches;
    Tensor* load = staged ? staged->scalarsOf(builder.value(value)) : builder.value(value);
    load->memory = shape.persistentIn;
    load->staysPacked = shape.recomputes;
    // The persistent buffer is loaded at the start, not after a barrier.
    builder.keepOutside(
        *load, loops,
        {nestedClusterRank, nestedThread, nestedStep, columns.clusterRank, columns.thread});
    early.push_back(load);
  }
  loops.applyTo(
      builder.tensors([&](const Tensor& tensor) { return !staged || !staged->moves(tensor); }));
  if (staged) scheduleStaging(*staged, builder, flat, roles, shape);
  loops.mark(early, columns.unroll, Parallel::Unroll);
  if (!shape.streams) loops.mark(early, nestedStep, Parallel::Unroll);
  loops.mark(builder.accesses(), columns.element, Parallel::Vectorize);
  loops.mark(builder.tensors(takesVectors), columns.element, Parallel::Vectorize);
  builder.orderAlong(
      loops, {columns.step, columns.unroll, columns.clusterRank, columns.thread, columns.element},
      {columns.wholeStep, columns.unroll, columns.wholeVector, columns.element});
  for (Tensor* load : early) {
    if (load->memory == Memory::Shared) persistInShared(*load, loops.position(columns.thread));
  }
  if (sumsColumns && shape.align) {
    for (Tensor* store : builder.stores()) {
      if (store->op.kind == OpKind::Partials) placeShiftedPartials(*store, roles, shape);
    }
  } else {
    placePartials(builder, loops, sumsColumns ? rows.block : columns.partial);
  }
  return builder.finish(shape.minimumBlocks);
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
  if (odd == OddRows::Widen && plainRows && !shape.staging && !shape.align &&
      optimizationEnabled("transposed_rows"))
    shape.staging = planTransposing(flat, traffic, device);
  // A row of a few scalars is one thread's: a warp then reads a run of whole rows.
  const bool alone = shape.staging || width <= kFewScalars;
  shape.fewestThreads = alone ? 1 : shape.vector > 1 ? 8 : std::max(2 * traffic.fullVector(), 8);
  return ceilDiv(width + (shape.align ? shape.vector - 1 : 0), shape.vector);
}

bool coverRow(const Cover& cover, RowShape& shape) {
  const int64_t fewestRows = shape.staging ? shape.staging->multiple : 1;
  double best = INFINITY;
  for (int64_t unroll = 1; unroll <= cover.mostUnroll; ++unroll) {
    const int64_t threads = groupSize(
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

ScheduledKernels scheduleRows(const FlatFusion& flat, const RowShape& shape, const Device& device) {
  const Reductions roles = analyzeReductions(flat);
  return scheduleWithPartials(
      flat, roles.across != 0 ? roles.across : roles.main, shape.splitFactor, device,
      [&](const FlatFusion& first) { return scheduleFirst(first, roles, shape); });
}

}  // namespace fuser
