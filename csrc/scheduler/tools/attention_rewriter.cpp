#include "scheduler/tools/attention_rewriter.h"

#include <limits>

#include "flat/passes.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

class Arithmetic {
 public:
  explicit Arithmetic(ValueBuilder& builder) : builder_(builder) {}

  int constant(double number) { return builder_.constant(number, DType::Float); }
  int math(Math function, std::vector<int> operands) {
    return builder_.math(function, std::move(operands),
                         info(function).predicate ? DType::Bool : DType::Float);
  }
  int reduce(Op op, std::vector<int> operands, AxisSet axes, DType dtype = DType::Float) {
    op.kind = OpKind::Reduce;
    return builder_.add(
        {.op = op, .type = dtype, .operands = std::move(operands), .reduced = axes});
  }

  // `counts` is the sum that each logit stands for, or -1 for one each.
  std::array<int, 3> weigh(int logits, int counts, int values, AxisSet axes) {
    const int maximum = reduce({.reducer = Reducer::Max}, {logits}, axes);
    const int shift =
        math(Math::Where, {math(Math::Equal, {maximum, constant(kHidden)}), constant(0), maximum});
    const int weights = math(Math::FastExp, {math(Math::Sub, {logits, shift})});
    if (counts >= 0) {
      return {maximum, reduce({}, {math(Math::Mul, {weights, counts})}, axes),
              reduce({}, {math(Math::Mul, {weights, values})}, axes)};
    }
    return {maximum, reduce({}, {weights}, axes),
            reduce({.contraction = Contraction::Product}, {weights, values}, axes)};
  }

  int mean(const Op& op, const std::array<int, 3>& sums) {
    const int quotient = math(Math::Mul, {sums[2], math(Math::Div, {constant(1), sums[1]})});
    if (toDouble(op.value) == 0) return quotient;
    return math(Math::Where, {math(Math::Equal, {sums[1], constant(0)}), constant(0), quotient});
  }

 private:
  ValueBuilder& builder_;
};

bool isHidden(const FlatFusion& flat, int value) {
  const Op& op = flat.values[withoutCasts(flat, value)].op;
  return op.kind == OpKind::Constant && toDouble(op.value) == kHidden;
}

}  // namespace

int withoutCasts(const FlatFusion& flat, int value) {
  while (flat.values[value].op.kind == OpKind::Cast &&
         isFloating(flat.values[flat.values[value].operands[0]].type.dtype))
    value = flat.values[value].operands[0];
  return value;
}

int AttentionRewriter::math(Math function, std::vector<int> operands) {
  return Arithmetic(builder_).math(function, std::move(operands));
}

AttentionRewriter::Sums AttentionRewriter::weigh(int logits, int values, AxisSet axes) {
  return Arithmetic(builder_).weigh(logits, -1, values, axes);
}

// Conditions under which the logit is not -inf, that are known before any key is loaded.
void AttentionRewriter::findMasks(Reindexer& side, int logit, const std::vector<bool>& needsKeys,
                                  std::vector<int>& masks) {
  logit = withoutCasts(old_, logit);
  const FlatValue& value = old_.values[logit];
  if (!needsKeys[logit]) {
    if ((value.axes & setOf(axes_.positions)) != 0)
      masks.push_back(math(Math::NotEqual, {side.value(logit), constant(kHidden)}));
    return;
  }
  if (value.op.kind != OpKind::Math) return;
  if (value.op.math == Math::Add) {
    for (const int operand : value.operands) findMasks(side, operand, needsKeys, masks);
  }
  if (value.op.math != Math::Where || needsKeys[value.operands[0]]) return;
  for (const int branch : {1, 2}) {
    if (!isHidden(old_, value.operands[branch])) continue;
    const int test = side.value(value.operands[0]);
    masks.push_back(branch == 2 ? test : builder_.math(Math::Not, {test}, DType::Bool));
    return findMasks(side, value.operands[3 - branch], needsKeys, masks);
  }
}

int AttentionRewriter::isVisible(Reindexer& side, const Expr& isWithin) {
  std::vector<int> masks;
  findMasks(side, mean_.operands[0],
            old_.computedFrom([&](int i) { return old_.values[i].reduced != 0; }), masks);
  hasMask_ = !masks.empty();
  builder_.statement = mean_.statement;
  int visible = builder_.truth(isWithin);
  for (const int mask : masks) visible = builder_.math(Math::And, {visible, mask}, DType::Bool);
  return visible;
}

int AttentionRewriter::toAnyQuery(int visible, AxisSet queries) {
  queries &= flat_.values[visible].axes;
  if (queries == 0) return visible;
  return Arithmetic(builder_).reduce({.reducer = Reducer::Max}, {visible}, queries, DType::Bool);
}

