// Where repeats move to, and how much math that saves. test_repeats.py checks the values.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>

#include "passes/post_dominators.h"
#include "test_fusion.h"

namespace fuser {
namespace {

class Repeats : public TestFusion {
 protected:
  void TearDown() override { unsetenv("TORCH_FUSER_DISABLE"); }

  static Tensor* twice(Tensor* tensor, int axis) { return repeat(tensor, axis, 2, Repeat::Tile); }
  static Tensor* add(Tensor* a, Tensor* b) { return math(Math::Add, {a, b}); }
  static Tensor* swapHalves(Tensor* tensor) {
    return cat({slice(tensor, 1, 64, 64), slice(tensor, 1, 0, 64)}, 1);
  }

  // What the function runs on once the repeats have moved.
  Shape shapeOf(Math function) {
    moveRepeats(fusion);
    for (const Tensor* tensor : fusion.sorted()) {
      if (tensor->op.kind == OpKind::Math && tensor->op.math == function) return tensor->shape();
    }
    return {};
  }

  int64_t countOf(OpKind kind) const {
    return std::ranges::count(fusion.sorted(), kind, [](const Tensor* t) { return t->op.kind; });
  }

  Tensor* x = input({8, 128});
};

TEST_F(Repeats, PassMath) {
  output(sine(twice(x, 0)));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{8, 128}));
  EXPECT_EQ(run().kernels, 1);
}

TEST_F(Repeats, PassASliceAndAPadOfAnotherAxis) {
  output(sine(pad(slice(twice(x, 0), 1, 8, 32, 2), 1, 3, -1, 0.0)));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{8, 34}));
  EXPECT_EQ(run().kernels, 1);
}

TEST_F(Repeats, PassToWhereTheirPathsMeet) {
  output(sine(swapHalves(twice(x, 0))));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{8, 128}));
  EXPECT_EQ(countOf(OpKind::Expand), 1);
  EXPECT_EQ(run().kernels, 1);
}

TEST_F(Repeats, StayIfOnePathToThereIsBlocked) {
  Tensor* repeated = twice(x, 0);
  output(add(sine(repeated), flip(repeated, 0)));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{16, 128}));
}

TEST_F(Repeats, StopAtASliceOfTheirAxis) {
  output(cosine(slice(sine(twice(x, 1)), 1, 8, 192)));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{8, 128}));
  EXPECT_EQ(shapeOf(Math::Cos), (Shape{8, 192}));
  EXPECT_EQ(run().kernels, 1);
}

TEST_F(Repeats, PassABroadcastOperandButNotARealOne) {
  output(cosine(add(sine(add(twice(input({8}), 0), input({1}))), input({16}))));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{8}));
  EXPECT_EQ(shapeOf(Math::Cos), (Shape{16}));
  EXPECT_EQ(run().kernels, 1);
}

TEST_F(Repeats, MoveTogetherIfEqual) {
  Tensor* row = expand(input({1, 128}), {16, 128});
  output(sine(cat({add(twice(x, 0), cosine(twice(input({8, 128}), 0))), row}, 1)));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{8, 256}));
  EXPECT_EQ(shapeOf(Math::Cos), (Shape{8, 128}));
}

TEST_F(Repeats, DifferIfOneIsTiledAndOneInterleaved) {
  output(sine(add(twice(x, 0), repeat(x, 0, 2, Repeat::Interleave))));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{16, 128}));
}

TEST_F(Repeats, OfTwoAxesBothMove) {
  output(sine(twice(twice(x, 0), 1)));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{8, 128}));
}

TEST_F(Repeats, AreSeenThroughAClone) {
  output(sine(reshape(copy(expand(unsqueeze(x, {1}), {8, 4, 128})), {32, 128})));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{8, 128}));
}

TEST_F(Repeats, StopAtAnOutput) {
  Tensor* y = sine(twice(x, 0));
  output(y);
  output(cosine(y));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{8, 128}));
  EXPECT_EQ(shapeOf(Math::Cos), (Shape{16, 128}));
}

TEST_F(Repeats, StopAtARandomOp) {
  Tensor* zero = constant(fusion, int64_t{0}, DType::Int64);
  output(math(Math::Uniform, {zero, zero, zero, zero, twice(x, 0)}));
  EXPECT_EQ(shapeOf(Math::Uniform), (Shape{16, 128}));
}

TEST_F(Repeats, AreWhatACatWithItselfBecomes) {
  output(sine(cat({x, x}, 1)));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{8, 128}));
  EXPECT_EQ(countOf(OpKind::Cat) + countOf(OpKind::Pad), 0);
  EXPECT_EQ(run().kernels, 1);
}

TEST_F(Repeats, PassThousandsOfDiamonds) {
  Tensor* y = twice(x, 0);
  for (int i = 0; i < 5000; ++i) y = add(cosine(y), y);  // 2^5000 paths
  output(sine(y));
  EXPECT_EQ(shapeOf(Math::Sin), (Shape{8, 128}));
}

TEST_F(Repeats, PostDominatorsAreWhereAllPathsMeet) {
  Tensor* start = sine(x);
  Tensor* longWay = start;
  for (int i = 0; i < 37; ++i) longWay = cosine(longWay);
  Tensor* meeting = add(longWay, sine(start));
  Tensor* end = meeting;
  for (int i = 0; i < 21; ++i) end = cosine(end);
  output(end);
  output(cosine(x));
  const PostDominators tree(fusion);
  EXPECT_EQ(tree.parent(*start), meeting);
  EXPECT_EQ(tree.parent(*x), nullptr);
  EXPECT_EQ(tree.parent(*end), nullptr);
}

// The sines that are executed for each distinct one, with an optimization turned off.
class SavedMath : public Repeats,
                  public testing::WithParamInterface<std::pair<const char*, int64_t>> {};

TEST_P(SavedMath, OfACatWithItself) {
  setenv("TORCH_FUSER_DISABLE", GetParam().first, 1);
  Tensor* y = sine(input({4096, 128}));
  output(add(cat({y, y}, 1), input({4096, 1})));
  Work work = run();
  EXPECT_EQ(work.kernels, 1);
  EXPECT_EQ(work.executed[Math::Sin], GetParam().second * 4096 * 128);
}

INSTANTIATE_TEST_SUITE_P(Without, SavedMath,
                         testing::Values(std::pair("tile_columns", 1),
                                         std::pair("ending_repeat", 2),
                                         std::pair("move_repeats", 2)));

TEST_F(Repeats, ASplitCancelsAgainstACat) {
  output(slice(cat({sine(x), cosine(input({8, 64}))}, 1), 1, 0, 128));
  Work work = run();
  EXPECT_EQ(work.executed[Math::Sin], 8 * 128);
  EXPECT_EQ(work.executed[Math::Cos], 0);
}

TEST_F(Repeats, EmptyTensorsAndDeadCodeVanish) {
  cosine(x);
  Tensor* nothing = cosine(input({0, 128}));
  output(nothing);
  output(sine(cat({nothing, x}, 0)));
  EXPECT_EQ(fusion.sorted().size(), 2);
  Work work = run();
  EXPECT_EQ(work.kernels, 1);
  EXPECT_EQ(work.executed[Math::Cos], 0);
}

}  // namespace
}  // namespace fuser
