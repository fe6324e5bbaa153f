// Expr nodes, their ranges, and the walks over them. The rewriting rules are in simplify.cpp.
#include "ir/expr.h"

#include <algorithm>
#include <ostream>
#include <unordered_map>
#include <unordered_set>

#include "ir/expr_node.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

using Kind = Expr::Kind;
constexpr int64_t kUnbounded = Range::kUnbounded;

bool unbounded(int64_t end) { return end >= kUnbounded || end <= -kUnbounded; }

int64_t saturatingAdd(int64_t a, int64_t b) {
  if (unbounded(a)) return a;
  if (unbounded(b)) return b;
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) return a > 0 ? kUnbounded : -kUnbounded;
  return sum;
}

int64_t saturatingMul(int64_t a, int64_t b) {
  if (a == 0 || b == 0) return 0;
  int64_t result = 0;
  if (unbounded(a) || unbounded(b) || __builtin_mul_overflow(a, b, &result)) {
    return (a > 0) == (b > 0) ? kUnbounded : -kUnbounded;
  }
  return result;
}

template <class Function>
Range corners(Range a, Range b, Function function) {
  const auto [low, high] = std::minmax({function(a.low, b.low), function(a.low, b.high),
                                        function(a.high, b.low), function(a.high, b.high)});
  return {low, high};
}

Range rangeOf(const Expr::Node& node) {
  const auto operand = [&](int position) { return node.operands[position].range(); };
  switch (node.kind) {
    case Kind::Constant:
      return {node.constant, node.constant};
    case Kind::Symbol:
      return node.range;
    case Kind::Sum: {
      Range sum{node.constant, node.constant};
      for (int i = 0; i < count(node.operands); ++i) {
        const int64_t scale = node.coefficients[i];
        const Range term = corners(operand(i), {scale, scale}, saturatingMul);
        sum = {saturatingAdd(sum.low, term.low), saturatingAdd(sum.high, term.high)};
      }
      return sum;
    }
    case Kind::Product: {
      Range result{1, 1};
      for (const Expr& factor : node.operands) {
        result = corners(result, factor.range(), saturatingMul);
      }
      return result;
    }
    case Kind::Div:
      return corners(operand(0), operand(1), [](int64_t a, int64_t b) {
        return unbounded(a) ? a : floorDiv(a, std::max<int64_t>(b, 1));
      });
    case Kind::Mod: {
      const int64_t high = saturatingAdd(operand(1).high, -1);
      return {0, operand(0).low >= 0 ? std::min(high, operand(0).high) : high};
    }
    case Kind::Max:
      return {std::max(operand(0).low, operand(1).low), std::max(operand(0).high, operand(1).high)};
    case Kind::Xor: {
      if (operand(0).low < 0 || operand(1).low < 0) return {};
      const int64_t high = std::max(operand(0).high, operand(1).high);
      return {0, high > kUnbounded / 4 ? kUnbounded : powerOfTwoAtLeast(high + 1) - 1};
    }
    case Kind::Negative:
    case Kind::All:
      break;
  }
  return {0, 1};
}

// Not std::hash: the hash orders terms, and generated source must be the same everywhere.
size_t mix(size_t seed, uint64_t value) {
  seed = (seed ^ value) * 0x9e3779b97f4a7c15ULL;
  return (seed ^ (seed >> 29U)) + 1;
}

Expr rebuild(const Expr& expr, const std::vector<Expr>& operands) {
  Expr result = 1;
  switch (expr.kind()) {
    case Kind::Sum:
      result = expr.constant();
      for (int i = 0; i < count(operands); ++i) {
        result = result + operands[i] * expr.coefficients()[i];
      }
      return result;
    case Kind::Product:
      return product(operands);
    case Kind::Div:
      return operands[0] / operands[1];
    case Kind::Mod:
      return operands[0] % operands[1];
    case Kind::Max:
      return maximum(operands[0], operands[1]);
    case Kind::Xor:
      return bitXor(operands[0], operands[1]);
    case Kind::Negative:
      return less(operands[0], 0);
    case Kind::All:
      for (const Expr& operand : operands) result = both(result, operand);
      return result;
    default:
      return expr;
  }
}

Expr makeConstant(int64_t value) { return finishNode({.kind = Kind::Constant, .constant = value}); }

