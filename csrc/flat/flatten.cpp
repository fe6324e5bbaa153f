#include "flat/flatten.h"

#include <ranges>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "flat/axis_mapping.h"
#include "flat/ordered_use.h"
#include "flat/value_builder.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

// NVRTC's time grows with the square of a kernel's length, and one this long no longer waits for
// memory, so a cut costs little.
constexpr int kMostValues = 256;
constexpr int kMostBuffers = 256;  // their pointers take half of the 4 KiB for parameters
constexpr int64_t kLargestIndex = 512;

// A tensor at some indices. Where `mask` fails the value is discarded, and the indices may be out
// of bounds.
struct IndexedUse {
  const Tensor* tensor = nullptr;
  Indices at;
  Expr mask = 1;

  bool operator==(const IndexedUse&) const = default;
};

struct IndexedUseHash {
  size_t operator()(const IndexedUse& use) const {
    size_t hash = use.mask.hash() + use.tensor->number;
    for (const Expr& index : use.at) hash = hash * 31 + index.hash();
    return hash;
  }
};

// Drops the clauses about axes that `at` does not have, so that more uses are equal.
Expr relevantPart(const Expr& mask, const Indices& at) {
  Expr result = 1;
  for (const Expr& clause : clauses(mask)) {
    bool hasIndex = false;
    bool shared = false;
    visit(clause, [&](const Expr& part) {
      if (!part.limit()) return;
      hasIndex = true;
      shared |= std::ranges::any_of(at, [&](const Expr& index) { return dependsOn(index, part); });
    });
    if (shared || !hasIndex) result = both(result, clause);
  }
  return result;
}

class Flattener {
 public:
  Flattener(Fusion& fusion, const std::vector<Store>& stores, const BufferLookup& bufferOf,
            const AxisMapping& mapping, int64_t mostUses)
      : bufferOf_(bufferOf), mapping_(mapping), mostUses_(mostUses) {
    flat_.source = &fusion;
    flat_.axes = mapping.axes();
    for (const Store& store : stores) stored_.insert(store.tensor);
    for (const Store& store : stores) addStore(store);
    flat_.prune();
  }

  FlatFusion take() { return std::move(flat_); }

 private:
  // A use that waits for the values of its operands.
  struct Pending {
    IndexedUse use;
    std::vector<int> values;
    std::vector<Expr> exists;  // for each value
    int visited = 0;
  };

  void addStore(const Store& store) {
    Indices at = mapping_.of(store.tensor);
    for (int i = 0; i < count(at); ++i) {
      if (store.tensor->extent(i) == 1) at[i] = 0;
    }
    const Tensor& tensor = *store.tensor;
    const bool scatters = tensor.op.kind == OpKind::Write;
    int value = valueOf({scatters ? tensor.operands[0] : &tensor, at});
    // A store rounds by itself.
    const FlatValue& last = flat_.values[value];
    if (last.op.kind == OpKind::Cast && isNarrowFloat(last.type.dtype) &&
        last.type == flat_.source->buffers[store.layout.buffer].type &&
        flat_.values[last.operands[0]].type == DType::Float) {
      value = last.operands[0];
    }
    FlatStore result{value, store.layout.buffer};
    result.address = addressOf(store.layout, scatters ? destination(tensor, at, result) : at);
    result.axes = scatters ? axesOf(at) : flat_.axesOf(result.address);
    if (tensor.op.kind == OpKind::Sort && toDouble(tensor.op.value) > 0) {
      result.mask = less(at[tensor.op.position], std::get<int64_t>(tensor.op.value));
      result.axes = axesOf(at);
    }
    flat_.stores.push_back(std::move(result));
  }

  AxisSet axesOf(const Indices& indices) const {
    AxisSet axes = 0;
    for (const Expr& index : indices) axes |= flat_.axesOf(index);
    return axes;
  }

