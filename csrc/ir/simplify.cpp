// The operators of Expr. Each returns its result in the simplest form that these rules find.
#include <algorithm>
#include <numeric>

#include "ir/expr_node.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

using Kind = Expr::Kind;

int64_t checkedAdd(int64_t a, int64_t b) {
  int64_t result = 0;
  FUSER_SUPPORTED(!__builtin_add_overflow(a, b, &result), "a size overflows 64 bits");
  return result;
}

int64_t checkedMul(int64_t a, int64_t b) {
  int64_t result = 0;
  FUSER_SUPPORTED(!__builtin_mul_overflow(a, b, &result), "a size overflows 64 bits");
  return result;
}

bool before(const Expr& a, const Expr& b) { return a.hash() < b.hash(); }

// ---- Polynomials

struct Term {
  Expr body;  // neither a constant nor a sum, or else 1
  int64_t scale = 1;

  std::vector<Expr> factors() const {
    if (body.isConstant()) return {};
    return body.kind() == Kind::Product ? body.operands() : std::vector<Expr>{body};
  }
  bool operator==(const Term&) const = default;
};

// The constant is a term too, with the body 1.
using Terms = std::vector<Term>;

Terms termsOf(const Expr& expr) {
  if (expr.kind() != Kind::Sum && !expr.isConstant()) return {{expr, 1}};
  Terms terms;
  terms.reserve(expr.operands().size() + 1);
  for (int i = 0; i < count(expr.operands()); ++i) {
    terms.push_back({expr.operands()[i], expr.coefficients()[i]});
  }
  if (expr.constant() != 0) terms.push_back({1, expr.constant()});
  return terms;
}

Term termOf(std::vector<Expr> factors, int64_t scale) {
  if (factors.size() <= 1) return {factors.empty() ? 1 : factors[0], scale};
  std::ranges::sort(factors, before);
  return {finishNode({.kind = Kind::Product, .operands = std::move(factors)}), scale};
}

Expr plainSum(Terms terms) {
  std::ranges::sort(terms, [](const Term& a, const Term& b) { return before(a.body, b.body); });
  Expr::Node node{.kind = Kind::Sum};
  for (const Term& term : terms) {
    if (term.body.isConstant()) {
      node.constant = checkedAdd(node.constant, term.scale);
      continue;
    }
    if (node.operands.empty() || node.operands.back() != term.body) {
      node.operands.push_back(term.body);
      node.coefficients.push_back(0);
    }
    node.coefficients.back() = checkedAdd(node.coefficients.back(), term.scale);
    if (node.coefficients.back() == 0) {
      node.operands.pop_back();
      node.coefficients.pop_back();
    }
  }
  if (node.operands.empty()) return node.constant;
  if (node.constant == 0 && node.coefficients == std::vector<int64_t>{1}) return node.operands[0];
  return finishNode(std::move(node));
}

Terms times(const Terms& a, const Terms& b) {
  Terms result;
  for (const Term& x : a) {
    for (const Term& y : b) {
      const int64_t scale = checkedMul(x.scale, y.scale);
      if (x.body.isConstant() || y.body.isConstant()) {
        result.push_back({x.body.isConstant() ? y.body : x.body, scale});
        continue;
      }
      std::vector<Expr> factors = x.factors();
      appendAll(factors, y.factors());
      result.push_back(termOf(std::move(factors), scale));
    }
  }
  return result;
}

Terms without(Terms terms, const Terms& part) {
  for (const Term& term : part) terms.push_back({term.body, checkedMul(term.scale, -1)});
  return termsOf(plainSum(std::move(terms)));
}

// Whether `terms` has every term of `part`, the constant aside, and there is one.
bool holdsAll(const Terms& terms, const Terms& part) {
  const auto varies = [](const Term& term) { return !term.body.isConstant(); };
  return std::ranges::any_of(part, varies) && std::ranges::all_of(part, [&](const Term& term) {
           return !varies(term) || contains(terms, term);
         });
}

