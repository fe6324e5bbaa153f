// Reductions and scans over outer axes, and normalizations over them.
//
//   [columns: blocks, threads x] [rows: split, threads y, steps, unroll] [columns: vector]
//
// Threads side by side read neighbouring columns. Long columns are split among blocks that leave
// partial results. Short ones that are needed again persist in registers.
#include "scheduler/tools/partials.h"
#include "scheduler/tools/reductions.h"
#include "scheduler/tools/traffic.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int64_t kThreads = 512;
constexpr int64_t kScanThreads = 256;  // each reads the totals of all warps, and has many registers
constexpr int64_t kFewSharers = 4;
constexpr int kFloatsInVector = 4;  // narrower elements have less time for arithmetic
// For each thread:
constexpr int64_t kStreamedBytes = 64;
constexpr int64_t kShortColumn = 8;
constexpr int64_t kShortColumnBytes = 320;  // no later step would hide the wait for them
constexpr int64_t kPersistentBytes = 128;
constexpr int64_t kMostPersistent = 16;  // vectors

struct ColumnShape {
  int vector = 1;
  int64_t threadsX = 1;
  int64_t threadsY = 1;
  int64_t unroll = 1;
  int64_t splitFactor = 1;
  bool streams = true;
};

// The loops down a column.
struct DownLoops {
  Id* thread = nullptr;
  Id* steps = nullptr;
  Id* unroll = nullptr;
};

// Threads take turns at the rows. For a scan each takes a run of them, and exchanges one total.
DownLoops splitRows(Reference& loops, Id* rows, const ColumnShape& shape, bool scans) {
  const auto ifPersistent = [&](int64_t outer) {
    return shape.streams ? std::nullopt : std::optional(outer);
  };
  DownLoops down;
  if (scans) {
    std::tie(down.thread, down.unroll) =
        loops.split(rows, shape.unroll, ifPersistent(shape.threadsY));
    if (shape.streams) std::tie(down.steps, down.thread) = loops.split(down.thread, shape.threadsY);
  } else {
    std::tie(down.unroll, down.thread) =
        loops.split(rows, shape.threadsY, ifPersistent(shape.unroll));
    if (shape.streams) std::tie(down.steps, down.unroll) = loops.split(down.unroll, shape.unroll);
  }
  return down;
}

ScheduledKernel schedule(const FlatFusion& whole, const ColumnShape& shape) {
  const Reductions reductions = analyzeReductions(whole);
  std::vector<int> persistent = shape.streams ? std::vector<int>{} : fullLoads(whole);
  const FlatFusion flat = recomputeEachPass(whole, reductions, persistent, Memory::Local);
  ScheduleBuilder builder(flat, reductions.scans()      ? "outer scan"
                                : reductions.passes > 1 ? "outer normalization"
                                                        : "outer reduction");
  Reference loops = builder.reference();
  Domain columns;
  for (const int axis : members(reductions.kept(flat))) columns.push_back(loops.merge(only(axis)));
  const auto [vectors, element] =
      loops.splitVectors(columns, shape.vector, movesWholeRows(flat, shape.vector));
  const auto [block, thread] = loops.split(vectors, shape.threadsX);
  const auto [rowThread, steps, unroll] =
      splitRows(loops, loops.merge(reductions.main), shape, reductions.scans());
  const auto [step, partial] = loops.split(steps, shape.splitFactor);
  loops.order({{block, Parallel::BlockX},
               {thread, Parallel::ThreadX},
               {partial, Parallel::BlockY},
               {rowThread, Parallel::ThreadY},
               {step},
               {unroll},
               {element}});
  loops.applyTo(builder.tensors());
  placePartials(builder, loops, partial);
  builder.orderAlong(loops, {step, rowThread, unroll}, {unroll, element});
  std::vector<Tensor*> early = shape.streams ? builder.loads() : std::vector<Tensor*>{};
  for (const int value : persistent) early.push_back(builder.value(value));
  loops.mark(early, unroll, Parallel::Unroll);
  loops.mark(builder.accesses(), element, Parallel::Vectorize);
  return builder.finish();
}

