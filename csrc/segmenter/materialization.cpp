#include "segmenter/materialization.h"

#include <map>
#include <ranges>
#include <unordered_set>

#include "ir/ops.h"
#include "passes/passes.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int64_t kLongestFormula = 96;  // ops and loads, counted as a tree
constexpr int kMostRegroupings = 5;      // reshapes in a row, each of which can double an index
constexpr int kMostStatistics = 6;       // or in a chain of norms each would redo all before it
constexpr int64_t kCheap = 6;            // instructions
constexpr int64_t kFewCopies = 8;  // one thread makes them all, from a value that it computes once
constexpr int64_t kLargeCat = int64_t{1} << 20;     // elements
constexpr int64_t kLaunchBytes = int64_t{8} << 20;  // that take as long as a further kernel
constexpr int64_t kLongPart = 256;                  // elements in a row

// What it takes to compute one element of a tensor from materialization points and inputs.
struct Formula {
  int64_t length = 1;
  int64_t instructions = 0;
  int regroupings = 0;
  bool followsReduction = false;
  bool varies = false;  // if not, a thread computes it once for all its elements
  std::map<const Tensor*, int64_t> sources;  // each with its bytes
};

// How often each element of a tensor is used.
enum class Reuse : uint8_t { Once, FewCopies, Widely };

Reuse reuseBy(const Tensor& consumer, const Tensor& operand) {
  const OpKind kind = consumer.op.kind;
  const bool grows = (kind == OpKind::Math || kind == OpKind::Expand) &&
                     std::ranges::count_if(consumer.logical, std::not_fn(&Id::isBroadcast)) >
                         operand.rank() - std::ranges::count(operand.shape(), Expr(1));
  if (!grows) return Reuse::Once;
  if (kind == OpKind::Math) return Reuse::Widely;
  Expr copies = 1;
  for (int i = 0; i < operand.rank(); ++i) {
    if (operand.extent(i) == 1) copies = copies * consumer.extent(i);
  }
  return copies.range().high <= kFewCopies ? Reuse::FewCopies : Reuse::Widely;
}

bool widens(const Tensor& tensor) {
  return tensor.op.kind == OpKind::Cast &&
         byteSize(tensor.type) > byteSize(tensor.operands[0]->type);
}

// Whether it is new data, and not elements that are in memory or in another tensor already.
bool computes(const Tensor& tensor) { return tensor.hasLoops() && !has(tensor.op.kind, kMoves); }

// Whether storing its operand would be at least as good.
bool passesThrough(const Tensor& tensor) { return isView(tensor.op.kind) || widens(tensor); }

// The slices of columns that a product's result is cut in, after pointwise math that nothing else
// reads, or none. The search ends at a tensor that is `taken`.
std::vector<Tensor*> partsOfResult(const Tensor& product,
                                   const std::vector<std::vector<Tensor*>>& consumers,
                                   const std::function<bool(const Tensor*)>& taken) {
  const Expr elements = fuser::product(product.shape());
  const Tensor* whole = &product;
  for (; consumers[whole->number].size() == 1; whole = consumers[whole->number][0]) {
    const Tensor& next = *consumers[whole->number][0];
    const OpKind kind = next.op.kind;
    const bool keepsOrder = kind == OpKind::Math || kind == OpKind::Cast ||
                            (has(kind, kRearranges) && kind != OpKind::Permute);
    if (taken(whole) || !keepsOrder || fuser::product(next.shape()) != elements) return {};
  }
  const std::vector<Tensor*>& parts = consumers[whole->number];
  if (taken(whole)) return {};
  Expr sliced = 0;
  for (const Tensor* part : parts) {
    if (part->op.kind != OpKind::Slice) return {};
    const Shape shape = whole->shape();
    const Expr inside = fuser::product(Shape(shape.begin() + part->op.position, shape.end()));
    if (!exactQuotient(product.extent(product.rank() - 2), inside)) return {};
    sliced = sliced + fuser::product(part->shape());
  }
  return sliced == elements ? parts : std::vector<Tensor*>();
}

class PointFinder {
 public:
  explicit PointFinder(Fusion& fusion) : fusion_(fusion) {}

