// The recorder: the only way to learn anything about the values of a call.
//
// A size that may change is a symbol. Each question about one is answered for the present call and
// leaves a guard, and a plan is reused only while its guards hold. Constants leave none.
#pragma once

#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "ir/expr.h"
#include "ir/type.h"

namespace fuser {

class Sizes {
 public:
  // A new symbol whose value in the present call is `value`. Whoever binds it for another call
  // must check that it lies between `low` and `high`.
  Expr addSymbol(int64_t value, int64_t low, int64_t high = Range::kUnbounded);
  // A number that reaches kernels as an argument. Returns its position among the arguments.
  int addArgument(Number value);

  bool holds(const Expr& condition);
  bool isEqual(const Expr& a, const Expr& b);
  bool isLess(const Expr& a, const Expr& b);
  // The exact value. A symbol that is pinned gains nothing from being a symbol, so ask for less.
  int64_t pin(const Expr& value);
  Number pinArgument(int position);
  // A bound for heuristics: the value itself if it is a constant, else the next of a few marks
  // between one power of two and the next.
  int64_t atMost(const Expr& value, int marks = 1);
  // The extent as tensors hold it: a constant if it is 0 or 1, which change what ops mean.
  Expr extent(const Expr& value);

  const std::vector<Expr>& symbols() const { return symbols_; }
  const std::vector<Expr>& guards() const { return guards_; }  // each must not be 0
  const std::vector<std::pair<int, Number>>& pinnedArguments() const { return pinned_; }

 private:
  int64_t current(const Expr& value) const;
  void guard(const Expr& condition);

  std::vector<Expr> symbols_;
  std::unordered_map<Expr, int64_t> values_;
  std::vector<Number> arguments_;
  std::vector<Expr> guards_;
  std::unordered_set<Expr> guarded_;
  std::vector<std::pair<int, Number>> pinned_;
};

}  // namespace fuser