  // The indices that a scatter's element goes to. Those that depend on data become the store's.
  Indices destination(const Tensor& write, const Indices& at, FlatStore& store) {
    store.mode = write.op.mode;
    // They have been checked. An index into an axis of extent 1 must still be.
    const Expr limit = flat_.source->buffers[store.buffer].span() + 1;
    Indices indices;
    for (const Tensor* operand : write.operands | std::views::drop(1)) {
      const int value = valueOf({operand, at});
      const Op& op = flat_.values[value].op;
      // Only the source's own index is sure to differ from element to element.
      if (op.kind == OpKind::Iota && contains(at, op.expr)) {
        indices.push_back(op.expr);
        continue;
      }
      indices.push_back(Expr::index(str("to", indices.size()), limit));
      store.indices.push_back(value);
      store.symbols.push_back(indices.back());
    }
    return indices;
  }

  // Where a scan or a sort needs its operands: wherever they have an element, whatever the mask of
  // its own use is.
  IndexedUse operandsOfOrdered(const IndexedUse& use) const {
    IndexedUse operands{use.tensor, describeUse(flat_, *use.tensor, use.at).operandAt};
    if (use.mask != 1) operands.mask = isInside(*use.tensor, operands.at);
    FUSER_REFUSE_UNLESS(operands.mask != 0, "a scan's or a sort's result is masked out");
    return operands;
  }

  static Expr isInside(const Tensor& tensor, const Indices& at) {
    Expr inside = 1;
    for (int i = 0; i < count(at); ++i) inside = both(inside, inRange(at[i], tensor.extent(i)));
    return inside;
  }

  int ordered(const IndexedUse& use, const std::vector<int>& operands) {
    const OrderedUse found = describeUse(flat_, *use.tensor, use.at);
    FlatValue value{.op = use.tensor->op,
                    .type = use.tensor->type,
                    .operands = operands,
                    .axes = axesOf(use.at),
                    .ordered = only(found.axis)};
    value.op.reverse = found.reverse;
    value.op.exclusive = found.exclusive;
    value.op.position = 0;
    value.op.condition = operandsOfOrdered(use).mask;
    return builder_.add(std::move(value));
  }

  // A gathered index without a check is in range only where the axes that it comes from are, and
  // the earlier gathered indices.
  Indices withUncheckedAxes(Indices at) const {
    AxisSet axes = 0;
    int last = -1;
    for (const auto& [symbol, index] : valueOfSymbol_) {
      const FlatValue& value = flat_.values[index];
      const auto uses = [&, &part = symbol](const Expr& each) { return dependsOn(each, part); };
      if (value.op.kind == OpKind::CheckIndex || std::ranges::none_of(at, uses)) continue;
      axes |= value.axes;
      last = std::max(last, index);
    }
    for (const auto& [symbol, index] : valueOfSymbol_) {
      if (index < last) at.push_back(symbol);
    }
    for (const int axis : members(axes)) at.push_back(flat_.axes[axis]);
    return at;
  }

  int valueOf(const IndexedUse& first) {
    std::vector<Pending> stack = {{first}};
    while (!valueOfUse_.contains(first)) {
      Pending& top = stack.back();
      if (std::optional<IndexedUse> next = nextUse(top)) {
        next->mask = next->mask == 1 ? 1 : relevantPart(next->mask, withUncheckedAxes(next->at));
        if (const auto found = valueOfUse_.find(*next); found != valueOfUse_.end()) {
          top.values.push_back(found->second);
        } else {
          stack.push_back({std::move(*next)});
        }
        continue;
      }
      const int value = makeValue(top);
      valueOfUse_.emplace(std::move(top.use), value);
      FUSER_REFUSE_UNLESS(count(valueOfUse_) <= mostUses_,
                          "the same values would be computed at too many different indices");
      stack.pop_back();
      if (!stack.empty()) stack.back().values.push_back(value);
    }
    return valueOfUse_.at(first);
  }

