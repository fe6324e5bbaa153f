// Reductions. Their results are row-major.
#include <algorithm>
#include <cmath>
#include <limits>

#include "program/op_call.h"

namespace fuser {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// One call of a reduction, whose parameters dim, keepdim and dtype are found by name.
class Reduction {
 public:
  enum class NoAxes : uint8_t { MeansAll, MeansNone };

  explicit Reduction(OpCall& opCall, NoAxes noAxes = NoAxes::MeansAll)
      : call(opCall), self(call.tensor(0)), axes(axisRange(0, self.rank())) {
    const int dim = call.find("dim");
    if (call.has(dim) && (noAxes == NoAxes::MeansNone || !call.integers(dim).empty())) {
      axes = call.axes(dim, self.rank());
    }
  }

  OpCall& call;
  const ProgramValue self;
  std::vector<int> axes;

  std::optional<DType> requested() const { return call.dtype(call.find("dtype")); }
  DType summed() const {
    return requested().value_or(isFloating(self.dtype()) ? self.dtype() : DType::Int64);
  }
  DType averaged() const {
    const DType dtype = requested().value_or(self.dtype());
    FUSER_SUPPORTED(isFloating(dtype), "it does not take ", toString(dtype));
    return dtype;
  }

  Term input(DType dtype) const {
    const bool narrows = isNarrowFloat(dtype) && dtype != self.dtype();
    return narrows ? call.rounded(self, dtype) : call.widened(self, dtype);
  }
  // For the reductions that pick an element.
  Term candidates() const {
    for (const int axis : axes) FUSER_SUPPORTED(self.tensor->extent(axis) != 0, "an axis is empty");
    return call.rounded(self, self.dtype());
  }
  Term over(Reducer reducer, Term values) const { return reduce(reducer, values.get(), axes); }