const Expr& smallConstant(int64_t value) {
  static const Expr constants[] = {makeConstant(0), makeConstant(1)};
  return constants[value];
}

}  // namespace

Expr finishNode(Expr::Node node) {
  node.range = rangeOf(node);
  node.hash = mix(mix(static_cast<size_t>(node.kind), node.constant), node.range.high);
  for (const char letter : node.name) node.hash = mix(node.hash, letter);
  for (const int64_t coefficient : node.coefficients) node.hash = mix(node.hash, coefficient);
  for (const Expr& operand : node.operands) {
    node.hash = mix(node.hash, operand.hash());
    node.size = saturatingAdd(node.size, operand.size());
    node.symbolBits |= operand.node().symbolBits;
  }
  if (node.kind == Kind::Symbol) node.symbolBits = uint64_t{1} << (node.hash % 64);
  return Expr(std::make_shared<const Expr::Node>(std::move(node)));
}

Expr::Expr(int64_t value)
    : node_(value == 0 || value == 1 ? smallConstant(value).node_ : makeConstant(value).node_) {}

Expr Expr::symbol(std::string name, Range range) {
  return finishNode({.kind = Kind::Symbol, .name = std::move(name), .range = range});
}

Expr Expr::index(std::string name, const Expr& extent) {
  if (extent.range().high <= 1) return 0;
  return finishNode({.kind = Kind::Symbol,
                     .name = std::move(name),
                     .limit = extent,
                     .range = {0, saturatingAdd(extent.range().high, -1)}});
}

Expr::Kind Expr::kind() const { return node_->kind; }
Range Expr::range() const { return node_->range; }
size_t Expr::hash() const { return node_->hash; }
int64_t Expr::size() const { return node_->size; }
const std::string& Expr::name() const { return node_->name; }
int64_t Expr::constant() const { return node_->constant; }
const std::vector<Expr>& Expr::operands() const { return node_->operands; }
const std::vector<int64_t>& Expr::coefficients() const { return node_->coefficients; }
std::optional<Expr> Expr::limit() const { return node_->limit; }

bool Expr::operator==(const Expr& other) const {
  const Node& a = *node_;
  const Node& b = *other.node_;
  return &a == &b ||
         (a.hash == b.hash && a.kind == b.kind && a.constant == b.constant && a.name == b.name &&
          a.range.low == b.range.low && a.coefficients == b.coefficients &&
          a.operands == b.operands && a.limit == b.limit);
}

Expr substitute(const Expr& expr, const std::vector<Expr>& symbols,
                const std::vector<Expr>& values) {
  uint64_t bits = 0;
  for (int i = 0; i < count(symbols); ++i) {
    if (symbols[i] != values[i]) bits |= symbols[i].node().symbolBits;
  }
  std::unordered_map<Expr, Expr> done;
  const std::function<Expr(const Expr&)> replace = [&](const Expr& part) -> Expr {
    if ((part.node().symbolBits & bits) == 0) return part;
    if (part.kind() == Kind::Symbol) {
      const int position = indexOf(symbols, part);
      return position < 0 ? part : values[position];
    }
    if (const auto found = done.find(part); found != done.end()) return found->second;
    std::vector<Expr> operands;
    operands.reserve(part.operands().size());
    for (const Expr& operand : part.operands()) operands.push_back(replace(operand));
    return done.emplace(part, rebuild(part, operands)).first->second;
  };
  return replace(expr);
}

int64_t evaluate(const Expr& expr, const std::function<int64_t(const Expr&)>& valueOf) {
  const auto operand = [&](int position) { return evaluate(expr.operands()[position], valueOf); };
  const int operands = count(expr.operands());
  int64_t result = 1;
  switch (expr.kind()) {
    case Kind::Constant:
      return expr.constant();
    case Kind::Symbol:
      return valueOf(expr);
    case Kind::Sum:
      result = expr.constant();
      for (int i = 0; i < operands; ++i) {
        result = saturatingAdd(result, saturatingMul(operand(i), expr.coefficients()[i]));
      }
      return result;
    case Kind::Product:
    case Kind::All:
      for (int i = 0; i < operands; ++i) result = saturatingMul(result, operand(i));
      return result;
    // A guard may be evaluated for sizes that an earlier guard is about to refuse.
    case Kind::Div:
      return floorDiv(operand(0), std::max<int64_t>(operand(1), 1));
    case Kind::Mod:
      return floorMod(operand(0), std::max<int64_t>(operand(1), 1));
    case Kind::Max:
      return std::max(operand(0), operand(1));
    case Kind::Xor:
      return operand(0) ^ operand(1);
    case Kind::Negative:
      break;
  }
  return operand(0) < 0 ? 1 : 0;
}

