// A cat or a pad that was sunk leaves two masked computations and a choice between them. Where the
// two have the same shape, the choice sinks as well, down to the address of one load:
//
//   i < 64 ? -(x[i + 64] * w[i + 64]) : x[i - 64] * w[i - 64]
//   becomes  (i < 64 ? -1 : 1) * (x[j] * w[j])  with  j = i - 64 + 128 * (i < 64)
//
// That halves the loads and the arithmetic of rotate_half, of roll, and of their backward passes.
#include <array>
#include <map>

#include "flat/passes.h"
#include "flat/value_builder.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int kDeepest = 24;

// The opposite of a single comparison.
Expr negated(const Expr& condition) { return lessEqual(0, condition.operands()[0]); }

Expr withoutClause(const Expr& condition, const Expr& clause) {
  Expr rest = 1;
  for (const Expr& other : clauses(condition)) {
    if (other != clause) rest = both(rest, other);
  }
  return rest;
}

class BranchMerger {
 public:
  explicit BranchMerger(const FlatFusion& old)
      : flat_{.source = old.source, .axes = old.axes, .stores = old.stores}, builder_(flat_) {
    std::vector<int> renumbered;
    for (FlatValue value : old.values) {
      for (int& operand : value.operands) operand = renumbered[operand];
      builder_.statement = value.statement;
      renumbered.push_back(rewrite(value));
    }
    for (FlatStore& store : flat_.stores) store.renumber([&](int i) { return renumbered[i]; });
    flat_.prune();
  }

  FlatFusion take() { return std::move(flat_); }

 private:
  // `value` where `condition` holds, and +0 elsewhere.
  struct Padded {
    Expr condition;
    int value = 0;
  };

  bool is(int value, Math function) const {
    return flat_.values[value].op.kind == OpKind::Math && flat_.values[value].op.math == function;
  }

  std::optional<Expr> comparisonOf(int value) const {
    const Op& op = flat_.values[value].op;
    const bool plain =
        op.kind == OpKind::Iota && op.symbols.empty() && op.expr.kind() == Expr::Kind::Negative;
    return plain ? std::optional(op.expr) : std::nullopt;
  }

  std::optional<Padded> asPadded(int index) const {
    const FlatValue& value = flat_.values[index];
    if (value.op.kind == OpKind::Read && value.op.symbols.empty() &&
        value.op.condition.kind() == Expr::Kind::Negative) {
      return Padded{value.op.condition, index};
    }
    if (!is(index, Math::Where)) return std::nullopt;
    const Op& fill = flat_.values[value.operands[2]].op;
    const std::optional<Expr> condition = comparisonOf(value.operands[0]);
    if (!condition || fill.kind != OpKind::Constant || !isPositiveZero(fill.value))
      return std::nullopt;
    return Padded{*condition, value.operands[1]};
  }

  int rewrite(const FlatValue& value) {
    const int index = builder_.add(value);
    if (is(index, Math::Where)) {
      const std::optional<Expr> condition = comparisonOf(value.operands[0]);
      if (condition) return choose(*condition, value.operands[1], value.operands[2], 0);
    }
    if (!is(index, Math::Add)) return index;
    // The two halves of a gradient, each padded with zeros, and perhaps added to a third value.
    for (const int side : {0, 1}) {
      const int other = value.operands[1 - side];
      if (const auto whole = joinPadded(value.operands[side], other, value.type)) return *whole;
      for (int part = 0; is(other, Math::Add) && part < 2; ++part) {
        const std::vector<int> parts = flat_.values[other].operands;
        if (const auto whole = joinPadded(value.operands[side], parts[part], value.type)) {
          return builder_.math(Math::Add, {parts[1 - part], *whole}, value.type);
        }
      }
    }
    return index;
  }