std::optional<Term> divideTerm(const Term& a, const Term& b) {
  if (a.scale % b.scale != 0) return std::nullopt;
  std::vector<Expr> factors = a.factors();
  for (const Expr& factor : b.factors()) {
    const auto found = std::ranges::find(factors, factor);
    if (found == factors.end()) return std::nullopt;
    factors.erase(found);
  }
  return termOf(std::move(factors), a.scale / b.scale);
}

// Puts a remainder together with the rest of the number that it came from.
std::optional<Terms> recombine(const Terms& terms, const Term& term, const Expr& mod) {
  const Expr& x = mod.operands()[0];
  const Expr& b = mod.operands()[1];
  const Expr quotient = mod.node().quotient.value_or(0);
  const Terms scale = {divideTerm(term, {mod, 1}).value_or(Term{})};
  const Terms whole = times(scale, termsOf(x));
  const Terms multiple = termsOf(plainSum(times(times(scale, termsOf(b)), termsOf(quotient))));

  // b * (x / b) + x % b  is  x,  and  x - x % b  is  b * (x / b).
  if (holdsAll(terms, multiple) || holdsAll(terms, without({}, whole))) {
    Terms result = without(without(terms, {term}), multiple);
    appendAll(result, whole);
    return result;
  }
  // b * (x / b % c) + x % b  is  x % (b * c).
  for (const Term& other : terms) {
    for (const Expr& upper : other.factors()) {
      if (upper.kind() != Kind::Mod || upper == mod) continue;
      const Terms wanted = times(times(scale, termsOf(b)), {{upper, 1}});
      if (!holdsAll(terms, wanted) || quotient % upper.operands()[1] != upper) continue;
      Terms result = without(without(terms, {term}), wanted);
      appendAll(result, times(scale, termsOf(x % (b * upper.operands()[1]))));
      return result;
    }
  }
  return std::nullopt;
}

Expr sum(Terms parts) {
  Expr result = plainSum(std::move(parts));
  if (result.operands().size() < 2 || result.kind() != Kind::Sum) return result;
  const Terms terms = termsOf(result);
  for (const Term& term : terms) {
    for (const Expr& factor : term.factors()) {
      if (factor.kind() != Kind::Mod) continue;
      const auto combined = recombine(terms, term, factor);
      // Only ever shrinking, the rewriting ends.
      if (combined && plainSum(*combined).size() < result.size()) return sum(*combined);
    }
  }
  return result;
}

// ---- Division

bool isIndex(const Expr& symbol) { return symbol.limit().has_value(); }

bool provablyNegative(const Expr& a) {
  if (a.range().high < 0) return true;
  if (a.range().low != -Range::kUnbounded) return false;  // no size in it can help
  const auto largest = extreme(a, End::High, isIndex);
  return largest && largest->range().high < 0;
}

struct Division {
  Expr quotient;
  Expr rest;
};

// a = quotient * b + rest, taking into the quotient the terms that b divides.
Division takeMultiples(const Expr& a, const Expr& b) {
  const Terms divisor = termsOf(b);
  Terms quotient;
  Terms rest = termsOf(a);
  for (const Term& term : termsOf(a)) {
    std::optional<Term> part = divideTerm(term, divisor[0]);
    if (b.isConstant() && term.body.isConstant()) part = {1, floorDiv(term.scale, b.constant())};
    if (!part) continue;
    const Terms multiple = times({*part}, divisor);
    if (divisor.size() > 1 && !holdsAll(rest, multiple)) continue;
    quotient.push_back(*part);
    rest = without(rest, multiple);
  }
  return {plainSum(quotient), plainSum(rest)};
}

// The true quotient and remainder, if ranges tell them without a division.
std::optional<Division> divideByRange(const Expr& a, const Expr& b) {
  const auto [quotient, rest] = takeMultiples(a, b);
  const Range range = rest.range();
  if (range.low == -Range::kUnbounded) return std::nullopt;
  const int64_t carry = b.isConstant() ? floorDiv(range.low, b.constant()) : range.low < 0 ? -1 : 0;
  const Expr remainder = rest - b * carry;
  if (remainder.range().low < 0 || !provablyNegative(remainder - b)) return std::nullopt;
  return Division{quotient + carry, remainder};
}

