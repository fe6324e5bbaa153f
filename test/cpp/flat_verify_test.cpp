// The printer of the flat IR, and each rule of its verifier.
#include <gmock/gmock.h>

#include <cstdlib>

#include "flat/passes.h"
#include "flat_fixture.h"
#include "support/error.h"

namespace fuser {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

// x / sum(x), added to the rows that an index picks.
class FlatVerify : public FlatFixture {
 protected:
  static constexpr int kX = 0, kSum = 1, kQuotient = 2, kIndex = 3;

  FlatVerify() {
    setAxes(4, 8);
    load(buffer(32), position);
    builder.math(Math::Div, {kX, rowSum(kX)}, DType::Float);
    load(buffer(4, DType::Int64), row);
    const Expr picked = Expr::index("picked", 2);
    flat.stores = {{kSum, buffer(4), row, only(0)},
                   {kQuotient,
                    buffer(16),
                    picked * 8 + column,
                    flat.allAxes(),
                    less(column, 5),
                    StoreMode::Add,
                    {kIndex},
                    {picked}}};
  }

  void expectFault(const std::string& fault, const std::function<void(FlatFusion&)>& damage) {
    FlatFusion broken = flat;
    damage(broken);
    EXPECT_THAT([&] { verify(broken, "the test"); },
                ThrowsMessage<InternalError>(HasSubstr("after the test: " + fault + "\naxes ")));
  }
};

TEST_F(FlatVerify, ItPrintsAndIsWellFormed) {
  EXPECT_NO_THROW(verify(flat, "the test"));
  EXPECT_THAT(toString(flat), testing::MatchesRegex(R"(axes row < 4, column < 8
v0: float32\[row, column\] = read<.*>\(\) from buffer 0
v1: float32\[row\] = sum\(v0\) over \[column\]
v2: float32\[row, column\] = divide\(v0, v1\)
v3: int64\[row\] = read<row>\(\) from buffer 1
store v1\[row\] to buffer 2 at row
add_to v2\[row, column\] to buffer 3 at .*8 \* picked.* if .*column.* with v3 as picked
)"));
}

TEST_F(FlatVerify, TheKernel) {
  expectFault("there are too many axes", [](auto& f) { f.axes.resize(kMaxAxes + 1); });
  const char* notOwn = "an axis is not an index symbol of its own";
  expectFault(notOwn, [](auto& f) { f.axes[1] = f.axes[0]; });
  expectFault(notOwn, [](auto& f) { f.axes[1] = f.axes[1] + 1; });
  expectFault("nothing is stored", [](auto& f) { f.stores.clear(); });
}

TEST_F(FlatVerify, Operands) {
  expectFault("v2 is of a kind that flattening removes",
              [](auto& f) { f.values[kQuotient].op.kind = OpKind::Reshape; });
  expectFault("v2 uses a value that is not defined before it",
              [](auto& f) { f.values[kQuotient].operands[1] = kQuotient; });
  expectFault("v2 has the wrong number of operands",
              [](auto& f) { f.values[kQuotient].operands.pop_back(); });
  expectFault("v0 has a formula with an unknown index",
              [](auto& f) { f.values[kX].op.expr = Expr::index("row", 5); });
}

TEST_F(FlatVerify, Axes) {
  expectFault("v0 has an axis that the kernel lacks",
              [](auto& f) { f.values[kX].axes |= only(2); });
  expectFault("v0 varies along an axis that it does not list",
              [](auto& f) { f.values[kX].axes = only(0); });
  expectFault("v2 varies along an axis that it does not list",
              [](auto& f) { f.values[kQuotient].axes = only(0); });
  expectFault("v1 keeps an axis that it reduces", [](auto& f) { f.values[kSum].axes |= only(1); });
  expectFault("v3 reduces, but is no reduction",
              [](auto& f) { f.values[kIndex].reduced = only(1); });
}

TEST_F(FlatVerify, BuffersAndTypes) {
  expectFault("v0 has no buffer", [](auto& f) { f.values[kX].buffer = 9; });
  expectFault("v2 has a buffer, but is no load", [](auto& f) { f.values[kQuotient].buffer = 0; });
  expectFault("v0 has the wrong type", [](auto& f) { f.values[kX].type = DType::Half; });
  expectFault("v1 has the wrong type",
              [](auto& f) { f.values[kSum].op.reducer = Reducer::Moments; });
  expectFault("v1 has the wrong type", [](auto& f) {
    f.values[kSum] = {{.kind = OpKind::Field}, DType::Float, {kX}, -1, f.allAxes()};
  });
  expectFault("v2 has the wrong type", [](auto& f) { f.values[kQuotient].op.math = Math::Less; });
}

TEST_F(FlatVerify, Stores) {
  expectFault("store 0 uses a value that is not defined before it",
              [](auto& f) { f.stores[0].value = 4; });
  expectFault("store 0 has no buffer", [](auto& f) { f.stores[0].buffer = -1; });
  expectFault("store 0 has the wrong type", [](auto& f) { f.stores[0].value = kIndex; });
  expectFault("store 0 has an axis that the kernel lacks",
              [](auto& f) { f.stores[0].axes |= only(5); });
  expectFault("store 0 varies along an axis that it does not list",
              [](auto& f) { f.stores[0].value = kX; });
  expectFault("store 0 sets one address from all along an axis",
              [](auto& f) { f.stores[0].axes = f.allAxes(); });
  expectFault("store 1 has partial results, but no reduction",
              [](auto& f) { f.stores[1].splitFactor = 2; });
  expectFault("store 1 has the wrong number of operands",
              [](auto& f) { f.stores[1].symbols.clear(); });
  expectFault("store 1 has an index that is not int64",
              [](auto& f) { f.stores[1].indices = {kSum}; });
  expectFault("store 1 has a formula with an unknown index",
              [](auto& f) { f.stores[1].symbols = {Expr::index("other", 2)}; });
  expectFault("store 1 updates a type that has no atomic", [&](auto& f) {
    f.stores[1].buffer = buffer(16, DType::Half), f.stores[1].mode = StoreMode::Max;
  });
}

TEST_F(FlatVerify, StrictModeNamesThePass) {
  flat.values[kQuotient].buffer = 0;
  const char* before = std::getenv("TORCH_FUSER_STRICT");
  const std::string restored = before != nullptr ? before : "0";
  setenv("TORCH_FUSER_STRICT", "0", 1);
  EXPECT_NO_THROW(verifyIfStrict(flat, "the test"));
  setenv("TORCH_FUSER_STRICT", "1", 1);
  EXPECT_THAT([&] { runFlatPasses(flat, {}); },
              ThrowsMessage<InternalError>(HasSubstr("after mergeBranches: v2 has a buffer")));
  setenv("TORCH_FUSER_STRICT", restored.c_str(), 1);
}

}  // namespace
}  // namespace fuser
