// Integer expressions: extents, indices, addresses and conditions.
//
// An Expr is immutable, always simplified, and knows its range. Sums and products are kept as
// sorted polynomials, so equal values usually have equal forms. Division rounds down, and a divisor
// must be positive. With i < 4 and j < 8:
//
//   (8 * i + j) / 8  is  i        (x / 8) * 8 + x % 8  is  x        8 * i + j < 16  is  i < 2
#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace fuser {

// Both ends are included. An end at kUnbounded, or at its negative, is no bound.
struct Range {
  static constexpr int64_t kUnbounded = INT64_MAX;
  int64_t low = -kUnbounded;
  int64_t high = kUnbounded;
};

class Expr {
 public:
  enum class Kind : uint8_t {
    Constant,
    Symbol,
    Sum,      // constant() plus each operand times its coefficient
    Product,  // of two or more operands, none a constant, a sum or a product
    Div,
    Mod,
    Max,
    Xor,
    Negative,  // 1 if the operand is below zero, else 0
    All        // 1 if every operand is 1, else 0
  };

  Expr(int64_t value = 0);  // NOLINT(google-explicit-constructor)
  // Symbols are equal if their names and bounds are.
  static Expr symbol(std::string name, Range range);
  // A symbol in [0, extent), or 0 if the extent is 1.
  static Expr index(std::string name, const Expr& extent);

  Kind kind() const;
  Range range() const;
  size_t hash() const;
  int64_t size() const;  // nodes, counted as a tree
  const std::string& name() const;
  int64_t constant() const;
  const std::vector<Expr>& operands() const;
  const std::vector<int64_t>& coefficients() const;
  // The extent of a symbol made by index().
  std::optional<Expr> limit() const;

  bool isConstant() const { return kind() == Kind::Constant; }
  // Equality of form. For the condition that two values are equal, see equal().
  bool operator==(const Expr& other) const;

  struct Node;
  explicit Expr(std::shared_ptr<const Node> node) : node_(std::move(node)) {}
  const Node& node() const { return *node_; }

 private:
  std::shared_ptr<const Node> node_;
};

using Shape = std::vector<Expr>;

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator*(const Expr& a, const Expr& b);
Expr operator/(const Expr& a, const Expr& b);
Expr operator%(const Expr& a, const Expr& b);
Expr ceilDiv(const Expr& a, const Expr& b);
Expr maximum(const Expr& a, const Expr& b);
Expr minimum(const Expr& a, const Expr& b);
Expr bitXor(const Expr& a, const Expr& b);
Expr product(const Shape& factors);

// Conditions have the value 0 or 1.
Expr less(const Expr& a, const Expr& b);
Expr lessEqual(const Expr& a, const Expr& b);
Expr equal(const Expr& a, const Expr& b);
Expr both(const Expr& a, const Expr& b);
Expr inRange(const Expr& index, const Expr& extent);
// The conditions that `condition` is the conjunction of.
std::vector<Expr> clauses(const Expr& condition);

// a / b, if b provably divides a.
std::optional<Expr> exactQuotient(const Expr& a, const Expr& b);
// The largest power of two up to `limit` that provably divides the value.
int64_t alignment(const Expr& value, int64_t limit);

// Replaces each of `symbols` by the value at its position.
Expr substitute(const Expr& expr, const std::vector<Expr>& symbols,
                const std::vector<Expr>& values);
int64_t evaluate(const Expr& expr, const std::function<int64_t(const Expr& symbol)>& valueOf);
// Calls `visitor` on each distinct part of the expression, operands first.
void visit(const Expr& expr, const std::function<void(const Expr&)>& visitor);
bool dependsOn(const Expr& expr, const Expr& symbol);
// A condition free of `indices` that implies `condition` for every value of them.
Expr forAll(const Expr& condition, const std::vector<Expr>& indices);

std::string toString(const Expr& expr);
std::ostream& operator<<(std::ostream& out, const Expr& expr);

}  // namespace fuser

template <>
struct std::hash<fuser::Expr> {
  size_t operator()(const fuser::Expr& expr) const { return expr.hash(); }
};