class ColumnPlanner {
 public:
  ColumnPlanner(const FlatFusion& flat, const Reductions& reductions, const Device& device)
      : flat_(flat),
        reductions_(reductions),
        device_(device),
        traffic_(flat),
        shape_{.vector = chooseVector()},
        vectorBytes_(loadedBytes()),
        vectors_(ceilDiv(flat.estimate(reductions.kept(flat)), shape_.vector)),
        rows_(flat.estimate(reductions.main)),
        threads_(std::min<int64_t>(reductions.scans() ? kScanThreads : kThreads,
                                   device.threadsPerBlock)),
        line_(std::min<int64_t>(powerOfTwoAtLeast(vectors_), shape_.vector == 1 ? 16 : 8)) {}

  Proposal plan(SecondKernel second) {
    chooseTile();
    const int64_t wantedBlocks = residentThreads(device_) / 2 / threads_;
    const bool fewTiles = tiles() * 2 <= wantedBlocks;
    const bool maySplit =
        reductions_.broadcastBack == 0 && !reductions_.scans() && second == SecondKernel::Allowed;
    // Without a second kernel, a block of the largest size needs this many steps.
    const int64_t loneSteps = ceilDiv(rows_ * line_, device_.threadsPerBlock * shape_.unroll);
    const bool tooSlowAlone =
        loneSteps > 4 || static_cast<double>(traffic_.bytes()) > 2 * launchCost(device_);
    if (maySplit && tooSlowAlone && fewTiles && steps() >= 4) {
      shape_.splitFactor = std::min(wantedBlocks / tiles(), steps() / 2);
    } else if (fewTiles || wantsToPersist()) {
      narrowTile();
    }
    const int64_t each = ceilDiv(rows_, shape_.threadsY);
    const int64_t room =
        kPersistentBytes * kThreads / std::max(shape_.threadsX * shape_.threadsY, kThreads);
    if (wantsToPersist() && each <= kMostPersistent && each * heldBytes() <= room) {
      shape_.streams = false;
      shape_.unroll = each;
    }
    FUSER_REFUSE_UNLESS(!shape_.streams || !reductions_.scansBothWays(),
                        "a column is too long to scan both ways");
    return {cost(),
            [shape = shape_, axes = reductions_.main, &device = device_](const FlatFusion& taken) {
              return scheduleWithPartials(
                  taken, axes, shape.splitFactor, device,
                  [&](const FlatFusion& first) { return schedule(first, shape); });
            }};
  }

 private:
  bool wantsToPersist() const { return reductions_.passes > 1 || reductions_.scansBothWays(); }
  // For each vector: its loads, or if they are more, the states of its scans.
  int64_t heldBytes() const {
    return std::max(vectorBytes_, scannedBytes(flat_) * shape_.vector / 2);
  }
  int64_t tiles() const { return ceilDiv(vectors_, shape_.threadsX); }
  int64_t steps() const { return ceilDiv(rows_, shape_.threadsY * shape_.unroll); }

  // Each element of the vector has accumulators of its own.
  int chooseVector() const {
    int64_t stateBytes = 2 * scannedBytes(flat_);
    for (const FlatValue& value : flat_.values) {
      if (value.reduced != 0) stateBytes += byteSize(value.type);
    }
    return static_cast<int>(
        std::min<int64_t>(traffic_.vectorElements(reductions_.kept(flat_)),
                          powerOfTwoAtMost(timesWithin(kPersistentBytes, stateBytes))));
  }

  // Masked loads count in full, as each has registers of its own.
  int64_t loadedBytes() const {
    int64_t bytes = 0;
    for (const Access& access : traffic_.accesses()) {
      const bool inVector = (access.axes & only(count(flat_.axes) - 1)) != 0;
      if (!access.isStore() && inVector && (access.axes & reductions_.main) != 0)
        bytes += traffic_.elementBytes(access);
    }
    return std::max<int64_t>(bytes, 1) * shape_.vector;
  }

  bool scansCheaply() const {
    return shape_.vector == kFloatsInVector &&
           std::ranges::all_of(flat_.values, [](const FlatValue& value) {
             return value.op.kind != OpKind::Scan ||
                    (!value.op.combiner && value.op.reducer != Reducer::MaxSum);
           });
  }

  void fillBlock(int64_t threads) {
    shape_.threadsY =
        std::min(threads / shape_.threadsX, powerOfTwoAtLeast(ceilDiv(rows_, shape_.unroll)));
  }