  std::optional<int> joinPadded(int a, int b, Type type) {
    const std::optional<Padded> first = asPadded(a);
    const std::optional<Padded> second = asPadded(b);
    if (!first || !second || second->condition != negated(first->condition)) return std::nullopt;
    // Adding the zero turns -0 into 0.
    const int chosen = choose(first->condition, first->value, second->value, 0);
    return builder_.math(Math::Add, {chosen, builder_.constant(int64_t{0}, type)}, type);
  }

  // Whether it comes from a masked load, and so belongs to one branch alone.
  bool isMasked(int index) {
    for (int next = count(masked_); next <= index; ++next) {
      const FlatValue& value = flat_.values[next];
      masked_.push_back(value.op.kind == OpKind::Read
                            ? value.op.condition != 1
                            : (value.reduced | value.ordered) == 0 &&
                                  std::ranges::any_of(value.operands, [&](int operand) {
                                    return masked_[operand];
                                  }));
    }
    return masked_[index];
  }

  int choose(const Expr& condition, int a, int b, int depth) {
    if (a == b) return a;
    const int truth = builder_.truth(condition);
    const auto [entry, added] = chosen_.try_emplace({truth, a, b});
    if (!added) return entry->second;
    const bool worthIt = depth < kDeepest && isMasked(a) && isMasked(b);
    const std::optional<int> merged = worthIt ? merge(condition, a, b, depth + 1) : std::nullopt;
    return entry->second =
               merged ? *merged : builder_.math(Math::Where, {truth, a, b}, flat_.values[a].type);
  }

  std::optional<int> merge(const Expr& condition, int a, int b, int depth) {
    FlatValue first = flat_.values[a];
    const FlatValue second = flat_.values[b];
    if (is(a, Math::Neg) != is(b, Math::Neg) && isFloating(first.type.dtype)) {
      const bool negatesFirst = is(a, Math::Neg);
      const int sign = builder_.math(
          Math::Where,
          {builder_.truth(condition),
           builder_.constant(negatesFirst ? -1.0 : 1.0, computeType(first.type.dtype)),
           builder_.constant(negatesFirst ? 1.0 : -1.0, computeType(first.type.dtype))},
          first.type);
      const int magnitude = choose(condition, negatesFirst ? first.operands[0] : a,
                                   negatesFirst ? b : second.operands[0], depth);
      return builder_.math(Math::Mul, {sign, magnitude}, first.type);
    }
    if (first.type != second.type || first.op.kind != second.op.kind) return std::nullopt;
    if (first.op.kind == OpKind::Read) {
      const Expr mask = withoutClause(first.op.condition, condition);
      if (first.buffer != second.buffer || !first.operands.empty() || !second.operands.empty() ||
          mask != withoutClause(second.op.condition, negated(condition))) {
        return std::nullopt;
      }
      // Each load must be masked by its own branch: one that is not is needed elsewhere too.
      if (mask == first.op.condition || mask == second.op.condition) return std::nullopt;
      first.op.expr = second.op.expr + condition * (first.op.expr - second.op.expr);
      first.op.condition = mask;
      return builder_.add(first);
    }
    const auto sameTypes = [&](int x, int y) {
      return computeType(flat_.values[x].type.dtype) == computeType(flat_.values[y].type.dtype);
    };
    if ((first.op.kind != OpKind::Math && first.op.kind != OpKind::Cast) || first.op != second.op ||
        !std::ranges::equal(first.operands, second.operands, sameTypes)) {
      return std::nullopt;
    }
    for (int i = 0; i < count(first.operands); ++i) {
      first.operands[i] = choose(condition, first.operands[i], second.operands[i], depth);
    }
    return builder_.add(first);
  }

  FlatFusion flat_;
  ValueBuilder builder_;
  std::vector<bool> masked_;
  std::map<std::array<int, 3>, int> chosen_;
};

}  // namespace

void mergeBranches(FlatFusion& flat) {
  const bool masks = std::ranges::any_of(
      flat.values, [](const FlatValue& value) { return value.op.condition != 1; });
  if (masks) flat = BranchMerger(flat).take();
}

}  // namespace fuser