  Materialization find() {
    consumers_ = consumersOf(fusion_);
    std::vector<int> storeCounts(fusion_.buffers.size());
    for (const Store& store : fusion_.stores) {
      ++storeCounts[store.layout.buffer];
      stored_.insert(store.tensor);
    }
    // From here on each store has a tensor that it can be made from, and the fusion says so.
    for (const Store& store : std::exchange(fusion_.stores, {})) {
      if (storeCounts[store.layout.buffer] == 1 && scattersInPlace(store)) {
        fusion_.stores.insert(fusion_.stores.begin(), store);
      } else if (fusion_.buffers[store.layout.buffer].role == Buffer::Role::Input) {
        // A write is a bare copy from a point. As it reads no input, it can always run last.
        Tensor* value = computes(*store.tensor) ? store.tensor : copy(store.tensor);
        forced_.insert(value);
        writes_.push_back({copy(value), store.layout});
      } else {
        appendAll(fusion_.stores, pieces(store));
      }
    }
    for (const Store& store : fusion_.stores) results_[store.tensor].push_back(store.layout);
    appendAll(fusion_.stores, writes_);

    const std::vector<Tensor*> tensors = fusion_.sorted();
    consumers_ = consumersOf(fusion_);
    orders_ = naturalOrders(fusion_);
    formulas_.resize(fusion_.tensorCount());
    materialization_.stored.resize(fusion_.tensorCount());
    for (Tensor* tensor : tensors) {
      if (tensor->op.contraction == Contraction::Product) addProduct(*tensor);
      if (tensor->op.contraction == Contraction::Matmul) addMatmul(*tensor);
    }
    const std::vector<Reuse> reuse = findReuse(tensors);
    for (Tensor* tensor : tensors) visit(*tensor, reuse[tensor->number]);
    addWrites();
    markStatistics(tensors);
    return std::move(materialization_);
  }

 private:
  // Whether it writes scatters into an input back to that input, and nothing else reads what the
  // input held before, or between them.
  bool scattersInPlace(const Store& store) const {
    const Tensor* base = store.tensor;
    for (; base->op.kind == OpKind::Scatter; base = base->operands[0]) {
      if (consumers_[base->operands[0]->number].size() > 1 || stored_.contains(base->operands[0]))
        return false;
    }
    return base != store.tensor && base->op.kind == OpKind::Input &&
           base->layout.buffer == store.layout.buffer && store.layout.offset == 0 &&
           base->layout.strides == store.layout.strides;
  }

  // The stores that make up this one. Views on the way out become its strides, and a cat becomes
  // one store for each operand.
  std::vector<Store> pieces(const Store& whole) {
    std::vector<Store> result;
    std::vector<Store> pending = {whole};
    while (!pending.empty()) {
      const Store store = withoutViews(pending.back());
      pending.pop_back();
      Store inner = store;
      while (inner.tensor->op.kind == OpKind::Cast &&
             convertsLikeStore(*inner.tensor, store.layout)) {
        inner = withoutViews({inner.tensor->operands[0], inner.layout});
      }
      if (inner.tensor->op.kind != OpKind::Cat || !worthSplitting(inner)) {
        const OpKind kind = store.tensor->op.kind;
        const bool readable = (computes(*store.tensor) || kind == OpKind::Scatter) &&
                              kind != OpKind::Iota &&
                              store.tensor->type == fusion_.buffers[store.layout.buffer].type;
        result.push_back({readable ? store.tensor : copy(store.tensor), store.layout});
        continue;
      }
      const int axis = inner.tensor->op.position;
      const auto first = static_cast<std::ptrdiff_t>(pending.size());
      for (Tensor* part : inner.tensor->operands) {
        pending.push_back({part, inner.layout});
        inner.layout.offset = inner.layout.offset + part->extent(axis) * inner.layout.strides[axis];
      }
      std::reverse(pending.begin() + first, pending.end());
    }
    return result;
  }

  static Store withoutViews(Store store) {
    while (const auto layout = layoutOfOperand(*store.tensor, store.layout)) {
      store = {store.tensor->operands[0], *layout};
    }
    return store;
  }

  bool convertsLikeStore(const Tensor& cast, const Layout& layout) const {
    const DType stored = fusion_.buffers[layout.buffer].type.dtype;
    const auto fits = [&](DType dtype) { return dtype == stored || dtype == computeType(stored); };
    return fits(cast.dtype()) && fits(cast.operands[0]->dtype());
  }