  void chooseTile() {
    const int64_t bytes = rows_ <= kShortColumn ? kShortColumnBytes : kStreamedBytes;
    shape_.unroll =
        std::min({timesWithin(reductions_.scans() ? kStreamedBytes * 3 / 2 : bytes, heldBytes()),
                  kShortColumn, rows_});
    // The widest, up to a warp, that leaves few threads idle past the last column.
    shape_.threadsX = std::min<int64_t>(powerOfTwoAtLeast(vectors_), kWarpSize);
    while (shape_.threadsX > line_ && roundUp(vectors_, shape_.threadsX) * 8 > vectors_ * 9)
      shape_.threadsX /= 2;
    // Where there are columns enough for every thread, short ones are not shared at all.
    // Nor are those of a scan, whose threads would wait for each other at each step. But if its
    // steps are cheap, a few threads gain more by moving a longer piece of memory together.
    const bool shares = reductions_.scans() && !wantsToPersist()
                            ? vectors_ < residentThreads(device_) / 8
                            : rows_ > kShortColumn || vectors_ < residentThreads(device_);
    if (shares) {
      fillBlock(threads_);
    } else if (reductions_.scans() && rows_ > kShortColumn && scansCheaply()) {
      shape_.unroll = powerOfTwoAtMost(shape_.unroll);
      fillBlock(std::min(shape_.threadsX * kFewSharers, threads_));
    }
    // Short columns need few threads each, so the block takes more of them.
    shape_.threadsX = std::max(
        shape_.threadsX, std::min(threads_ / 4 / shape_.threadsY, powerOfTwoAtLeast(vectors_)));
  }

  // Fewer columns and more threads for each, to put more multiprocessors to work or to keep the
  // columns in registers.
  void narrowTile() {
    const auto wantsDepth = [&] {
      const bool tooLongToPersist =
          wantsToPersist() &&
          rows_ > shape_.threadsY * timesWithin(kPersistentBytes / 2, heldBytes());
      return steps() > 1 && (tiles() < device_.multiprocessors || tooLongToPersist);
    };
    while (wantsDepth() && shape_.threadsX > line_) {
      shape_.threadsX /= 2;
      fillBlock(threads_);
    }
    if (reductions_.scans() && !wantsToPersist()) return;
    for (int64_t threads = threads_ * 2; wantsDepth() && threads <= device_.threadsPerBlock;
         threads *= 2)
      fillBlock(threads);
  }

  double cost() const {
    const int64_t rereads = shape_.streams ? (reductions_.passes - 1) * traffic_.readBytes() : 0;
    const int64_t inFlight =
        vectors_ * shape_.splitFactor * shape_.threadsY * shape_.unroll * vectorBytes_;
    Traffic::Usage usage{.extraBytes = static_cast<double>(rereads),
                         .inFlight = static_cast<double>(inFlight),
                         .blocks = static_cast<double>(tiles() * shape_.splitFactor)};
    // No load of a scan is on its way while its threads wait for each other and store.
    if (reductions_.scans() && shape_.threadsY > 1) usage.inFlight /= 2;
    // No load of a tile is on its way while it makes passes over a small tensor, such as the
    // weights of a weighted sum.
    const auto repeats = [&](const FlatValue& value) { return isRepeatedReduction(flat_, value); };
    if (reductions_.passes > 1 && std::ranges::any_of(flat_.values, repeats))
      usage.extraBytes += static_cast<double>(traffic_.bytes()) / 4;
    if (shape_.splitFactor == 1) return traffic_.cost(device_, usage);
    usage.extraBytes +=
        2.0 * static_cast<double>(shape_.splitFactor) * partialBytes(flat_, reductions_.main);
    return traffic_.cost(device_, usage) + launchCost(device_);
  }

  const FlatFusion& flat_;
  const Reductions& reductions_;
  const Device& device_;
  const Traffic traffic_;
  ColumnShape shape_;
  const int64_t vectorBytes_;  // that are loaded for each vector
  const int64_t vectors_;      // in a row
  const int64_t rows_;
  const int64_t threads_;
  const int64_t line_;  // the fewest threads side by side that still fill their sectors
};

}  // namespace

std::optional<Proposal> proposeColumns(const FlatFusion& flat, const Device& device,
                                       SecondKernel second) {
  const Reductions reductions = analyzeReductions(flat);
  if (reductions.kind != Reductions::Kind::Columns) return std::nullopt;
  return ColumnPlanner(flat, reductions, device).plan(second);
}

}  // namespace fuser
