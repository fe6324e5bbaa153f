// Reductions along the innermost axis, and normalizations over it.
//
// A row that is needed once streams through a block, or through many if there are few rows. A row
// that is needed again stays on the chip: in the registers of a block or of a cluster if it fits,
// else in their shared memory. Past that it streams once for each pass.
#include "scheduler/tools/row_loops.h"
#include "scheduler/tune.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int64_t kBlockThreads = 128;  // that short rows are gathered into
constexpr int64_t kWideThreads = 256;
constexpr int64_t kHeldRegisters = 32;     // at most, so that three wide blocks fit
constexpr int64_t kCarriedRegisters = 40;  // past that, passes recompute from the packed loads
constexpr int64_t kOtherRegisters = 32;
constexpr int64_t kPortableCluster = 8;
constexpr int64_t kMostNestedSteps = 8;

class RowPlanner {
 public:
  RowPlanner(const FlatFusion& flat, const Reductions& reductions, const Device& device)
      : flat_(flat), reductions_(reductions), device_(device), traffic_(flat) {
    vectors_ = describeRows(flat, reductions, traffic_, shape_);
    vectorBytes_ = fullLoadBytes(flat) * shape_.vector;
    rows_ = flat.estimate(reductions.kept(flat));
    const Expr nested = flat.volume(reductions.nested);
    FUSER_REFUSE_UNLESS(nested.isConstant(), "a nested reduction's extent is not constant");
    nested_ = nested.constant();
  }

  Proposal plan(SecondKernel second) {
    const bool needsAgain = reductions_.passes > 1;
    if (!needsAgain || !hold())
      stream(!reductions_.spreadsBack && nested_ == 1 && second == SecondKernel::Allowed);
    shape_.scheduler = !needsAgain      ? "reduction"
                       : shape_.streams ? "streaming normalization"
                                        : "normalization";
    if (nested_ == 1) {
      const int64_t together = std::max<int64_t>(
          std::min<int64_t>(tune("ROW_BLOCK", kBlockThreads), device_.threadsPerBlock) /
              shape_.threadsX,
          1);
      shape_.threadsY = shape_.cluster > 1 || shape_.heldIn == Memory::Shared
                            ? 1
                            : std::min(together, powerOfTwoAtLeast(rows_));
    }
    FUSER_REFUSE_UNLESS(nestedSteps() <= kMostNestedSteps,
                        "a nested reduction is too long for a cluster");

    const int64_t threads = rows_ * shape_.parts * shape_.cluster * shape_.threadsX *
                            (nested_ > 1 ? shape_.threadsY : 1);
    const int rereads = shape_.streams ? reductions_.passes - 1 : 0;
    double cost = traffic_.cost(
        device_, {.extraBytes = static_cast<double>(rereads * traffic_.readBytes()),
                  .inFlight = static_cast<double>(threads * shape_.unroll * vectorBytes_)});
    if (shape_.parts > 1) cost += launchCost(device_);
    return {cost, [shape = shape_, &device = device_](const FlatFusion& taken) {
              return scheduleRows(taken, shape, device);
            }};
  }

 private:
  int64_t nestedSteps() const {
    return ceilDiv(nested_, shape_.threadsY * (shape_.clusterIsNested ? shape_.cluster : 1));
  }

  // Whether the GPU would stand partly idle with this many threads for each row.
  bool starves(int64_t threads) const {
    return rows_ * threads <
           int64_t{device_.multiprocessors} * device_.threadsPerMultiprocessor / 8;
  }

  bool hold() {
    const int64_t bytes = vectors_ * vectorBytes_ * nested_;
    const int64_t inRegisters = tune("ROW_REGBYTES", device_.registersPerMultiprocessor / 2);
    const int64_t inShared = tune("ROW_SHBYTES", device_.sharedBytesPerMultiprocessor * 5 / 16);
    const auto blocks = [&](int64_t each) {
      return nested_ > 1 ? ceilDiv(bytes, each) : powerOfTwoAtLeast(ceilDiv(bytes, each));
    };
    const int64_t portable =
        std::min<int64_t>(device_.blocksPerCluster, tune("ROW_PORTABLE", kPortableCluster));

    if (blocks(inRegisters) <= portable && holdIn(Memory::Local, blocks(inRegisters))) return true;
    if (blocks(inShared) <= device_.blocksPerCluster && holdIn(Memory::Shared, blocks(inShared)))
      return true;
    return blocks(inShared * 3 / 2) <= device_.blocksPerCluster &&
           holdIn(Memory::Shared, blocks(inShared * 3 / 2));
  }