  // Parts of one shape end up in one kernel, but interleaved ones would each write half of every
  // sector. Others cost a launch each, and a pass over all the pages of the result.
  bool worthSplitting(const Store& store) const {
    const Tensor& cat = *store.tensor;
    if (count(cat.operands) > kFewParts) return true;
    const int axis = cat.op.position;
    const bool alike = std::ranges::all_of(cat.operands, [&](const Tensor* part) {
      return part->extent(axis) == cat.operands[0]->extent(axis);
    });
    if (!alike && !fusion_.sizes.isLess(kLargeCat, product(cat.shape()))) return false;
    return std::ranges::none_of(cat.operands, [&](const Tensor* part) {
      return fusion_.sizes.isLess(part->extent(axis) * store.layout.strides[axis],
                                  alike ? kShortestPart : kLongPart);
    });
  }

  void storeOperand(const Tensor* operand) {
    while (passesThrough(*operand) && operand->op.kind != OpKind::Slice)
      operand = operand->operands[0];
    const Tensor* source = operand;
    while (passesThrough(*source)) source = source->operands[0];
    if (source->hasLoops()) forced_.insert(operand);
  }

  // If the product's result is only cut in parts, as for queries, keys and values, those are points
  // in its place. Returns whether it is.
  bool storeParts(const Tensor& product) {
    std::vector<const Tensor*> wholes;
    const std::vector<Tensor*> parts =
        partsOfResult(product, consumers_, [&](const Tensor* tensor) {
          wholes.push_back(tensor);
          return results_.contains(tensor) || forced_.contains(tensor) || inParts_.contains(tensor);
        });
    forced_.insert(parts.begin(), parts.end());
    if (!parts.empty()) inParts_.insert(wholes.begin(), wholes.end());
    return !parts.empty();
  }

  // Every block of a product needs all of its smaller operand, so that is a point.
  void addProduct(const Tensor& product) {
    storeOperand(
        product.operands[bytes(*product.operands[0]) > bytes(*product.operands[1]) ? 1 : 0]);
    storeParts(product);
  }

  // TMA loads both operands. The result is rounded, after its bias, before anything else sees it.
  void addMatmul(const Tensor& matmul) {
    for (const Tensor* operand : matmul.operands) storeOperand(operand);
    if (storeParts(matmul)) return;
    const Tensor* result = &matmul;
    while (result->op.kind != OpKind::Cast && consumers_[result->number].size() == 1 &&
           !results_.contains(result)) {
      inParts_.insert(std::exchange(result, consumers_[result->number][0]));
    }
    forced_.insert(result);
  }

  std::vector<Reuse> findReuse(const std::vector<Tensor*>& tensors) const {
    std::vector<Reuse> reuse(fusion_.tensorCount());
    for (auto next = tensors.rbegin(); next != tensors.rend(); ++next) {
      const Tensor& consumer = **next;
      const Reuse later = passesThrough(consumer) ? reuse[consumer.number] : Reuse::Once;
      for (const Tensor* operand : consumer.operands) {
        Reuse& widest = reuse[operand->number];
        widest = std::max({widest, later, reuseBy(consumer, *operand)});
      }
    }
    return reuse;
  }

  void markStatistics(const std::vector<Tensor*>& tensors) {
    std::unordered_set<const Tensor*> broadcast;
    for (const Tensor* consumer : tensors | std::views::reverse) {
      for (const Tensor* operand : consumer->operands) {
        if (broadcast.contains(consumer) || reuseBy(*consumer, *operand) != Reuse::Once)
          broadcast.insert(operand);
      }
    }
    for (MaterializationPoint& point : materialization_.points)
      point.isStatistic = isPlainReduction(*point.tensor) && broadcast.contains(point.tensor);
  }

  int64_t bytes(const Tensor& tensor) const {
    return fusion_.sizes.atMost(product(tensor.shape())) * byteSize(tensor.type);
  }