// A common factor g with a = g * quotient + rest and rest < g, as 8 is for (8 * i + j) / 32.
std::optional<std::pair<Expr, Division>> divideByFactor(const Expr& a, const Expr& b) {
  const Terms divisor = termsOf(b);
  if (divisor.size() != 1) return std::nullopt;
  Terms terms = termsOf(a);
  std::ranges::stable_sort(terms, std::greater<>(), [&](const Term& term) {
    return std::gcd(term.scale, divisor[0].scale);
  });
  for (const Term& term : terms) {
    if (term.body.isConstant()) continue;
    std::vector<Expr> shared;
    std::ranges::set_intersection(term.factors(), divisor[0].factors(), std::back_inserter(shared),
                                  before);
    const Expr factor = plainSum({termOf(shared, std::gcd(term.scale, divisor[0].scale))});
    if (factor == 1 || factor == b) continue;
    if (const auto division = divideByRange(a, factor)) return {{factor, *division}};
  }
  return std::nullopt;
}

Expr quotientOf(const Expr& a, const Expr& b) { return takeMultiples(a, b).quotient; }

void requirePositive(const Expr& divisor) {
  FUSER_SUPPORTED(divisor.range().high > 0, "division of a size by ", divisor);
}

}  // namespace

Expr operator+(const Expr& a, const Expr& b) {
  if (a.isConstant() && b.isConstant()) return checkedAdd(a.constant(), b.constant());
  if (a == 0) return b;
  if (b == 0) return a;
  Terms terms = termsOf(a);
  appendAll(terms, termsOf(b));
  return sum(std::move(terms));
}

Expr operator-(const Expr& a) { return a * -1; }
Expr operator-(const Expr& a, const Expr& b) { return a + -b; }

Expr operator*(const Expr& a, const Expr& b) {
  if (a.isConstant() && b.isConstant()) return checkedMul(a.constant(), b.constant());
  if (a == 1) return b;
  if (b == 1) return a;
  return plainSum(times(termsOf(a), termsOf(b)));
}

Expr operator/(const Expr& a, const Expr& b) {
  requirePositive(b);
  if (b == 1) return a;
  if (a.isConstant() && b.isConstant()) return floorDiv(a.constant(), b.constant());
  if (const auto division = divideByRange(a, b)) return division->quotient;
  const auto [quotient, rest] = takeMultiples(a, b);
  if (const auto partly = divideByFactor(rest, b)) {
    return quotient + partly->second.quotient / quotientOf(b, partly->first);
  }
  const std::vector<Expr>& operands = rest.operands();
  if (rest.kind() == Kind::Div) return quotient + operands[0] / (operands[1] * b);
  if (rest.kind() == Kind::Mod) {
    if (const auto ratio = exactQuotient(operands[1], b))
      return quotient + operands[0] / b % *ratio;
  }
  return quotient + finishNode({.kind = Kind::Div, .operands = {rest, b}});
}

Expr operator%(const Expr& a, const Expr& b) {
  requirePositive(b);
  if (b == 1) return 0;
  if (a.isConstant() && b.isConstant()) return floorMod(a.constant(), b.constant());
  if (const auto division = divideByRange(a, b)) return division->rest;
  const Expr rest = takeMultiples(a, b).rest;
  if (const auto partly = divideByFactor(rest, b)) {
    const auto& [factor, division] = *partly;
    return division.quotient % quotientOf(b, factor) * factor + division.rest;
  }
  if (rest.kind() == Kind::Mod && exactQuotient(rest.operands()[1], b)) {
    return rest.operands()[0] % b;
  }
  return finishNode({.kind = Kind::Mod, .operands = {rest, b}, .quotient = rest / b});
}

Expr ceilDiv(const Expr& a, const Expr& b) {
  if (const auto quotient = exactQuotient(a, b)) return *quotient;
  return (a + b - 1) / b;
}