  bool holdIn(Memory memory, int64_t cluster) {
    RowShape& shape = shape_;
    if (nested_ > 1) {
      if (cluster > nested_) return false;
      // Each block takes an equal number of the nested axes' steps, if that can be had.
      for (int64_t even = std::min<int64_t>(2 * cluster, device_.blocksPerCluster), least = cluster;
           even >= least; --even) {
        if (nested_ % even == 0) cluster = even;
      }
    }
    shape.cluster = cluster;
    shape.clusterIsNested = nested_ > 1;
    shape.heldIn = memory;
    // Each load takes a whole register, however narrow.
    const int64_t registers = std::max<int64_t>(vectorBytes_ / 4, count(fullLoads(flat_)));
    const int64_t vectors = shape.clusterIsNested ? vectors_ : ceilDiv(vectors_, cluster);
    const int64_t wide = std::min<int64_t>(tune("ROW_WIDE", kWideThreads), device_.threadsPerBlock);
    Cover cover{.vectors = vectors, .mostThreads = device_.threadsPerBlock};
    if (memory == Memory::Shared) {
      // Weights come from the L2 cache as they are needed, and more threads hide that wait.
      const bool weighted = std::ranges::any_of(traffic_.accesses(), [&](const Access& access) {
        return access.axes != flat_.allAxes() && (access.axes & only(count(flat_.axes) - 1)) != 0;
      });
      cover.wanted = ceilDiv(vectors, weighted ? 2 * wide : wide);
      cover.mostUnroll = cover.wanted * 2;
    } else {
      // Each further pass makes a row wait longer, so more and lighter threads take over.
      const int64_t usual = std::max<int64_t>(
          tune("ROW_REGS", kHeldRegisters / (reductions_.passes > 2 && !shape.align ? 4 : 2)) /
              std::max<int64_t>(registers, 1),
          1);
      cover.mostUnroll =
          std::max<int64_t>(tune("ROW_MOSTREGS", kHeldRegisters + (shape.align ? 0 : 8)) /
                                std::max<int64_t>(registers, 1),
                            1);
      cover.wanted = starves(cluster * vectors / usual)
                         ? ceilDiv(vectors, device_.threadsPerBlock / 2)
                         : std::max(usual, ceilDiv(vectors, wide));
    }
    if (!coverRow(cover, shape)) return false;
    if (nested_ > 1) {
      const int64_t each = ceilDiv(nested_, cluster);
      shape.threadsY = ceilDiv(each, ceilDiv(each, std::max<int64_t>(wide / shape.threadsX, 1)));
      if (nestedSteps() > kMostNestedSteps) return false;
    }
    const int64_t each = shape.unroll * nestedSteps();
    if (memory == Memory::Shared) {
      shape.recomputes = true;
      return each * shape.threadsX * shape.threadsY * vectorBytes_ <=
             device_.sharedBytesPerBlock * 3 / 4;
    }
    const int64_t carried = each * shape.vector * reductions_.carriedBytes / 4;
    shape.recomputes = shape.align || carried > tune("ROW_CARRIED", kCarriedRegisters) ||
                       each * registers >= kHeldRegisters;
    if (each * registers >= kHeldRegisters) {
      const int64_t threads = shape.threadsX * shape.threadsY;
      shape.minimumBlocks = static_cast<int>(tune(
          "ROW_MINB", device_.registersPerMultiprocessor / (std::max(threads, kBlockThreads) *
                                                            (each * registers + kOtherRegisters))));
    }
    return each * registers <= 2 * kHeldRegisters;
  }

  void stream(bool maySplit) {
    RowShape& shape = shape_;
    shape.streams = shape.recomputes = true;
    shape.heldIn = Memory::Local;
    shape.cluster = shape.threadsY = 1;
    shape.clusterIsNested = nested_ > 1;
    shape.minimumBlocks = 0;
    const int64_t wanted = std::clamp<int64_t>(tune("ST_BYTES", 64) / vectorBytes_, 1, 8);
    const int64_t wide =
        std::min<int64_t>(tune("ST_THREADS", kWideThreads), device_.threadsPerBlock);
    shape.threadsX = std::min(powerOfTwoAtLeast(std::max(ceilDiv(vectors_, wanted),
                                                         std::min(vectors_, shape.fewestThreads))),
                              wide);
    const auto stepsLeft = [&] {
      return ceilDiv(vectors_, shape.threadsX * shape.cluster * wanted);
    };

    const int64_t resident = int64_t{device_.multiprocessors} * device_.threadsPerMultiprocessor;
    const bool worthTwoKernels = static_cast<double>(traffic_.bytes()) > launchCost(device_) / 16;
    if (maySplit && worthTwoKernels && stepsLeft() > 4 && rows_ * shape.threadsX < resident) {
      shape.parts =
          std::min(stepsLeft(), ceilDiv(resident * tune("ST_WAVES", 4), rows_ * shape.threadsX));
      shape.parts = ceilDiv(stepsLeft(), ceilDiv(stepsLeft(), shape.parts));
    } else if (reductions_.passes > 1 || starves(shape.threadsX / 4)) {
      // The more threads share a row, the fewer rows are under way, and the more of a row is still
      // in the cache when the next pass comes.
      while (shape.threadsX < device_.threadsPerBlock && stepsLeft() > 1) shape.threadsX *= 2;
      const int64_t most = device_.blocksPerCluster;
      while (shape.cluster < most && nested_ == 1 && stepsLeft() > 2) shape.cluster *= 2;
    }
    if (nested_ > 1) {
      shape.cluster = std::min<int64_t>(
          {powerOfTwoAtMost(nested_), device_.blocksPerCluster, kPortableCluster});
      if (stepsLeft() == 1) shape.cluster = 1;
      shape.threadsY = std::min(powerOfTwoAtLeast(ceilDiv(nested_, shape.cluster)),
                                device_.threadsPerBlock / shape.threadsX);
    }
    shape.unroll = std::min(wanted, ceilDiv(vectors_, shape.threadsX));
  }

  const FlatFusion& flat_;
  const Reductions& reductions_;
  const Device& device_;
  const Traffic traffic_;
  RowShape shape_;
  int64_t vectors_ = 0;      // in a row
  int64_t vectorBytes_ = 0;  // that are loaded for each
  int64_t rows_ = 0;
  int64_t nested_ = 1;
};

}  // namespace

Proposal proposeRows(const FlatFusion& flat, const Reductions& reductions, const Device& device,
                     SecondKernel second) {
  return RowPlanner(flat, reductions, device).plan(second);
}

}  // namespace fuser