  std::optional<IndexedUse> nextUse(Pending& pending) {
    if (pending.visited == 0 && bufferOf_(pending.use.tensor)) return std::nullopt;
    const bool isOrdered = has(pending.use.tensor->op.kind, kOrdered);
    const auto [tensor, at, mask] = isOrdered ? operandsOfOrdered(pending.use) : pending.use;
    const int operands = count(tensor->operands);
    insideOrdered_ += isOrdered ? (pending.visited == 0) - (pending.visited == operands) : 0;
    while (pending.visited < operands) {
      // A gather needs its indices before it can index its source.
      const bool gathers = tensor->op.kind == OpKind::Gather;
      const int operand = gathers ? (pending.visited + 1) % operands : pending.visited;
      ++pending.visited;
      const bool reduces = tensor->op.kind == OpKind::Reduce;
      Element element = operandElement(*tensor, operand, reduces ? mapping_.of(*tensor, at) : at);
      const Expr within =
          reduces && !mapping_.reducesWhereUsed(tensor) ? 1 : both(mask, element.exists);
      if (within == 0) continue;
      if (gathers && operand == 0) pointAt(*tensor, pending.values, element.indices);
      for (const Expr& index : element.indices) {
        FUSER_REFUSE_UNLESS(index.size() <= kLargestIndex || mostUses_ == INT64_MAX,
                            "their indices would be too involved");
      }
      pending.exists.push_back(element.exists);
      return IndexedUse{tensor->operands[operand], std::move(element.indices), within};
    }
    return std::nullopt;
  }

  // Each gathered axis gets a symbol that stands for the value of its index, or its formula.
  void pointAt(const Tensor& gather, const std::vector<int>& indexValues, Indices& indices) {
    auto value = indexValues.begin();
    for (int i = 0; i < count(indices); ++i) {
      if (gather.op.axes[i] >= 0) continue;
      const Op& op = flat_.values[*value].op;
      const bool isFormula = op.kind == OpKind::Iota;
      indices[i] =
          isFormula ? op.expr : Expr::index(str("v", *value), gather.operands[0]->extent(i));
      if (!isFormula) valueOfSymbol_.emplace(indices[i], *value);
      ++value;
    }
  }

  int makeValue(const Pending& pending) {
    const auto& [tensor, at, mask] = pending.use;
    builder_.statement = tensor->statement;
    if (const std::optional<Layout> layout = bufferOf_(tensor))
      return read(*tensor, *layout, at, mask);
    const Op& op = tensor->op;
    const std::vector<int>& operands = pending.values;
    switch (op.kind) {
      case OpKind::Iota:
        return formula({.op = {.kind = OpKind::Iota, .expr = substitute(op.expr, op.symbols, at)},
                        .type = tensor->type});
      case OpKind::CheckIndex:
        return formula({.op = {.kind = op.kind, .expr = op.expr, .condition = mask},
                        .type = tensor->type,
                        .operands = operands});
      case OpKind::Cast:
        return cast(*tensor, operands[0]);
      case OpKind::Reduce:
        return reduction(*tensor, at, operands);
      case OpKind::Scan:
      case OpKind::Sort:
        return ordered(pending.use, operands);
      case OpKind::Pad:
      case OpKind::Cat:
        return choose(*tensor, pending);
      case OpKind::Gather:
        return gathered(*tensor, operands);
      case OpKind::Constant:
      case OpKind::Argument:
      case OpKind::Math:
      case OpKind::BitCast:
      case OpKind::Field:
        return builder_.add({.op = op, .type = tensor->type, .operands = operands});
      case OpKind::Copy:
      case OpKind::Permute:
      case OpKind::Unsqueeze:
      case OpKind::Squeeze:
      case OpKind::Expand:
      case OpKind::Reshape:
      case OpKind::Slice:
        return operands[0];  // they have changed only the indices
      case OpKind::Input:
      case OpKind::PairBytes:
      case OpKind::Collect:
      case OpKind::Scatter:
      case OpKind::Read:
      case OpKind::Write:
      case OpKind::Partials:
        break;
    }
    throw InternalError(str("flatten: ", toString(*tensor), " has no buffer, and no formula"));
  }

