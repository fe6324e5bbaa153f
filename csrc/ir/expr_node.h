// The representation of Expr, shared by the files that implement it.
#pragma once

#include "ir/expr.h"

namespace fuser {

struct Expr::Node {
  Kind kind = Kind::Constant;
  int64_t constant = 0;
  std::string name;
  std::vector<Expr> operands;
  std::vector<int64_t> coefficients;
  std::optional<Expr> limit;     // of an index symbol
  std::optional<Expr> quotient;  // a / b beside a % b, for sums that hold both
  Range range;
  size_t hash = 0;
  int64_t size = 1;
  uint64_t symbolBits = 0;  // one bit for each symbol inside, chosen by its hash
};

// Fills in the hash, the size and the range. Simplifies nothing.
Expr finishNode(Expr::Node node);

// The largest or smallest value over the symbols that `varies` picks, in terms of the others.
enum class End : uint8_t { Low, High };
std::optional<Expr> extreme(const Expr& expr, End end,
                            const std::function<bool(const Expr&)>& varies);

constexpr int64_t floorDiv(int64_t a, int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }
constexpr int64_t floorMod(int64_t a, int64_t b) { return a % b + (a % b < 0 ? b : 0); }

}  // namespace fuser