bool AttentionRewriter::isKeyOrValue(const FlatValue& value) const {
  return value.op.kind == OpKind::Read && (value.axes & setOf(axes_.positions)) != 0 &&
         (value.axes & (setOf(axes_.keyWidth) | setOf(axes_.valueWidth))) != 0;
}

std::optional<int> AttentionRewriter::loadIf(Reindexer& side, int index, int wanted) {
  if (!hasMask_ || wanted < 0 || !isKeyOrValue(old_.values[index])) return std::nullopt;
  FlatValue value = side.draft(index);
  value.op.symbols.push_back(Expr::index("wanted", 2));
  value.op.condition = both(value.op.condition, less(0, value.op.symbols.back()));
  value.operands.push_back(
      builder_.add({.op = {.kind = OpKind::Cast}, .type = DType::Int64, .operands = {wanted}}));
  return side.add(std::move(value));
}

int AttentionRewriter::hiddenUnless(int visible, int logits) {
  builder_.statement = mean_.statement;
  const Op& op = flat_.values[visible].op;
  if (op.kind == OpKind::Iota && op.expr == 1) return logits;
  return math(Math::Where, {visible, logits, constant(kHidden)});
}

int AttentionRewriter::maskedValues(Reindexer& side, int wanted, const Expr& isWithin) {
  const int values = side.value(mean_.operands[1]);
  builder_.statement = mean_.statement;
  const FlatValue& loaded = flat_.values[withoutCasts(flat_, values)];
  const bool isZero = loaded.op.kind == OpKind::Read && hasZero(loaded.type.dtype) &&
                      isKeyOrValue(old_.values[withoutCasts(old_, mean_.operands[1])]) &&
                      both(loaded.op.condition, isWithin) == loaded.op.condition;
  if (isZero || (!hasMask_ && isWithin == 1)) return values;
  return math(Math::Where, {wanted, values, constant(0)});
}

// Gives the first kernel its stores, and returns the second.
FlatFusion AttentionRewriter::storeAndCombine(Reindexer& side, const Sums& sums, const Chunk& own) {
  FlatFusion second{old_.source};
  const AxisSet kept = old_.allAxes() & ~old_.reducedAxes();
  for (const int axis : members(kept)) second.axes.push_back(old_.axes[axis]);
  const Expr chunk = addAxis(second, "chunk", own.chunks);
  ValueBuilder builder(second);
  Sums loads{};
  for (int i = 0; i < count(sums); ++i) {
    const bool isWide = i == 2;
    Expr address = chunk;
    Expr elements = own.chunks;
    for (const int axis : members(isWide ? kept : kept & ~setOf(axes_.valueWidth))) {
      address = address * old_.extent(axis) + old_.axes[axis];
      elements = elements * old_.extent(axis);
    }
    std::vector<Buffer>& buffers = old_.source->buffers;
    buffers.push_back({.type = DType::Float, .sizes = {elements}, .strides = {1}});
    FlatStore store{.value = sums[i],
                    .buffer = count(buffers) - 1,
                    .address = side.formula(substitute(address, {chunk}, {own.index})),
                    .mask = isWide ? own.isWithinResult : own.storesTotals};
    store.axes =
        flat_.axesOf(store.address) | flat_.axesOf(store.mask) | flat_.values[store.value].axes;
    loads[i] = builder.add({.op = {.kind = OpKind::Read, .expr = address},
                            .type = DType::Float,
                            .buffer = store.buffer});
    flat_.stores.push_back(std::move(store));
  }
  builder.statement = mean_.statement;
  Arithmetic math(builder);
  const int mean =
      math.mean(mean_.op, math.weigh(loads[0], loads[1], loads[2], second.axesOf(chunk)));
  Reindexer copies(old_, second, builder);
  copies.intercept = [&](int value) {
    return value == axes_.mean ? std::optional(mean) : std::nullopt;
  };
  for (const FlatStore& store : old_.stores) copies.store(store);
  arrangeAxes(second);
  return second;
}

ScheduledKernels AttentionRewriter::finish(Reindexer& side, const Sums& sums, const Chunk& chunk,
                                           const Device& device) {
  if (chunk.chunks == 1) {
    side.intercept = [&, other = side.intercept](int value) -> std::optional<int> {
      if (value == axes_.mean) return Arithmetic(builder_).mean(mean_.op, sums);
      return other ? other(value) : std::nullopt;
    };
    for (const FlatStore& store : old_.stores) side.store(store, chunk.isWithinResult);
    flat_.prune();
    return alone(scheduleLoops());
  }
  const FlatFusion second = storeAndCombine(side, sums, chunk);
  flat_.prune();
  ScheduledKernels kernels = alone(scheduleLoops());
  for (ScheduledKernel& kernel :
       propose(second, device, SecondKernel::Forbidden).schedule(second)) {
    kernel.cuts = {"the chunks of a softmax are combined by a second kernel"};
    kernels.push_back(std::move(kernel));
  }
  return kernels;
}

}  // namespace fuser