  int read(const Tensor& tensor, const Layout& layout, const Indices& at, Expr mask) {
    for (int i = 0; i < count(at); ++i) {
      if (mask != 1 && inRange(at[i], tensor.extent(i)) == 0)
        return builder_.constant(false, tensor.type);
    }
    // What a scan takes in is often needed beside it too. Without a mask it is the same value.
    if (insideOrdered_ > 0 && isInside(tensor, at) == 1 && withUncheckedAxes(at) == at) mask = 1;
    builder_.statement = -1;
    return formula(
        {.op = {.kind = OpKind::Read, .expr = addressOf(layout, at), .condition = std::move(mask)},
         .type = tensor.type,
         .buffer = layout.buffer});
  }

  // In registers a narrow float is a float32, so only rounding is left of a cast between them.
  int cast(const Tensor& tensor, int operand) {
    const DType from = flat_.values[operand].type.dtype;
    const bool skipped = tensor.op.optional && !stored_.contains(&tensor);
    if (skipped || from == tensor.dtype() || computeType(from) == tensor.dtype()) return operand;
    // Rounding it again would change nothing, and can crash ptxas.
    if (isFloat8(tensor.dtype()) && choosesAmong(tensor.dtype(), flat_.values[operand])) {
      float8Choices_.emplace(operand, tensor.dtype());
      return operand;
    }
    return builder_.add({.op = {.kind = OpKind::Cast}, .type = tensor.type, .operands = {operand}});
  }

  bool choosesAmong(DType dtype, const FlatValue& value) const {
    const auto fits = [&](int branch) {
      return flat_.values[branch].type == dtype || float8Choices_.contains({branch, dtype});
    };
    return value.op.kind == OpKind::Math && value.op.math == Math::Where &&
           fits(value.operands[1]) && fits(value.operands[2]);
  }

  int reduction(const Tensor& tensor, const Indices& at, const std::vector<int>& operands) {
    const Indices own = mapping_.of(tensor, at);
    FlatValue value{.op = tensor.op, .type = tensor.type, .operands = operands};
    for (int i = 0; i < count(own); ++i) {
      if (tensor.logical[i]->isReduction()) {
        value.reduced |= flat_.axesOf(own[i]);
      } else {
        FUSER_REFUSE_UNLESS(at[i] == own[i], "a reduction's result is needed for another row");
      }
    }
    return builder_.add(std::move(value));
  }

  int choose(const Tensor& tensor, const Pending& pending) {
    const bool pads = tensor.op.kind == OpKind::Pad;
    int next = count(pending.values) - 1;
    const bool bare = !pads && next >= 0;
    int result = bare ? pending.values[next--] : builder_.constant(tensor.op.value, tensor.type);
    for (; next >= 0; --next) {
      const int value = pending.values[next];
      const Expr& exists = pending.exists[next];
      // A masked load gives zero by itself.
      const Op& op = flat_.values[value].op;
      const bool filled =
          pads && op.kind == OpKind::Read && both(op.condition, exists) == op.condition &&
          isPositiveZero(tensor.op.value) && hasZero(flat_.values[value].type.dtype);
      result =
          exists == 1 || filled
              ? value
              : builder_.math(
                    Math::Where,
                    {formula({.op = {.kind = OpKind::Iota, .expr = exists}, .type = DType::Bool}),
                     value, result},
                    tensor.type);
    }
    return result;
  }

  // An index into an axis of extent 1 picks nothing, but must still be checked.
  int gathered(const Tensor& tensor, const std::vector<int>& operands) {
    int result = operands.back();
    auto index = operands.begin();
    for (int i = 0; i < count(tensor.op.axes); ++i) {
      if (tensor.op.axes[i] >= 0) continue;
      if (tensor.operands[0]->extent(i) == 1) {
        const int used =
            builder_.add({.op = {.kind = OpKind::Cast}, .type = DType::Bool, .operands = {*index}});
        result = builder_.math(Math::Where, {used, result, result}, tensor.type);
      }
      ++index;
    }
    return result;
  }