Expr maximum(const Expr& a, const Expr& b) {
  const Range difference = (a - b).range();
  if (difference.low >= 0) return a;
  if (difference.high <= 0) return b;
  return finishNode(
      {.kind = Kind::Max, .operands = {std::min(a, b, before), std::max(b, a, before)}});
}

Expr minimum(const Expr& a, const Expr& b) { return -maximum(-a, -b); }

Expr bitXor(const Expr& a, const Expr& b) {
  if (a.isConstant() && b.isConstant()) return a.constant() ^ b.constant();
  if (a == 0) return b;
  if (b == 0) return a;
  if (a.kind() == Kind::Xor && a.operands()[1] == b) return a.operands()[0];
  return finishNode({.kind = Kind::Xor, .operands = {a, b}});
}

Expr product(const Shape& factors) {
  Expr result = 1;
  for (const Expr& factor : factors) result = result * factor;
  return result;
}

Expr less(const Expr& a, const Expr& b) {
  if (a.isConstant() && b.isConstant()) return a.constant() < b.constant() ? 1 : 0;
  const Expr difference = a - b;
  if (difference.range().low >= 0 || provablyNegative(-difference - 1)) return 0;
  if (provablyNegative(difference)) return 1;

  // Terms too small to change the sign drop out: 8 * i + j - 16 is negative when i - 2 is.
  Terms terms = termsOf(difference);
  std::ranges::stable_sort(terms, std::greater<>(),
                           [](const Term& term) { return std::abs(term.scale); });
  int64_t factor = 0;
  for (const Term& term : terms) {
    if (term.body.isConstant()) continue;
    factor = std::gcd(factor, term.scale);
    if (factor == 1) break;
    if (const auto division = divideByRange(difference, factor)) return less(division->quotient, 0);
  }
  return finishNode({.kind = Kind::Negative, .operands = {difference}});
}

Expr lessEqual(const Expr& a, const Expr& b) {
  if (a.isConstant() && b.isConstant()) return a.constant() <= b.constant() ? 1 : 0;
  return less(a - 1, b);
}

Expr equal(const Expr& a, const Expr& b) { return both(lessEqual(a, b), lessEqual(b, a)); }
Expr inRange(const Expr& index, const Expr& extent) {
  return both(lessEqual(0, index), less(index, extent));
}

std::vector<Expr> clauses(const Expr& condition) {
  if (condition == 1) return {};
  return condition.kind() == Kind::All ? condition.operands() : std::vector<Expr>{condition};
}

Expr both(const Expr& a, const Expr& b) {
  if (a == 1 || b == 0) return b;
  if (b == 1 || a == 0) return a;
  const auto comparable = [](const Expr& x, const Expr& y) {
    return x.kind() == Kind::Negative && y.kind() == Kind::Negative;
  };
  const auto implies = [&](const Expr& x, const Expr& y) {
    return x == y || (comparable(x, y) && (y.operands()[0] - x.operands()[0]).range().high <= 0);
  };
  std::vector<Expr> kept = clauses(a);
  for (const Expr& added : clauses(b)) {
    for (const Expr& old : kept) {
      // Two negative integers sum to -2 at most.
      if (comparable(old, added) && (old.operands()[0] + added.operands()[0]).range().low > -2) {
        return 0;
      }
    }
    if (std::ranges::any_of(kept, [&](const Expr& old) { return implies(old, added); })) continue;
    std::erase_if(kept, [&](const Expr& old) { return implies(added, old); });
    kept.push_back(added);
  }
  if (kept.size() == 1) return kept[0];
  std::ranges::sort(kept, before);
  return finishNode({.kind = Kind::All, .operands = std::move(kept)});
}

std::optional<Expr> exactQuotient(const Expr& a, const Expr& b) {
  if (b == 0) return std::nullopt;
  const Division division = takeMultiples(a, b);
  return division.rest == 0 ? std::optional(division.quotient) : std::nullopt;
}

int64_t alignment(const Expr& value, int64_t limit) {
  for (const Term& term : termsOf(value)) limit = std::gcd(limit, term.scale);
  return limit;
}

}  // namespace fuser
