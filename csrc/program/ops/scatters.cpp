// Stores at positions that another tensor holds. A position out of range fails the kernel.
#include "program/ops/movement.h"

namespace fuser {
namespace {

// One call. Its operand 0 is the base.
class Scatter {
 public:
  explicit Scatter(OpCall& call)
      : call_(call),
        self_(call.tensor(0)),
        dtype_(self_.dtype()),
        base_(atLeastOneAxis(self_.tensor)) {}

  // As for `scatter` and `index_add`: by the operands dim and index.
  void selectElements() {
    const ProgramValue index = call_.tensor(2);
    if (isEmpty(index.tensor)) {
      selection_.shape = {0};
    } else {
      selection_ = fuser::selectElements(call_, base_, axis(), index);
    }
  }
  void selectSlices(bool wrapsNegative = false) {
    Term index = atLeastOneAxis(call_.tensor(2).tensor);
    FUSER_SUPPORTED(index->rank() == 1, "the index is not a vector");
    if (wrapsNegative && index->type == DType::Int64)
      index = where(index < 0, index + sizeValue(call_.fusion, base_->extent(axis())), index);
    selection_ = selectAlong(base_, axis(), {index.get()});
    selectsSlices_ = true;
  }
  void selectAdvanced() {
    std::vector<Strided> layouts;
    selection_ = fuser::selectAdvanced(call_, layouts);
  }

  // The operand as a source, which has the selection's shape, or is cut or broadcast to it.
  enum class Fit : uint8_t { Exact, Cut, Broadcast };
  Tensor* source(int position, Fit fit) const {
    const Shape& shape = selection_.shape;
    const ProgramValue given = call_.value(position);
    if (given.isNumber ||
        (fit == Fit::Broadcast && given.rank() == 0 && call_.find("value") >= 0)) {
      call_.checkFits(position, dtype_);
      return expand(cast(call_.rounded(given, dtype_).get(), dtype_), shape);
    }
    FUSER_SUPPORTED(given.dtype() == dtype_, "the source is not ", toString(dtype_));
    if (fit == Fit::Broadcast) {
      Shape own = given.shape();
      while (own.size() > shape.size() && own[0] == 1) own.erase(own.begin());
      return expand(reshape(given.tensor, own), shape);
    }
    if (fit == Fit::Cut && contains(shape, Expr(0)))
      return full(call_.fusion, shape, false, dtype_);
    Tensor* tensor = atLeastOneAxis(given.tensor);
    FUSER_SUPPORTED(tensor->rank() == count(shape), "the source has another rank than the index");
    for (int i = 0; i < tensor->rank(); ++i) {
      FUSER_SUPPORTED(fit == Fit::Cut || call_.sizes.isEqual(tensor->extent(i), shape[i]),
                      "the source has another shape than what it goes to");
      tensor = slice(tensor, i, 0, shape[i]);
    }
    return tensor;
  }

  void set(Tensor* source) const { yield(apply(base_, source, StoreMode::Set)); }

  void reduce(const std::string& how, Tensor* source, bool includesBase) const {
    if (how == "amax" || how == "amin") return yield(extreme(source, how == "amax", includesBase));
    FUSER_SUPPORTED(how == "sum" || how == "prod" || (how == "mean" && dtype_ != DType::Bool),
                    "it cannot reduce by '", how, "'");
    const bool multiplies = how == "prod";
    const StoreMode mode = dtype_ == DType::Bool && !multiplies ? StoreMode::Max
                           : multiplies                         ? StoreMode::Mul
                                                                : StoreMode::Add;
    const DType wide = canStore(mode, dtype_) ? dtype_
                       : isFloating(dtype_)   ? DType::Float
                                              : DType::Int32;
    Tensor* result = cast(base_, wide);
    if (!includesBase) result = apply(result, each(multiplies ? 1 : 0, wide), StoreMode::Set);
    result = apply(result, cast(source, wide), mode);
    if (how != "mean") return yield(result);
    Tensor* counts = apply(full(call_.fusion, base_->shape(), includesBase, DType::Int32),
                           each(1, DType::Int32), StoreMode::Add);
    const DType computed = computeType(dtype_);
    yield(compute(isFloating(dtype_) ? Math::Div : Math::FloorDiv,
                  {cast(result, computed), as(larger(counts, 1), computed)})
              .get());
  }

 private:
  int axis() const { return call_.axis(1, self_.rank()); }

  Tensor* each(int64_t value, DType dtype) const {
    return full(call_.fusion, selection_.shape, value, dtype);
  }

  Tensor* apply(Tensor* base, Tensor* source, StoreMode mode) const {
    return isEmpty(source) ? base : scatter(base, source, selection_.axes, mode);
  }