  void visit(Tensor& tensor, Reuse reuse) {
    Formula& formula = formulas_[tensor.number];
    const OpKind kind = tensor.op.kind;
    if (kind == OpKind::Input) {
      materialization_.stored[tensor.number] = {tensor.layout};
      formula.varies = product(tensor.shape()) != 1;
      formula.sources[&tensor] = bytes(tensor);
      return;
    }
    if (kind == OpKind::Write) return;  // it is a part of its scatter
    if (kind == OpKind::Scatter) {
      if (!isScatteredInto(tensor)) addScatter(tensor);
      formula.varies = true;
      formula.sources[&tensor] = bytes(tensor);
      return;
    }
    formula.length = passesThrough(tensor) || !tensor.hasLoops() || kind == OpKind::Cast ? 0 : 1;
    formula.varies = kind == OpKind::Iota || kind == OpKind::Cat || kind == OpKind::Pad;
    if (kind == OpKind::Math) formula.instructions = info(tensor.op.math).cost;
    for (const Tensor* operand : tensor.operands) {
      const Formula& part = formulas_[operand->number];
      formula.length += part.length;
      formula.instructions += part.varies ? part.instructions : 0;
      formula.varies |= part.varies;
      formula.regroupings = std::max(formula.regroupings, part.regroupings);
      formula.followsReduction |= part.followsReduction;
      for (const auto& [source, size] : part.sources) {
        int64_t& used = formula.sources[source];
        // A slice reads only its share, and the parts of a cat read different shares.
        if (kind == OpKind::Cat) used = std::min(used + size, bytes(*source));
        used = std::max(used, kind == OpKind::Slice ? std::min(size, bytes(tensor)) : size);
      }
    }
    if (kind == OpKind::Reshape && !tensor.transforms.empty()) ++formula.regroupings;
    if (!isPoint(tensor, formula, reuse)) return;

    const auto found = results_.find(&tensor);
    if (found != results_.end()) {
      materialization_.stored[tensor.number] = {found->second[0],
                                                {addPoint({&tensor, found->second})}};
    } else {
      addTemporary(tensor);
    }
    const bool small =
        isPlainReduction(tensor) || (formula.followsReduction && reuse != Reuse::Once);
    formula = {.followsReduction = small,
               .varies = product(tensor.shape()) != 1,
               .sources = {{&tensor, bytes(tensor)}}};
  }

  bool isPoint(const Tensor& tensor, const Formula& formula, Reuse reuse) const {
    if (inParts_.contains(&tensor) && !forced_.contains(&tensor)) return false;
    if (results_.contains(&tensor) || forced_.contains(&tensor) || tensor.op.kind == OpKind::Reduce)
      return true;
    // Of a scan's tuple, only the fields that are used are worth storing.
    const Tensor& source = tensor.op.kind == OpKind::Field ? *tensor.operands[0] : tensor;
    if (has(source.op.kind, kOrdered)) return true;
    const std::vector<Tensor*>& consumers = consumers_[tensor.number];
    if (consumers.empty() || !tensor.hasLoops()) return false;
    if (formula.regroupings > kMostRegroupings) return true;
    // The narrower value that comes next is cheaper to store.
    const bool narrowsNext =
        consumers.size() == 1 && consumers[0]->op.kind == OpKind::Cast && !widens(*consumers[0]);
    if (passesThrough(tensor) || (narrowsNext && tensor.op.kind != OpKind::Cat)) return false;
    const auto statistics = std::ranges::count_if(formula.sources, [&](const auto& source) {
      return formulas_[source.first->number].followsReduction;
    });
    if (formula.length > kLongestFormula || statistics > kMostStatistics) return true;
    if (reuse != Reuse::Once && !formula.sources.empty() &&
        (formula.followsReduction || (reuse == Reuse::Widely && formula.instructions > kCheap))) {
      return true;
    }
    int64_t sourceBytes = 0;
    for (const auto& [source, size] : formula.sources) sourceBytes += size;
    const std::vector<Tensor*>& readers = laterReaders(tensor);
    // A kernel that puts slices together again would compute the formula once for each.
    const auto slices = std::ranges::count(readers, OpKind::Slice,
                                           [](const Tensor* reader) { return reader->op.kind; });
    if (slices > 2 && formula.instructions > kCheap) return true;
    if (isCheaperToGather(tensor, sourceBytes)) return true;
    return readers.size() > 1 && sourceBytes > 2 * bytes(tensor) + bytes(tensor) / 8;
  }

  // A gather would fetch each source of the formula, however often it takes the same element.
  bool isCheaperToGather(const Tensor& tensor, int64_t sourceBytes) const {
    if (!isFloating(tensor.dtype()) || bytes(tensor) == 0) return false;
    double copies = 0;
    for (const Tensor* reader : laterReaders(tensor)) {
      if (reader->op.kind != OpKind::Gather) continue;
      const int64_t gathered = bytes(*reader) / byteSize(reader->type) * byteSize(tensor.type);
      copies += static_cast<double>(gathered) / static_cast<double>(bytes(tensor));
    }
    return copies * static_cast<double>(sourceBytes - bytes(tensor)) >
           static_cast<double>(2 * (sourceBytes + bytes(tensor)) + kLaunchBytes);
  }

  const std::vector<Tensor*>& laterReaders(const Tensor& tensor) const {
    const Tensor* next = &tensor;
    while (consumers_[next->number].size() == 1 && passesThrough(*consumers_[next->number][0])) {
      next = consumers_[next->number][0];
    }
    return consumers_[next->number];
  }