  void yield(Term result, DType dtype) const {
    const int keep = call.find("keepdim");
    call.yield(call.has(keep) && call.flag(keep) ? result : squeeze(result.get(), axes), dtype);
  }
};

// On bool, adding is `or` and multiplying is `and`.
OpDefinition::Translation accumulate(Reducer reducer, Reducer ofBool) {
  return [=](OpCall& call) {
    const Reduction r(call);
    const DType dtype = r.summed();
    r.yield(r.over(dtype == DType::Bool ? ofBool : reducer, r.input(dtype)), dtype);
  };
}

void sumWithoutNan(OpCall& call) {
  const Reduction r(call);
  const DType dtype = r.summed();
  FUSER_SUPPORTED(dtype != DType::Bool && isFloating(dtype) >= isFloating(r.self.dtype()),
                  "it does not sum to ", toString(dtype));
  const Term x = r.input(dtype);
  r.yield(sumOver(where(isNan(x), 0, x), r.axes), dtype);
}

void mean(OpCall& call) {
  const Reduction r(call);
  r.yield(meanOver(r.input(r.averaged()), r.axes), r.averaged());
}

OpDefinition::Translation extremes(const std::vector<Reducer>& reducers) {
  return [=](OpCall& call) {
    const Reduction r(call);
    const Term x = r.candidates();
    for (const Reducer reducer : reducers) r.yield(r.over(reducer, x), r.self.dtype());
  };
}

// Yields the position, after the value if there are two results.
OpDefinition::Translation positionOf(Reducer ofValues, Reducer reducer) {
  return [=](OpCall& call) {
    const Reduction r(call);
    if (call.resultCount() == 2 && !call.isUsed(1)) {
      r.yield(r.over(ofValues, r.candidates()), r.self.dtype());
      return call.yieldNone();
    }
    const bool isBool = r.self.dtype() == DType::Bool;
    FUSER_SUPPORTED(!isBool || call.resultCount() == 2, "it does not take bool");
    const Term found = r.over(reducer, isBool ? as(r.candidates(), DType::Int32) : r.candidates());
    if (call.resultCount() == 2) r.yield(field(found.get(), 0), r.self.dtype());
    r.yield(field(found.get(), 1), DType::Int64);
  };
}

OpDefinition::Translation quantifier(Reducer reducer) {
  return [=](OpCall& call) {
    const Reduction r(call, Reduction::NoAxes::MeansNone);
    r.yield(r.over(reducer, r.input(DType::Bool)),
            r.self.dtype() == DType::UInt8 ? DType::UInt8 : DType::Bool);
  };
}

void countNonzero(OpCall& call) {
  const Reduction r(call);
  r.yield(sumOver(as(r.input(DType::Bool), DType::Int64), r.axes), DType::Int64);
}

enum class Spread : uint8_t { Variance, Deviation };

// Yields the mean too if there are two results.
OpDefinition::Translation spread(Spread kind) {
  return [=](OpCall& call) {
    const Reduction r(call);
    const DType dtype = r.averaged();
    const Term x = r.input(dtype);
    const int unbiased = call.find("unbiased");
    const int correction = call.find("correction");
    Term lost = call.has(unbiased) && !call.flag(unbiased) ? 0 : 1;
    if (call.has(correction)) lost = call.widened(correction, dtype);
    const Deviations deviations = deviationsOver(x, r.axes);
    const Term variance = deviations.sumOfSquares / larger(countOver(x, r.axes) - lost, 0);
    r.yield(kind == Spread::Variance ? variance : compute(Math::Sqrt, {variance}), dtype);
    if (call.resultCount() == 2) r.yield(deviations.mean, dtype);
  };
}

void logSumExp(OpCall& call) {
  const Reduction r(call);
  const DType dtype = isFloating(r.self.dtype()) ? r.self.dtype() : call.defaultDType();
  const Term x = r.input(dtype);
  if (isEmpty(x.get())) return r.yield(compute(Math::Log, {sumOver(x, r.axes)}), dtype);
  const Exponentials e = exponentialsOver(x, r.axes);
  r.yield(where(isInfinite(e.maximum), e.maximum, compute(Math::Log, {e.sum}) + e.maximum), dtype);
}

void vectorNorm(OpCall& call) {
  const Reduction r(call);
  const DType dtype = r.averaged();
  FUSER_SUPPORTED(isFloating(r.self.dtype()) &&
                      (dtype == r.self.dtype() || byteSize(dtype) > byteSize(r.self.dtype())),
                  "it cannot turn ", toString(r.self.dtype()), " into ", toString(dtype));
  const double order = toDouble(call.pinned(1));
  const Term x = r.input(dtype);
  FUSER_SUPPORTED(!isEmpty(x.get()) || order >= 0, "the tensor is empty");
  if (std::abs(order) == kInfinity) {
    return r.yield(r.over(order > 0 ? Reducer::Max : Reducer::Min, absolute(x)), dtype);
  }
  if (order == 0) return r.yield(sumOver(as(differs(x, 0), x->dtype()), r.axes), dtype);
  if (order == 1) return r.yield(sumOver(absolute(x), r.axes), dtype);
  if (order == 2) return r.yield(compute(Math::Sqrt, {sumOver(x * x, r.axes)}), dtype);
  const Term sum = sumOver(compute(Math::Pow, {absolute(x), order}), r.axes);
  r.yield(compute(Math::Pow, {sum, 1 / order}), dtype);
}

// Undoes a broadcast from the shape at position 1.
void sumToSize(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  if (!call.has(1)) return call.yieldValue(self);
  const Shape shape = call.shape(1);
  const int added = self.rank() - count(shape);
  FUSER_SUPPORTED(added >= 0, "the size has more axes than the tensor");
  std::vector<int> axes = axisRange(0, added);
  for (int axis = added; axis < self.rank(); ++axis) {
    if (call.sizes.isEqual(shape[axis - added], self.tensor->extent(axis))) continue;
    FUSER_SUPPORTED(shape[axis - added] == 1, "the size does not broadcast to the tensor's");
    axes.push_back(axis);
  }
  if (axes.empty() && !shape.empty()) return call.yieldValue(self);
  const DType dtype = isFloating(self.dtype()) ? self.dtype() : DType::Int64;
  call.yield(squeeze(sumOver(call.widened(self, dtype), axes).get(), axisRange(0, added)), dtype);
}

// The means of `windows` windows that cover the axis. They overlap if they do not divide it.
Term averageWindows(Term x, int axis, int64_t windows) {
  Fusion& fusion = x->fusion;
  const Expr extent = x->extent(axis);
  const bool divides = fusion.sizes.isEqual(extent % windows, 0);
  Shape shape = x->shape();
  shape[axis] = windows;
  shape.insert(shape.begin() + axis + 1, fusion.sizes.extent(extent / windows + (divides ? 0 : 2)));
  if (divides) return squeeze(meanOver(reshape(x.get(), shape), {axis + 1}).get(), {axis + 1});

  Shape grid(shape.size() - axis, 1);
  std::copy_n(shape.begin() + axis, 2, grid.begin());
  const auto position = [&](const std::vector<Expr>& at) {
    return at[0] * extent / windows + at[1];
  };
  const Term inside =
      differs(iota(fusion, grid,
                   [&](const std::vector<Expr>& at) {
                     return less(position(at), ceilDiv((at[0] + 1) * extent, windows));
                   }),
              0);
  std::vector<GatherAxis> axes;
  for (const int each : axisRange(0, x->rank()))
    axes.push_back({.axis = each + (each > axis ? 1 : 0)});
  axes[axis] = {.index = iota(fusion, grid, [&](const std::vector<Expr>& at) {
                  return minimum(position(at), extent - 1);
                })};
  const Term total = sumOver(where(inside, gather(x.get(), shape, axes), 0), {axis + 1});
  return squeeze((total / sumOver(as(inside, x->dtype()), {1})).get(), {axis + 1});
}

// Eager pools a line as an image of height 1, which may look as if its channels were last.
std::vector<int> orderAsImage(const OpCall& call, ProgramValue line) {
  if (line.rank() != 3) return {};
  line.strides.insert(line.strides.begin() + 2, line.strides[2] * line.tensor->extent(2));
  line.tensor = unsqueeze(line.tensor, {2});
  const std::vector<int> order = call.suggestedOrder(line);
  return std::ranges::is_sorted(order) ? std::vector<int>() : std::vector{0, 2, 1};
}

OpDefinition::Translation adaptiveAverage(int pooled) {
  return [=](OpCall& call) {
    const ProgramValue self = call.tensor(0);
    const Shape windows = call.shape(1);
    const int kept = self.rank() - pooled;
    FUSER_SUPPORTED(count(windows) == pooled && (kept == 1 || kept == 2) && !isEmpty(self.tensor) &&
                        !contains(windows, Expr(0)),
                    "the sizes do not fit");
    Term result = call.floating(0);
    if (product(windows) == 1) {
      result = meanOver(result, axisRange(kept, self.rank()));
    } else {
      for (int i = 0; i < pooled; ++i)
        result = averageWindows(result, kept + i, call.sizes.pin(windows[i]));
    }
    call.yield(result, self.dtype(),
               pooled == 1 ? orderAsImage(call, self) : call.suggestedOrder(self));
  };
}

}  // namespace

