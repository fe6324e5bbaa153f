// The simplifier against brute force: random expressions, at every value of their symbols.
#include "ir/expr.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

namespace fuser {
namespace {

// Two indices, a size, and an index below that size.
using Point = std::array<int64_t, 4>;
using Values = std::vector<int64_t>;  // one for each point

int64_t roundedDown(int64_t a, int64_t b) { return (a - (a % b + b) % b) / b; }

class RandomExprs : public testing::Test {
 protected:
  struct Sample {
    Expr expr;
    Values values;
  };

  RandomExprs() {
    for (int64_t i = 0; i < 4; ++i) {
      for (int64_t j = 0; j < 6; ++j) {
        for (const int64_t size : {2, 5}) {
          for (int64_t k = 0; k < size; ++k) points_.push_back({i, j, size, k});
        }
      }
    }
  }

  int pick(int choices) { return static_cast<int>(random_() % choices); }

  Sample constant(int64_t value) const { return {value, Values(points_.size(), value)}; }

  Sample symbol(int which) const {
    Sample sample{symbols_[which]};
    for (const Point& point : points_) sample.values.push_back(point[which]);
    return sample;
  }

  template <class Plain>
  static Sample apply(const Expr& expr, const Sample& a, const Sample& b, Plain plain) {
    Sample result{expr, a.values};
    std::ranges::transform(a.values, b.values, result.values.begin(), plain);
    return result;
  }

  Sample divisor() { return pick(5) == 0 ? symbol(2) : constant(kFactors[pick(kFactors.size())]); }

  Sample number(int depth) {
    if (depth == 0) return pick(4) == 0 ? constant(pick(17) - 5) : symbol(pick(4));
    const Sample a = number(depth - 1);
    const int op = pick(12);
    const Sample b = op < 6 ? divisor() : number(pick(depth));
    const auto remainder = [](int64_t x, int64_t y) { return x - roundedDown(x, y) * y; };
    if (op < 2) return apply(a.expr / b.expr, a, b, roundedDown);
    if (op < 4) return apply(a.expr % b.expr, a, b, remainder);
    if (op < 7) return apply(a.expr * b.expr, a, b, std::multiplies<>());
    if (op < 10) return apply(a.expr + b.expr, a, b, std::plus<>());
    if (op < 11) return apply(a.expr - b.expr, a, b, std::minus<>());
    return apply(maximum(a.expr, b.expr), a, b,
                 [](int64_t x, int64_t y) { return std::max(x, y); });
  }

  Sample condition(int clauses) {
    const Sample a = number(1 + pick(3));
    const Sample b = number(pick(2));
    const Sample one = pick(4) == 0 ? apply(equal(a.expr, b.expr), a, b, std::equal_to<>())
                                    : apply(less(a.expr, b.expr), a, b, std::less<>());
    if (clauses == 1) return one;
    const Sample rest = condition(clauses - 1);
    return apply(both(one.expr, rest.expr), one, rest, std::logical_and<>());
  }

  Values valuesOf(const Expr& expr) const {
    Values values;
    for (const Point& point : points_) {
      values.push_back(
          evaluate(expr, [&](const Expr& symbol) { return point[symbol.name()[0] - 'a']; }));
    }
    return values;
  }

  static constexpr int kSamples = 1500;
  static constexpr std::array kFactors = {1, 2, 2, 3, 4, 4, 6, 8, 12};
  std::mt19937 random_{1};  // NOLINT(*-msc32-c,*-msc51-cpp)
  std::vector<Point> points_;
  Expr size_ = Expr::symbol("c", {.low = 2});
  std::vector<Expr> symbols_ = {Expr::index("a", 4), Expr::index("b", 6), size_,
                                Expr::index("d", size_)};
};

TEST_F(RandomExprs, KeepTheirValuesAndKnowTheirRangeAndAlignment) {
  for (int i = 0; i < kSamples; ++i) {
    const auto [expr, values] = number(1 + i % 6);
    ASSERT_EQ(valuesOf(expr), values) << expr;
    ASSERT_LE(expr.range().low, std::ranges::min(values)) << expr;
    ASSERT_GE(expr.range().high, std::ranges::max(values)) << expr;
    const int64_t step = alignment(expr, 16);
    ASSERT_TRUE(std::ranges::all_of(values, [&](int64_t x) { return x % step == 0; })) << expr;
  }
}

TEST_F(RandomExprs, ConditionsKeepTheirTruth) {
  for (int i = 0; i < kSamples; ++i) {
    const auto [expr, values] = condition(1 + i % 3);
    ASSERT_EQ(valuesOf(expr), values) << expr;
  }
}

TEST_F(RandomExprs, ForAllImpliesTheConditionAtEveryIndex) {
  for (int i = 0; i < kSamples; ++i) {
    const auto [expr, values] = condition(1 + i % 2);
    const Expr whole = forAll(expr, {symbols_[1], symbols_[3]});
    ASSERT_FALSE(dependsOn(whole, symbols_[1]) || dependsOn(whole, symbols_[3])) << whole;
    ASSERT_TRUE(std::ranges::equal(valuesOf(whole), values, std::less_equal<>())) << expr;
  }
}

TEST(Expr, UsesRangesAndDivisibility) {
  const Expr i = Expr::index("i", 4);
  const Expr j = Expr::index("j", 8);
  const Expr x = Expr::symbol("x", {.low = 0});
  EXPECT_EQ((8 * i + j) / 8, i);
  EXPECT_EQ((8 * i + j) % 8, j);
  EXPECT_EQ(x / 8 * 8 + x % 8, x);
  EXPECT_EQ(x % 20 / 5, x / 5 % 4);
  EXPECT_EQ(less(8 * i + j, 16), less(i, 2));
}

}  // namespace
}  // namespace fuser