  // By the maximum of integer keys. NaN wins.
  Tensor* extreme(Tensor* source, bool greatest, bool includesBase) const {
    const auto directed = [&](Term x) { return greatest ? x : isFloating(dtype_) ? -x : ~x; };
    const auto keyOf = [&](Tensor* x) {
      if (!isFloating(dtype_)) return directed(toKey(x)).get();
      return toKey(directed(call_.rounded({x}, dtype_)).get());
    };
    Tensor* keys = keyOf(source);
    const int64_t lowest = keys->type == DType::Int32 ? INT32_MIN : INT64_MIN;
    if (!isFloating(dtype_)) {
      Tensor* start = keyOf(base_);
      if (!includesBase) start = apply(start, each(lowest, keys->dtype()), StoreMode::Set);
      return directed(apply(start, keys, StoreMode::Max)).get();
    }
    // No float has the lowest key, so it marks what the scatter has not reached.
    Tensor* start =
        includesBase ? keyOf(base_) : full(call_.fusion, base_->shape(), lowest, keys->dtype());
    Tensor* found = apply(start, keys, StoreMode::Max);
    const Term result = directed(fromKey(found, dtype_));
    if (includesBase) return result.get();
    return where(equals(found, constant(call_.fusion, lowest, keys->dtype())),
                 call_.widened({base_}, dtype_), result)
        .get();
  }

  void yield(Tensor* result) const {
    const bool fills = call_.find("value") >= 0 && selectsSlices_;
    const bool keepsOrder = call_.tracksLayouts() && (fills || call_.find("indices") >= 0);
    call_.yield(reshape(result, self_.shape()), dtype_,
                keepsOrder ? call_.requestedOrder(self_) : std::vector<int>());
  }

  OpCall& call_;
  const ProgramValue self_;
  const DType dtype_;
  Tensor* const base_;
  Selection selection_;
  bool selectsSlices_ = false;
};

using Fit = Scatter::Fit;

void scatterElements(OpCall& call) {
  Scatter scatter(call);
  scatter.selectElements();
  scatter.set(scatter.source(3, Fit::Cut));
}

void reduceElements(OpCall& call) {
  Scatter scatter(call);
  scatter.selectElements();
  const bool adds = call.find("reduce") < 0;
  scatter.reduce(adds ? "sum" : call.text(4), scatter.source(3, Fit::Cut), adds || call.flag(5));
}

void copySlices(OpCall& call) {
  Scatter scatter(call);
  const bool fills = call.find("value") >= 0;
  FUSER_SUPPORTED(call.tensor(2).dtype() == DType::Int64, "the index is not int64");
  FUSER_SUPPORTED(!fills || call.value(3).rank() == 0, "the value is not one number");
  scatter.selectSlices(/*wrapsNegative=*/fills);
  scatter.set(scatter.source(3, fills ? Fit::Broadcast : Fit::Exact));
}

void addSlices(OpCall& call) {
  Scatter scatter(call);
  scatter.selectSlices();
  Tensor* source = scatter.source(3, Fit::Exact);
  const DType dtype = source->dtype();
  if (call.literal(4) != 1) {
    const Term x = call.widened({source}, dtype);
    const Term alpha = call.rounded(call.value(4), dtype);
    source = castOptionally((dtype == DType::Bool ? x & alpha : x * alpha).get(), dtype);
  }
  scatter.reduce("sum", source, true);
}

void reduceSlices(OpCall& call) {
  Scatter scatter(call);
  FUSER_SUPPORTED(call.text(4) != "sum" && call.tensor(0).dtype() != DType::Bool,
                  "it neither sums nor takes bool");
  scatter.selectSlices();
  scatter.reduce(call.text(4), scatter.source(3, Fit::Exact), call.flag(5));
}

void putAdvanced(OpCall& call) {
  Scatter scatter(call);
  scatter.selectAdvanced();
  scatter.set(scatter.source(2, Fit::Broadcast));
}

// Eager sorts the indices, so that its sums repeat bit for bit. Atomic adds would not.
const char* refuseAccumulating(const std::vector<Operand>& operands) {
  return operands[3] == Operand{false} ? nullptr : "cannot accumulate";
}

}  // namespace

void addScatterOps(OpTable& t) {
  t.add("scatter.src", "self, dim, index, src", scatterElements);
  t.add("scatter.value", "self, dim, index, value", scatterElements);
  t.add("scatter_add", "self, dim, index, src", reduceElements);
  t.add("scatter_reduce.two", "self, dim, index, src, reduce, include_self=True", reduceElements);
  t.add("index_copy", "self, dim, index, source", copySlices);
  t.add("index_fill.int_Scalar index_fill.int_Tensor", "self, dim, index, value", copySlices);
  t.add("index_add", "self, dim, index, source, alpha=1", addSlices);
  t.add("index_reduce", "self, dim, index, source, reduce, include_self=True", reduceSlices);
  t.add("index_put", "self, indices, values, accumulate=False", {.refusal = refuseAccumulating},
        putAdvanced);
}

}  // namespace fuser
