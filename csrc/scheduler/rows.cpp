// Reductions and scans along the innermost axis, and normalizations over it.
//
// A row that is needed once streams through a block, or through many if there are few rows. A
// normalization keeps its row in a persistent buffer: the registers of a block or of a cluster if
// it fits, else their shared memory. A row too large for that is read once for each pass.
#include "scheduler/tools/row_loops.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int64_t kBlockThreads = 128;  // that short rows are gathered into
constexpr int64_t kLightThreads = 512;  // or up to this many, until a block moves:
constexpr int64_t kLeastBlockBytes = 3000;
constexpr int64_t kWideThreads = 256;
constexpr int64_t kPersistentRegisters = 32;  // of a wide block, four of which then fit at once
constexpr int64_t kOtherRegisters = 32;
constexpr int64_t kCarriedRegisters = 40;  // past that, passes recompute from the packed loads
constexpr int64_t kStreamedBytes = 64;     // that a thread asks for at once
constexpr int64_t kPortableCluster = 8;
constexpr int64_t kMostNestedSteps = 8;
constexpr int64_t kStagedBytes = 64;  // for each thread
constexpr int64_t kMostStagedScalars = 16;

class RowPlanner {
 public:
  RowPlanner(const FlatFusion& flat, const Reductions& reductions, const Device& device)
      : flat_(flat),
        reductions_(reductions),
        device_(device),
        traffic_(flat),
        vectors_(describeRows(flat, reductions, traffic_, device, shape_)),
        vectorBytes_(fullLoadBytes(flat) * shape_.vector),
        rows_(flat.estimate(reductions.kept(flat))),
        nested_(flat.estimate(reductions.nested)),
        wide_(std::min<int64_t>(kWideThreads, device.threadsPerBlock)) {
    FUSER_REFUSE_UNLESS(flat.volume(reductions.nested).isConstant(),
                        "a nested reduction's extent is not constant");
    shape_.clusterIsNested = nested_ > 1;
  }

  Proposal plan(SecondKernel second) {
    const bool needsAgain = reductions_.passes > 1;
    if (shape_.staging) {
      coverStagedRow();
      shape_.scheduler = needsAgain ? "normalization" : "reduction";
    } else if ((needsAgain || reductions_.scansBothWays()) && persist()) {
      shape_.scheduler = "normalization";
    } else {
      FUSER_REFUSE_UNLESS(!reductions_.scansBothWays(), "a row is too long to scan both ways");
      stream(reductions_.broadcastBack == 0 && nested_ == 1 && !reductions_.scans() &&
             second == SecondKernel::Allowed);
      shape_.scheduler = needsAgain ? "streaming normalization" : "reduction";
    }
    if (reductions_.scans()) shape_.scheduler = "scan";
    FUSER_REFUSE_UNLESS(nestedSteps() <= kMostNestedSteps,
                        "a nested reduction is too long for a cluster");
    const int64_t threads =
        rows_ * shape_.splitFactor * shape_.cluster * shape_.threadsX * shape_.threadsY;
    if (nested_ == 1 && shape_.cluster == 1 && shape_.persistentIn == Memory::Local) {
      shape_.threadsY = rowsTogether(flat_, reductions_.kept(flat_), shape_, blockThreads(threads));
    }

    const int rereads = shape_.streams ? reductions_.passes - 1 : 0;
    Traffic::Usage usage{.extraBytes = static_cast<double>(rereads * traffic_.readBytes()) +
                                       lostToShortRuns() + lostToCluster(),
                         .inFlight = static_cast<double>(threads * shape_.unroll * vectorBytes_)};
    usage.tiled = shape_.staging && shape_.staging->transposes;
    if (reductions_.scans() && shape_.cluster > 1)
      usage.blocks = static_cast<double>(rows_ * shape_.cluster);
    const double cost = traffic_.cost(device_, usage);
    return {cost + (shape_.splitFactor > 1 ? launchCost(device_) : 0),
            [shape = shape_, &device = device_](const FlatFusion& taken) {
              return scheduleRows(taken, shape, device);
            }};
  }

 private:
  // For each vector: its loads, or if they are more, the states of its scans.
  int64_t heldBytes() const {
    return std::max(vectorBytes_, scannedBytes(flat_) * shape_.vector / 2);
  }

  int64_t nestedSteps() const { return ceilDiv(nested_, shape_.threadsY * shape_.cluster); }

  // A GPU starts about one block a cycle, so blocks that each move little cannot keep memory busy.
  int64_t blockThreads(int64_t threads) const {
    int64_t together = kBlockThreads;
    const int64_t bytesEach = traffic_.bytes() / std::max<int64_t>(threads, 1);
    while (threads > 4 * residentThreads(device_) && together < kLightThreads &&
           together * bytesEach < kLeastBlockBytes) {
      together *= 2;
    }
    return std::min<int64_t>(together, device_.threadsPerBlock);
  }