  // A value with expressions in it. The gathered indices that they mention become operands.
  int formula(FlatValue value) {
    for (const Expr* expr : {&value.op.expr, &value.op.condition}) {
      if (valueOfSymbol_.empty()) continue;
      visit(*expr, [&](const Expr& part) {
        const auto found = valueOfSymbol_.find(part);
        if (part.isConstant() || found == valueOfSymbol_.end() || contains(value.op.symbols, part))
          return;
        value.op.symbols.push_back(part);
        value.operands.push_back(found->second);
      });
    }
    return builder_.add(std::move(value));
  }

  const BufferLookup& bufferOf_;
  const AxisMapping& mapping_;
  const int64_t mostUses_;
  FlatFusion flat_;
  ValueBuilder builder_{flat_};
  std::unordered_set<const Tensor*> stored_;
  std::set<std::pair<int, DType>> float8Choices_;
  int insideOrdered_ = 0;  // the scans and sorts that wait for their operands
  std::unordered_map<IndexedUse, int, IndexedUseHash> valueOfUse_;
  std::unordered_map<Expr, int> valueOfSymbol_;
};

std::vector<const Tensor*> subgraphOf(const std::vector<Store>& stores,
                                      const BufferLookup& bufferOf) {
  std::vector<const Tensor*> subgraph;
  std::unordered_set<const Tensor*> seen;
  const auto enter = [&](const Tensor* tensor) {
    if (seen.insert(tensor).second) subgraph.push_back(tensor);
  };
  for (const Store& store : stores) enter(store.tensor);
  for (int next = 0; next < count(subgraph); ++next) {
    if (!bufferOf(subgraph[next])) std::ranges::for_each(subgraph[next]->operands, enter);
  }
  return subgraph;
}

// The axis of a scan or a sort must stay whole, so it is left out of them.
std::vector<Expr> formulasToRefine(const FlatFusion& flat) {
  Indices whole;
  for (const FlatValue& value : flat.values) {
    for (const int axis : members(value.ordered)) appendUnique(whole, flat.axes[axis]);
  }
  std::vector<Expr> formulas;
  for (const FlatValue& value : flat.values) {
    for (const Expr& formula : {value.op.expr, value.op.condition}) {
      if (formula.isConstant()) continue;
      formulas.push_back(whole.empty() ? formula
                                       : substitute(formula, whole, Indices(whole.size(), 0)));
    }
  }
  return formulas;
}

}  // namespace

FlatFusion flatten(Fusion& fusion, const std::vector<Store>& stores, const BufferLookup& bufferOf,
                   Budget budget) {
  const std::vector<const Tensor*> subgraph = subgraphOf(stores, bufferOf);
  const auto computed = [&](const Tensor* tensor) { return !bufferOf(tensor); };
  std::vector<const Tensor*> stored;
  for (const Store& store : stores) appendUnique(stored, store.tensor);
  AxisMapping mapping(subgraph, computed, stored);

  const bool limited = budget == Budget::Limited;
  const int64_t mostUses = limited ? 4 * count(subgraph) + 256 : INT64_MAX;
  FlatFusion flat;
  std::vector<Expr> formulas;
  do {
    mapping.requireOneToOne();
    flat = Flattener(fusion, stores, bufferOf, mapping, mostUses).take();
    formulas = formulasToRefine(flat);
  } while (mapping.refine(formulas));

  std::unordered_set<int> buffers;
  for (const FlatValue& value : flat.values) buffers.insert(value.buffer);
  for (const FlatStore& store : flat.stores) buffers.insert(store.buffer);
  FUSER_REFUSE_UNLESS(
      !limited || (count(flat.values) <= kMostValues && count(buffers) <= kMostBuffers),
      "one kernel would have too many ops or tensors");
  verifyIfStrict(flat, "flatten");
  return flat;
}

}  // namespace fuser
