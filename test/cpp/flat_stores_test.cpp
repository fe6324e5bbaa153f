// Stores with masks, data as addresses and atomic adds, through each scheduler and the emulator.
#include <gmock/gmock.h>

#include <numeric>

#include "flat/passes.h"
#include "flat_fixture.h"
#include "runtime/plan.h"
#include "support/error.h"

namespace fuser {
namespace {

using Floats = std::vector<float>;
using testing::ElementsAre;

class Workspace final : public Allocator {
 public:
  void* result(DType, std::span<const int64_t>, std::span<const int64_t>) override {
    throw InternalError("every buffer of these tests is an input");
  }
  void* workspace(size_t bytes) override {
    memory_.resize(bytes);
    return memory_.data();
  }

 private:
  std::vector<char> memory_;
};

class FlatStores : public FlatFixture {
 protected:
  // Buffer 0 and value 0 are x: small whole numbers, whose sums are exact in any order.
  void start(int rows, int columns) {
    setAxes(rows, columns);
    for (int i = 0; i < rows * columns; ++i) x.push_back(static_cast<float>(i % 7));
    load(buffer(count(x)), position);
  }

  // Returns the scheduler of each kernel. Each also has to compile for a GPU.
  std::vector<std::string> run(std::vector<void*> others) {
    const Target& target = emulatorTarget();
    verify(flat, "the test");
    runFlatPasses(flat, target.device);
    auto plan = std::make_shared<Plan>();
    std::vector<std::string> schedulers;
    for (const ScheduledKernel& scheduled : propose(flat, target.device).schedule(flat)) {
      PlannedKernel& kernel = plan->kernels.emplace_back(planKernel(scheduled, "k", target.device));
      kernel.kernel = compileKernels({&kernel.source, 1}, target)[0];
      EXPECT_EQ(compileKernels({&kernel.source, 1}, offlineTarget("sm_90"))[0]->spillBytes(), 0);
      schedulers.push_back(kernel.scheduler);
      code += kernel.source.code;
    }
    plan->buffers = fusion.buffers;
    std::vector<TensorArgument> tensors = {{.data = x.data()}};
    for (void* data : others) tensors.push_back({.data = data});
    Workspace workspace;
    bindPlan(plan, {})->run({.tensors = tensors, .target = &target}, workspace);
    return schedulers;
  }

  Floats x;
  std::string code;
};

TEST_F(FlatStores, AMaskThatCutsAVectorLeavesTheRestAlone) {
  start(5, 24);
  flat.stores = {{0, buffer(120), position, flat.allAxes(), less(column, 10)}};
  Floats out(120, -1);
  EXPECT_THAT(run({out.data()}), ElementsAre("pointwise"));
  EXPECT_THAT(code, testing::HasSubstr("storeVector<4>"));
  for (int i = 0; i < 120; ++i) EXPECT_EQ(out[i], i % 24 < 10 ? x[i] : -1) << i;
}

TEST_F(FlatStores, AMaskedStoreGoesThroughATransposingTile) {
  start(40, 72);
  flat.stores = {{0, buffer(2880), position, flat.allAxes()},
                 {0, buffer(2880), column * 40 + row, flat.allAxes(), less(row, column)}};
  Floats same(2880), upper(2880, -1);
  EXPECT_THAT(run({same.data(), upper.data()}), ElementsAre("transpose"));
  for (int i = 0; i < 2880; ++i)
    ASSERT_EQ(upper[i % 72 * 40 + i / 72], i / 72 < i % 72 ? x[i] : -1) << i;
}

TEST_F(FlatStores, ANormalizedRowGoesWhereDataSays) {
  start(6, 100);
  const int shifted = builder.math(Math::Sub, {0, rowSum(0)}, DType::Float);
  const int index = load(buffer(6, DType::Int64), row);
  const Expr picked = Expr::index("picked", 6);
  flat.stores = {{shifted,
                  buffer(600),
                  picked * 100 + column,
                  flat.allAxes(),
                  1,
                  StoreMode::Set,
                  {index},
                  {picked}}};
  std::vector<int64_t> order = {3, 0, 5, 1, 4, 2};
  Floats out(600);
  EXPECT_THAT(run({order.data(), out.data()}), ElementsAre("normalization"));
  for (int i = 0; i < 600; ++i) {
    const float sum = std::accumulate(&x[i - i % 100], &x[i - i % 100] + 100, 0.0F);
    ASSERT_EQ(out[order[i / 100] * 100 + i % 100], x[i] - sum) << i;
  }
}

TEST_F(FlatStores, RepeatedIndicesAddUp) {
  start(9, 37);
  const int index = load(buffer(333, DType::Int64), position);
  const Expr bin = Expr::index("bin", 5);
  const int one = builder.constant(int64_t{1}, DType::Int64);
  flat.stores = {
      {0, buffer(5), bin, flat.allAxes(), 1, StoreMode::Add, {index}, {bin}},
      {one, buffer(5, DType::Int64), bin, flat.allAxes(), 1, StoreMode::Add, {index}, {bin}}};
  std::vector<int64_t> bins, counts(5), wantedCounts(5);
  Floats sums(5, 100), wantedSums(5, 100);
  for (int i = 0; i < 333; ++i) {
    bins.push_back(i * i % 5);
    wantedSums[bins[i]] += x[i];
    ++wantedCounts[bins[i]];
  }
  run({bins.data(), sums.data(), counts.data()});
  EXPECT_EQ(sums, wantedSums);
  EXPECT_EQ(counts, wantedCounts);
}

// Every thread of a row has its sum, and threads past the last row have one too.
TEST_F(FlatStores, AValueThatManyThreadsHaveIsAddedOnce) {
  start(7, 200);
  flat.stores = {{rowSum(0), buffer(1), 0, only(0), 1, StoreMode::Add}};
  Floats total = {0};
  EXPECT_THAT(run({total.data()}), ElementsAre("reduction"));
  EXPECT_EQ(total[0], std::accumulate(x.begin(), x.end(), 0.0F));
}

// The loops run over both axes, and one store has only the columns.
TEST_F(FlatStores, AStoreWithFewerAxesIsAddedOnce) {
  start(7, 10);
  const int first = load(0, column);
  flat.stores = {{0, buffer(70), position, flat.allAxes()},
                 {first, buffer(10), column, only(1), 1, StoreMode::Add}};
  Floats same(70), added(10);
  run({same.data(), added.data()});
  EXPECT_EQ(added, Floats(x.begin(), x.begin() + 10));
}

TEST_F(FlatStores, AKernelCannotAddToWhatItReads) {
  start(4, 8);
  flat.stores = {{0, 0, position, flat.allAxes(), 1, StoreMode::Add}};
  EXPECT_THROW(runFlatPasses(flat, {}), Refusal);
}

}  // namespace
}  // namespace fuser