  // Other rows may lie between the runs of a row.
  double lostToShortRuns() const {
    const AxisSet run = reductions_.innermostRun(flat_);
    return run == reductions_.main ? 0 : traffic_.lostToRuns(shape_.threadsY * flat_.estimate(run));
  }

  // The blocks of a cluster start together, and wait for the slowest.
  double lostToCluster() const {
    // No load of a scan is on its way while its blocks wait for each other, which each step does.
    if (shape_.streams && reductions_.scans() && shape_.cluster > 1)
      return 0.75 * static_cast<double>(traffic_.bytes());
    if (shape_.streams && nested_ == 1) return 0;  // it gains as much from the cache
    return static_cast<double>(traffic_.bytes() * (shape_.cluster - 1)) / 64;
  }

  // A staged row is short enough that this always finds a cover.
  void coverStagedRow() {
    const int64_t wanted = std::min(timesWithin(kStagedBytes, vectorBytes_), kMostStagedScalars);
    coverRow({vectors_, wanted, 2 * kMostStagedScalars, device_.threadsPerBlock}, shape_);
  }

  // Whether the GPU would stand mostly idle with this many threads for each row.
  bool starves(int64_t threads) const { return rows_ * threads < residentThreads(device_) / 8; }

  // Finds room for the persistent buffer. In shared memory it leaves room for three blocks on a
  // multiprocessor, or as a last resort two.
  bool persist() {
    const int64_t inRegisters = device_.registersPerMultiprocessor / 2;
    const int64_t inShared = device_.sharedBytesPerMultiprocessor * 5 / 16;
    const int64_t largest = device_.blocksPerCluster;
    // A nested reduction keeps more in registers than the row, so few such blocks fit at once.
    const int64_t largestInRegisters = nested_ > 1 ? 1 : std::min(largest, kPortableCluster);
    if (chooseCluster(inRegisters, largestInRegisters) && persistInRegisters()) return true;
    if (reductions_.scans()) return false;  // they hold the row in registers
    return (chooseCluster(inShared, largest) && persistInShared()) ||
           (chooseCluster(inShared * 3 / 2, largest) && persistInShared());
  }

  // Chooses a cluster, of at most `largest` blocks, in which none holds more than `bytes`.
  bool chooseCluster(int64_t bytes, int64_t largest) {
    const int64_t least = ceilDiv(vectors_ * vectorBytes_ * nested_, bytes);
    shape_.cluster = nested_ > 1 ? least : powerOfTwoAtLeast(least);
    // Each block takes an equal share of the nested axes, if that can be had.
    for (int64_t even = std::min<int64_t>(2 * least, device_.blocksPerCluster);
         nested_ > 1 && even >= least; --even) {
      if (nested_ % even == 0) shape_.cluster = even;
    }
    return least <= largest && shape_.cluster <= (nested_ > 1 ? nested_ : largest);
  }

  int64_t blockVectors() const {
    return nested_ > 1 ? vectors_ : ceilDiv(vectors_, shape_.cluster);
  }

  bool cover(int64_t wanted, int64_t mostUnroll) {
    if (!coverRow({blockVectors(), wanted, mostUnroll, device_.threadsPerBlock}, shape_))
      return false;
    const int64_t nestedPerBlock = ceilDiv(nested_, shape_.cluster);
    shape_.threadsY =
        ceilDiv(nestedPerBlock, ceilDiv(nestedPerBlock, timesWithin(wide_, shape_.threadsX)));
    return nestedSteps() <= kMostNestedSteps;
  }

  bool persistInRegisters() {
    shape_.persistentIn = Memory::Local;
    // Each load takes a whole register, however narrow.
    const int64_t perVector = std::max<int64_t>(heldBytes() / 4, count(fullLoads(flat_)));
    // Each further pass makes a row wait longer, so more and lighter threads take over.
    const int64_t usual = timesWithin(
        kPersistentRegisters / (reductions_.passes > 2 && !shape_.align ? 4 : 2), perVector);
    const int64_t wanted = starves(timesWithin(shape_.cluster * blockVectors(), usual))
                               ? ceilDiv(blockVectors(), device_.threadsPerBlock / 2)
                               : std::max(usual, ceilDiv(blockVectors(), wide_));
    if (!cover(wanted, timesWithin(kPersistentRegisters + (shape_.align ? 0 : 8), perVector)))
      return false;

    const int64_t vectors = shape_.unroll * nestedSteps();
    const int64_t registers = vectors * perVector;
    const int64_t carried = vectors * shape_.vector * reductions_.carriedBytes / 4;
    shape_.recomputes =
        shape_.align || carried > kCarriedRegisters || registers >= kPersistentRegisters;
    if (registers > 2 * kPersistentRegisters) return false;
    if (registers >= kPersistentRegisters) {
      const int64_t threads = std::max(shape_.threadsX * shape_.threadsY, kBlockThreads);
      shape_.minimumBlocks = static_cast<int>(device_.registersPerMultiprocessor /
                                              (threads * (registers + kOtherRegisters)));
    }
    return true;
  }