void addReductionOps(OpTable& t) {
  const OpTraits pair{.resultCount = 2};
  const char* whole = "self, dtype=None";
  const char* along = "self, dim, keepdim=False, dtype=None";
  t.add("sum", whole, accumulate(Reducer::Sum, Reducer::Max));
  t.add("sum.dim_IntList", along, accumulate(Reducer::Sum, Reducer::Max));
  t.add("prod", whole, accumulate(Reducer::Prod, Reducer::Min));
  t.add("prod.dim_int", along, accumulate(Reducer::Prod, Reducer::Min));
  t.add("nansum", "self, dim=None, keepdim=False, dtype=None", sumWithoutNan);
  t.add("mean", whole, mean);
  t.add("mean.dim", along, mean);

  for (const auto& [name, reducer, withPosition] :
       {std::tuple("max", Reducer::Max, Reducer::ArgMax),
        std::tuple("min", Reducer::Min, Reducer::ArgMin)}) {
    t.add(name, "self", extremes({reducer}));
    t.add(str("a", name), "self, dim=[], keepdim=False", extremes({reducer}));
    t.add(str("arg", name), "self, dim=None, keepdim=False", positionOf(reducer, withPosition));
    t.add(str(name, ".dim"), "self, dim, keepdim=False", pair, positionOf(reducer, withPosition));
  }
  t.add("aminmax", "self, dim=None, keepdim=False", pair, extremes({Reducer::Min, Reducer::Max}));

  for (const auto& [name, reducer] :
       {std::pair("any", Reducer::Max), std::pair("all", Reducer::Min)}) {
    t.add(name, "self", quantifier(reducer));
    t.add(str(name, ".dim"), "self, dim, keepdim=False", quantifier(reducer));
    t.add(str(name, ".dims"), "self, dim=None, keepdim=False", quantifier(reducer));
  }
  t.add("count_nonzero", "self, dim=None", countNonzero);
  t.add("count_nonzero.dim_IntList", "self, dim", countNonzero);

  for (const std::string name : {"var", "std", "var_mean", "std_mean"}) {
    const OpTraits traits{.resultCount = name.ends_with("mean") ? 2 : 1};
    const auto translation = spread(name.starts_with("var") ? Spread::Variance : Spread::Deviation);
    t.add(name, "self, unbiased=True", traits, translation);
    t.add(name + ".dim", "self, dim, unbiased=True, keepdim=False", traits, translation);
    t.add(name + ".correction", "self, dim=None, correction=None, keepdim=False", traits,
          translation);
  }

  t.add("logsumexp", "self, dim, keepdim=False", logSumExp);
  t.add("linalg_vector_norm", "self, ord=2, dim=None, keepdim=False, dtype=None", vectorNorm);
  t.add("sum_to_size _grad_sum_to_size", "self, size", {.role = OpRole::MaybeView}, sumToSize);
  t.add("adaptive_avg_pool1d", "self, output_size", adaptiveAverage(1));
  t.add("adaptive_avg_pool2d", "self, output_size", adaptiveAverage(2));
}

}  // namespace fuser
