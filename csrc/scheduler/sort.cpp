// Sorts and top-k, with the reductions and scans along the same axis.
//
// A row lies in the registers of a power of two of threads. Each holds a run of it, since the steps
// of a sorting network that stay within a thread cost no shuffle.
#include <algorithm>

#include "scheduler/tools/row_loops.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kUsualRun = 16;
constexpr int64_t kShortestRun = 4;
constexpr int64_t kLongRow = 1024;
constexpr int64_t kBlockThreads = 128;
constexpr int64_t kMostThreads = 256;  // which bounds the shared memory of group_sort.cuh

int64_t chooseRun(const FlatFusion& flat, int64_t width, int64_t rows, const Device& device) {
  // A thread that holds more drops more of a row by itself.
  const bool selects = std::ranges::all_of(flat.values, [](const FlatValue& value) {
    return value.op.kind != OpKind::Sort || toDouble(value.op.value) > 0;
  });
  int64_t run = selects && width >= kLongRow ? 2 * kUsualRun : kUsualRun;
  while (run > kShortestRun && rows * width / run < residentThreads(device) / 8) run /= 2;
  const int64_t threads = std::min<int64_t>(kMostThreads, device.threadsPerBlock);
  return std::min(std::max(run, width / threads), width);
}

}  // namespace

std::optional<Proposal> proposeSort(const FlatFusion& flat, const Device& device, SecondKernel) {
  const Reductions reductions = analyzeReductions(flat);
  if (reductions.kind != Reductions::Kind::Sort) return std::nullopt;
  const int64_t width = powerOfTwoAtLeast(flat.estimate(reductions.main));
  const int64_t run = chooseRun(flat, width, flat.estimate(reductions.kept(flat)), device);
  RowShape shape{.scheduler = "sort", .vector = static_cast<int>(run), .threadsX = width / run};
  shape.threadsY = rowsTogether(flat, reductions.kept(flat), shape,
                                std::min<int64_t>(kBlockThreads, device.threadsPerBlock));
  return Proposal{Traffic(flat).cost(device, {}), [shape, &device](const FlatFusion& taken) {
                    return scheduleRows(taken, shape, device);
                  }};
}

}  // namespace fuser
