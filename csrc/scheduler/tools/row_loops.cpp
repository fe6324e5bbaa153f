#include "scheduler/tools/row_loops.h"

#include <cmath>

#include "support/containers.h"

namespace fuser {
namespace {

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

ScheduledKernel scheduleFirst(const FlatFusion& whole, const Reductions& roles,
                              const RowShape& shape) {
  // Splitting off a second kernel has renumbered the values.
  const Reductions reductions = analyzeReductions(whole);
  RowShape renumbered;
  describeRows(whole, reductions, Traffic(whole), renumbered);
  std::vector<int> held = shape.held.empty() ? shape.held : renumbered.held;
  const FlatFusion flat =
      shape.recomputes ? recomputeEachPass(whole, reductions, held, shape.heldIn) : whole;

  Canvas canvas(flat, shape.scheduler, shape.parts);
  Reference loops = canvas.reference();
  const bool persists = roles.across != 0;
  Id* batch = persists ? loops.merge(roles.kept(flat) & ~roles.across) : nullptr;
  Id* rows = loops.merge(persists ? roles.across : roles.kept(flat));
  Id* columns = loops.merge(roles.main);
  if (shape.align && rows != nullptr && columns != nullptr) {
    const Domain aligned = loops.derive(*shape.align, {rows, columns});
    rows = aligned[0];
    columns = aligned[1];
  }
  const bool nests = roles.nested != 0;
  const auto [rowBlocks, rowThread] = loops.split(rows, nests ? 1 : shape.threadsY);
  const auto [rowStep, block] =
      persists ? loops.split(rowBlocks, shape.parts) : std::pair<Id*, Id*>{nullptr, rowBlocks};
  const auto [nestedRest, nestedThread] = loops.split(loops.merge(roles.nested), shape.threadsY);
  const auto [nestedStep, nestedRank] =
      loops.split(nestedRest, shape.clusterIsNested ? shape.cluster : 1);

  const int64_t ranks = shape.clusterIsNested ? 1 : shape.cluster;
  const auto [vectors, lane] = loops.split(columns, shape.vector);
  const auto [turns, team] = loops.split(
      vectors, ranks * shape.threadsX, shape.streams ? std::nullopt : std::optional(shape.unroll));
  const auto [rank, thread] = loops.split(team, shape.threadsX);
  auto [steps, unroll] =
      shape.streams ? loops.split(turns, shape.unroll) : std::pair<Id*, Id*>{nullptr, turns};
  auto [step, part] = loops.split(steps, persists ? 1 : shape.parts);
  // Only the ends of a shifted row need a test for each element. One test is made for each step,
  // or for each vector of a row that is held.
  Id* wholeStep = nullptr;
  Id* wholeVector = nullptr;
  if (Id*& tested = shape.streams ? step : unroll; shape.align && tested != nullptr) {
    const Domain parts = loops.derive({.kind = TransformKind::Split, .factor = 1}, {tested});
    tested = parts[0];
    (shape.streams ? wholeStep : wholeVector) = parts[1];
  }
  loops.order({{batch, Parallel::BlockX},
               {block, persists ? Parallel::BlockY : Parallel::BlockX},
               {rowThread, Parallel::ThreadY},
               {rowStep},
               {nestedRank, Parallel::Cluster},
               {nestedThread, Parallel::ThreadY},
               {nestedStep},
               {part, Parallel::BlockY},
               {rank, Parallel::Cluster},
               {thread, Parallel::ThreadX},
               {step},
               {wholeStep, Parallel::Unswitch},
               {unroll},
               {wholeVector, Parallel::Unswitch},
               {lane}});

  std::vector<Tensor*> early = shape.streams ? canvas.loads() : std::vector<Tensor*>{};
  for (const int value : held) {
    Tensor* load = canvas.value(value);
    load->memory = shape.heldIn;
    load->staysPacked = shape.recomputes;
    load->prefetches = shape.prefetches;
    early.push_back(load);
  }
  loops.applyTo(canvas.tensors());
  placePartials(canvas, loops, persists ? block : part);
  loops.mark(early, unroll, Parallel::Unroll);
  if (!shape.streams) loops.mark(early, nestedStep, Parallel::Unroll);
  loops.mark(canvas.accesses(), lane, Parallel::Vectorize);
  // These divide or rescale once for a whole vector.
  loops.mark(canvas.tensors([&](const Tensor& tensor) {
    return tensor.op.kind == OpKind::Reduce && tensor.operands[0]->type.tuple == Tuple::None &&
           (tensor.type.tuple == Tuple::Moments || tensor.type.tuple == Tuple::MaxSum) &&
           lane != nullptr && tensor.loop.back()->isReduction();
  }),
             lane, Parallel::Vectorize);
  for (Tensor* load : early) {
    if (load->memory == Memory::Shared) holdInShared(*load, loops.position(thread));
  }
  // All that is held is asked for at the start, not after a barrier.
  for (const int value : held)
    canvas.keepOutside(*canvas.value(value), loops,
                       {nestedRank, nestedThread, nestedStep, rank, thread});
  return canvas.finish(shape.minimumBlocks);
}

}  // namespace

int64_t describeRows(const FlatFusion& flat, const Reductions& reductions, const Traffic& traffic,
                     RowShape& shape) {
  shape.vector = traffic.vectorElements(reductions.main);
  const bool plainRows =
      reductions.main == only(count(flat.axes) - 1) && (reductions.across | reductions.nested) == 0;
  if (plainRows && shape.vector < traffic.fullVector()) shape.align = traffic.rowAlignment();
  if (shape.align) shape.vector = traffic.fullVector();
  for (const Access& access : traffic.accesses()) {
    if (!access.isStore && access.axes == flat.allAxes()) shape.held.push_back(access.value);
  }
  const int64_t width = flat.source->sizes.atMost(flat.volume(reductions.main), 2);
  return ceilDiv(width + (shape.align ? shape.vector - 1 : 0), shape.vector);
}

int heldBytes(const FlatFusion& flat, const RowShape& shape) {
  int bytes = 0;
  for (const int value : shape.held) bytes += byteSize(flat.values[value].type);
  return bytes;
}

int64_t fewestThreads(int64_t vectors, const RowShape& shape) {
  // A row of a few scalars is one thread's: a warp then reads a run of whole rows.
  if (shape.vector == 1 && vectors <= 6) return 1;
  return std::min<int64_t>(vectors, shape.vector == 1 ? 16 : 8);
}

bool coverRow(const Cover& cover, RowShape& shape) {
  double best = INFINITY;
  for (int64_t unroll = 1; unroll <= cover.mostUnroll; ++unroll) {
    const int64_t threads =
        teamSize(std::max(ceilDiv(cover.vectors, unroll), fewestThreads(cover.vectors, shape)));
    if (threads > cover.mostThreads || ceilDiv(cover.vectors, threads) != unroll) continue;
    const double idle = static_cast<double>(threads * unroll) / static_cast<double>(cover.vectors);
    const double score =
        idle +
        0.15 * std::abs(std::log2(static_cast<double>(unroll) / static_cast<double>(cover.wanted)));
    if (score >= best) continue;
    best = score;
    shape.threadsX = threads;
    shape.unroll = unroll;
  }
  return best != INFINITY;
}

std::vector<ScheduledKernel> scheduleRows(const FlatFusion& flat, const RowShape& shape,
                                          const Device& device) {
  const Reductions roles = analyzeReductions(flat);
  return scheduleWithPartials(
      flat, roles.across != 0 ? roles.across : roles.main, shape.parts, device,
      [&](const FlatFusion& first) { return scheduleFirst(first, roles, shape); });
}

}  // namespace fuser
