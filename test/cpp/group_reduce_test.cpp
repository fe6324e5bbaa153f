// GroupReduce for many shapes of group, in the emulator and through NVRTC.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>

#include "kernel_runner.h"
#include "support/text.h"

namespace fuser {
namespace {

struct Shape {
  int x, y;
  bool alongX, alongY;
  int cluster, elements;
};

constexpr int kCalls = 5;  // enough for slots and mbarriers to be used again

// Three sites in a loop, with states of 1, 3 and 4 words. Each thread stores all that it is given.
KernelSource sourceFor(const Shape& s) {
  return {.name = "k",
          .code = str("constexpr int X = ", s.x, ", Y = ", s.y, ", N = ", s.elements, ";\n",
                      "using T = ThreadGroup<X, Y, ", s.alongX, ", ", s.alongY, ", ", s.cluster,
                      ">;\n", R"(
  FUSER_KERNEL(X * Y, 1) k(const float* __restrict__ in, float* __restrict__ out, int calls) {
    GroupReduce<Sum, float, T, 0> sum;
    GroupReduce<Welford, MomentsOf<float>, T, 1> moments;
    GroupReduce<ArgMax, IndexedOf<float>, T, 2> argMax;
    if (T::kBlocks > 1) clusterArrive(), clusterWait();
    const int thread = (blockIdx.x * Y + threadIdx.y) * X + threadIdx.x;
    for (int call = 0; call < calls; ++call) {
      const int first = (thread * calls + call) * N;
      float a[N];
      MomentsOf<float> b[N];
      IndexedOf<float> c[1] = {{load(in + first), thread}};
      FUSER_UNROLL for (int i = 0; i < N; ++i) a[i] = load(in + first + i), b[i] = {a[i], 0, 1};
      sum(a);
      moments(b);
      argMax(c);
      FUSER_UNROLL for (int i = 0; i < N; ++i) {
        const float results[4] = {a[i], b[i].field0, b[i].field1, 1.0f * c[0].field1};
        storeVector<4>(out + 4 * (first + i), results);
      }
    }
  })"),
          .threadsX = s.x,
          .threadsY = s.y,
          .clusterBlocks = s.cluster};
}

class GroupReduce : public testing::TestWithParam<Shape> {};

TEST_P(GroupReduce, GivesEveryMemberTheSameRightResult) {
  const Shape s = GetParam();
  const int threads = 2 * s.cluster * s.x * s.y;
  const int width = kCalls * s.elements;
  std::vector<float> in(static_cast<size_t>(threads) * width), out(4 * in.size());
  for (size_t i = 0; i < in.size(); ++i) in[i] = static_cast<float>(i * 2654435761U % 101);
  Arguments().in(in).out(out).scalar(kCalls).run(sourceFor(s), 2 * s.cluster);

  std::map<std::tuple<int, int, int>, std::vector<int>> groups;
  for (int t = 0; t < threads; ++t) {
    groups[{t / (s.cluster * s.x * s.y), s.alongX ? 0 : t % s.x, s.alongY ? 0 : t / s.x % s.y}]
        .push_back(t);
  }
  for (const auto& [key, members] : groups) {
    for (int i = 0; i < width; ++i) {
      const int leading = i - i % s.elements;
      double sum = 0, squares = 0;
      int best = members[0];
      for (const int t : members) {
        sum += in[t * width + i];
        squares += in[t * width + i] * in[t * width + i];
        if (in[t * width + leading] > in[best * width + leading]) best = t;
      }
      const double mean = sum / static_cast<double>(members.size());
      const float* result = &out[4 * (members[0] * width + i)];
      ASSERT_EQ(result[0], sum);
      ASSERT_NEAR(result[1], mean, 1e-3);
      ASSERT_NEAR(result[2], squares - sum * mean, 1e-5 * squares);
      ASSERT_EQ(result[3], best);
      for (const int t : members) ASSERT_EQ(std::memcmp(&out[4 * (t * width + i)], result, 16), 0);
    }
  }
}

const Shape kShapes[] = {// Within a warp.
                         {1, 5, true, false, 1, 2},
                         {8, 5, true, false, 1, 2},
                         {32, 4, true, false, 1, 1},
                         {4, 4, true, true, 1, 1},
                         {1, 16, false, true, 1, 1},
                         // Whole warps, with few and with many elements.
                         {128, 2, true, false, 1, 2},
                         {224, 1, true, false, 1, 1},
                         {16, 32, true, true, 1, 1},
                         {256, 2, true, false, 1, 32},
                         // Along y.
                         {32, 8, false, true, 1, 32},
                         {8, 32, false, true, 1, 8},
                         {64, 3, false, true, 1, 3},
                         // Odd blocks.
                         {5, 7, true, false, 1, 9},
                         {5, 7, false, true, 1, 9},
                         {4, 9, false, true, 1, 1},
                         {33, 3, true, true, 1, 2},
                         // Clusters, in one phase and in several.
                         {64, 1, true, false, 16, 1},
                         {32, 2, true, false, 5, 2},
                         {8, 4, true, false, 4, 8},
                         {32, 4, false, true, 8, 8},
                         {7, 3, true, true, 3, 1},
                         {37, 1, false, false, 16, 2}};

INSTANTIATE_TEST_SUITE_P(Shapes, GroupReduce, testing::ValuesIn(kShapes), [](const auto& test) {
  const Shape& s = test.param;
  return str(s.x, 'x', s.y, "_along", s.alongX ? "X" : "", s.alongY ? "Y" : "", "_cluster",
             s.cluster);
});

TEST(GroupReduceOffline, CompilesWithoutSpills) {
  for (const Shape& shape : {Shape{128, 2, true, false, 8, 1}, Shape{8, 32, false, true, 1, 4}}) {
    const auto kernel = compileOne(sourceFor(shape), offlineTarget("sm_90"));
    EXPECT_GT(kernel->registers(), 0);
    EXPECT_EQ(kernel->spillBytes(), 0);
  }
}

}  // namespace
}  // namespace fuser