void visit(const Expr& expr, const std::function<void(const Expr&)>& visitor) {
  std::unordered_set<Expr> seen;
  const std::function<void(const Expr&)> enter = [&](const Expr& part) {
    if (!seen.insert(part).second) return;
    for (const Expr& operand : part.operands()) enter(operand);
    visitor(part);
  };
  enter(expr);
}

bool dependsOn(const Expr& expr, const Expr& symbol) {
  if ((expr.node().symbolBits & symbol.node().symbolBits) == 0) return false;
  return expr == symbol || std::ranges::any_of(expr.operands(), [&](const Expr& operand) {
           return dependsOn(operand, symbol);
         });
}

std::optional<Expr> extreme(const Expr& expr, End end,
                            const std::function<bool(const Expr&)>& varies) {
  const std::function<bool(const Expr&)> moves = [&](const Expr& part) {
    return part.kind() == Kind::Symbol ? varies(part) : std::ranges::any_of(part.operands(), moves);
  };
  if (!moves(expr)) return expr;
  const bool high = end == End::High;
  const std::vector<Expr>& operands = expr.operands();
  const Kind kind = expr.kind();
  if (kind == Kind::Symbol && high && expr.limit()) return *expr.limit() - 1;
  if (kind == Kind::Mod && high && !moves(operands[1])) return operands[1] - 1;

  const bool monotonic =
      kind == Kind::Sum || kind == Kind::Max || (kind == Kind::Div && !moves(operands[1])) ||
      (kind == Kind::Product &&
       std::ranges::all_of(operands, [](const Expr& factor) { return factor.range().low >= 0; }));
  if (!monotonic) {
    const int64_t bound = high ? expr.range().high : expr.range().low;
    return unbounded(bound) ? std::nullopt : std::optional<Expr>(bound);
  }
  std::vector<Expr> ends;
  for (int i = 0; i < count(operands); ++i) {
    const bool falls = kind == Kind::Sum && expr.coefficients()[i] < 0;
    const auto part = extreme(operands[i], high != falls ? End::High : End::Low, varies);
    if (!part) return std::nullopt;
    ends.push_back(*part);
  }
  return rebuild(expr, ends);
}

Expr forAll(const Expr& condition, const std::vector<Expr>& indices) {
  const auto varies = [&](const Expr& symbol) { return contains(indices, symbol); };
  Expr result = 1;
  for (const Expr& clause : clauses(condition)) {
    if (clause.kind() != Kind::Negative) return 0;
    const auto largest = extreme(clause.operands()[0], End::High, varies);
    result = both(result, largest ? less(*largest, 0) : 0);
  }
  return result;
}

std::string toString(const Expr& expr) {
  const auto wrapped = [](const Expr& part) {
    return part.operands().empty() ? toString(part) : str("(", part, ")");
  };
  const std::vector<Expr>& operands = expr.operands();
  switch (expr.kind()) {
    case Kind::Constant:
      return std::to_string(expr.constant());
    case Kind::Symbol:
      return expr.name();
    case Kind::Sum: {
      std::vector<std::string> terms;
      for (int i = 0; i < count(operands); ++i) {
        const int64_t scale = expr.coefficients()[i];
        terms.push_back((scale == 1 ? "" : str(scale, " * ")) + wrapped(operands[i]));
      }
      if (expr.constant() != 0) terms.push_back(str(expr.constant()));
      return join(terms, " + ");
    }
    case Kind::Product:
      return join(operands, " * ", wrapped);
    case Kind::Div:
      return join(operands, " / ", wrapped);
    case Kind::Mod:
      return join(operands, " % ", wrapped);
    case Kind::Max:
      return str("max(", join(operands), ")");
    case Kind::Xor:
      return join(operands, " ^ ", wrapped);
    case Kind::Negative:
      return str(operands[0], " < 0");
    case Kind::All:
      break;
  }
  return join(operands, " && ");
}

std::ostream& operator<<(std::ostream& out, const Expr& expr) { return out << toString(expr); }

}  // namespace fuser