  bool persistInShared() {
    shape_.persistentIn = Memory::Shared;
    shape_.recomputes = true;
    // Weights come from the L2 cache as they are needed, and more threads hide that wait.
    const bool weighted = std::ranges::any_of(traffic_.accesses(), [&](const Access& access) {
      return access.axes != flat_.allAxes() && (access.axes & only(count(flat_.axes) - 1)) != 0;
    });
    const int64_t wanted = ceilDiv(blockVectors(), weighted ? 2 * wide_ : wide_);
    if (!cover(wanted, 2 * wanted)) return false;
    // The reductions need shared memory too: see group_reduce.cuh.
    const int64_t threads = shape_.threadsX * shape_.threadsY;
    const int64_t all = device_.sharedBytesPerBlock;
    const int64_t reserved =
        std::max(all / 4, std::min<int64_t>(64 * threads, 24 << 10) + all / 16);
    return shape_.unroll * nestedSteps() * threads * vectorBytes_ <= all - reserved;
  }

  void stream(bool maySplit) {
    RowShape& shape = shape_;
    shape.streams = shape.recomputes = true;
    shape.persistentIn = Memory::Local;
    shape.cluster = shape.threadsY = 1;
    const int64_t wanted = std::min<int64_t>(timesWithin(kStreamedBytes, heldBytes()), 8);
    const int64_t needed =
        std::max(ceilDiv(vectors_, wanted), std::min(vectors_, shape.fewestThreads));
    shape.threadsX = std::min(powerOfTwoAtLeast(needed), wide_);
    const auto steps = [&] { return ceilDiv(vectors_, shape.threadsX * shape.cluster * wanted); };

    const int64_t resident = residentThreads(device_);
    const bool worthTwoKernels = static_cast<double>(traffic_.bytes()) > launchCost(device_) / 16;
    if (maySplit && worthTwoKernels && steps() > 4 && rows_ * shape.threadsX < resident) {
      // Blocks for four times the GPU, so that the last to finish keep few waiting.
      shape.splitFactor =
          ceilDiv(steps(), ceilDiv(steps(), ceilDiv(4 * resident, rows_ * shape.threadsX)));
    } else if (reductions_.scans() && reductions_.passes == 1) {
      // Each further warp or block of a row makes the others wait, so only idle ones join in.
      const auto isIdle = [&] {
        return rows_ * shape.threadsX * shape.cluster < resident / 4 && steps() > 1;
      };
      while (isIdle() && shape.threadsX < std::min<int64_t>(2 * wide_, device_.threadsPerBlock))
        shape.threadsX *= 2;
      while (isIdle() && shape.cluster < device_.blocksPerCluster) shape.cluster *= 2;
    } else if (reductions_.passes > 1 || starves(shape.threadsX / 4)) {
      // The more threads share a row, the fewer rows are under way, and the more of a row is still
      // in the cache when the next pass comes.
      while (shape.threadsX < device_.threadsPerBlock && steps() > 1) shape.threadsX *= 2;
      while (shape.cluster < device_.blocksPerCluster && nested_ == 1 && steps() > 2)
        shape.cluster *= 2;
    }
    if (nested_ > 1) {
      if (steps() > 1)
        shape.cluster = std::min<int64_t>(
            {powerOfTwoAtMost(nested_), device_.blocksPerCluster, kPortableCluster});
      shape.threadsY = std::min(powerOfTwoAtLeast(ceilDiv(nested_, shape.cluster)),
                                device_.threadsPerBlock / shape.threadsX);
      // Of several smaller blocks on a multiprocessor, one loads while another reduces.
      while (shape.threadsX * shape.threadsY > kWideThreads && shape.threadsY > 1 &&
             2 * shape.cluster <= std::min<int64_t>(device_.blocksPerCluster, kPortableCluster)) {
        shape.threadsY /= 2;
        shape.cluster *= 2;
      }
    }
    shape.unroll = std::min(wanted, ceilDiv(vectors_, shape.threadsX));
  }

  const FlatFusion& flat_;
  const Reductions& reductions_;
  const Device& device_;
  const Traffic traffic_;
  RowShape shape_;
  const int64_t vectors_;      // in a row
  const int64_t vectorBytes_;  // that are loaded for each
  const int64_t rows_;
  const int64_t nested_;
  const int64_t wide_;
};

}  // namespace

std::optional<Proposal> proposeRows(const FlatFusion& flat, const Device& device,
                                    SecondKernel second) {
  const Reductions reductions = analyzeReductions(flat);
  if (reductions.kind != Reductions::Kind::Rows) return std::nullopt;
  return RowPlanner(flat, reductions, device).plan(second);
}

}  // namespace fuser