  // Whether it is nothing but the base of another scatter, which then goes on in the same buffer.
  bool isScatteredInto(const Tensor& tensor) const {
    const std::vector<Tensor*>& consumers = consumers_[tensor.number];
    return tensor.op.kind == OpKind::Scatter && !results_.contains(&tensor) &&
           consumers.size() == 1 && consumers[0]->op.kind == OpKind::Scatter;
  }

  void addScatter(Tensor& tensor) {
    std::vector<Tensor*> writes = {tensor.operands[1]};
    Tensor* base = tensor.operands[0];
    for (; isScatteredInto(*base); base = base->operands[0]) writes.push_back(base->operands[1]);
    const std::vector<Layout> results =
        results_.contains(&tensor) ? results_.at(&tensor) : std::vector{newBuffer(tensor)};
    Materialization::Stored stored{results[0], {}, true};
    if (base->layout.buffer != results[0].buffer)
      stored.writers = {addPoint({copy(base), {results[0]}})};
    for (Tensor* write : writes | std::views::reverse) {
      stored.writers.push_back(
          addPoint({.tensor = write, .results = {results[0]}, .after = stored.writers}));
    }
    materialization_.stored[tensor.number] = stored;
    if (results.size() > 1) addPoint({copy(&tensor), {results.begin() + 1, results.end()}});
  }

  Layout newBuffer(const Tensor& tensor) {
    Shape shape = tensor.shape();
    if (tensor.op.kind == OpKind::Sort && toDouble(tensor.op.value) > 0)
      shape[tensor.op.position] = std::get<int64_t>(tensor.op.value);
    const Layout layout{.buffer = count(fusion_.buffers),
                        .strides = denseStrides(shape, orders_[tensor.number])};
    fusion_.buffers.push_back({.type = tensor.type, .sizes = shape, .strides = layout.strides});
    return layout;
  }

  void addTemporary(Tensor& tensor) {
    const Layout layout = newBuffer(tensor);
    Materialization::Stored stored{layout};
    if (tensor.op.kind == OpKind::Cat && count(tensor.operands) > kFewParts) {
      stored.inParts = true;
      for (const Store& piece : pieces({&tensor, layout})) {
        stored.writers.push_back(addPoint({copy(piece.tensor), {piece.layout}}));
      }
    } else {
      stored.writers = {addPoint({.tensor = &tensor, .temporary = layout})};
    }
    materialization_.stored[tensor.number] = stored;
  }

  int addPoint(MaterializationPoint point) {
    materialization_.stored.resize(fusion_.tensorCount());
    std::vector<const Tensor*> pending(point.tensor->operands.begin(),
                                       point.tensor->operands.end());
    std::unordered_set<const Tensor*> seen;
    while (!pending.empty()) {
      const Tensor* tensor = pending.back();
      pending.pop_back();
      if (!seen.insert(tensor).second) continue;
      const std::optional<Materialization::Stored>& stored =
          materialization_.stored[tensor->number];
      if (!stored) {
        appendAll(pending, tensor->operands);
      } else if (stored->writers.empty()) {
        point.inputs.push_back(stored->layout.buffer);
      } else {
        appendAll(point.reads, stored->writers);
      }
    }
    materialization_.points.push_back(std::move(point));
    return count(materialization_.points) - 1;
  }

  void addWrites() {
    std::unordered_map<int, std::vector<int>> users;
    for (int i = 0; i < count(materialization_.points); ++i) {
      for (const int input : materialization_.points[i].inputs) users[input].push_back(i);
    }
    for (const auto& [tensor, layout] : writes_) {
      std::vector<int>& before = users[layout.buffer];
      before = {addPoint({.tensor = tensor, .results = {layout}, .after = before})};
    }
  }

  Fusion& fusion_;
  Materialization materialization_;
  std::unordered_map<const Tensor*, std::vector<Layout>> results_;
  std::unordered_set<const Tensor*> stored_;  // as the fusion came
  std::unordered_set<const Tensor*> forced_;
  std::unordered_set<const Tensor*> inParts_;  // between a product and its points; none is one
  std::vector<Store> writes_;
  std::vector<std::vector<Tensor*>> consumers_;
  std::vector<std::vector<int>> orders_;
  std::vector<Formula> formulas_;
};

}  // namespace

Materialization findMaterializationPoints(Fusion& fusion) { return PointFinder(fusion).find(); }

}  // namespace fuser
