// Reads at positions that another tensor holds. A position out of range fails the kernel.
#include <algorithm>

#include "ir/bounds.h"
#include "program/ops/movement.h"

namespace fuser {
namespace {

Term positions(const ProgramValue& index) {
  FUSER_SUPPORTED(index.dtype() == DType::Int64 || index.dtype() == DType::Int32, "an index is ",
                  toString(index.dtype()));
  return cast(index.tensor, DType::Int64);
}

Shape broadcastShape(const std::vector<ProgramValue>& indices) {
  Term all = nullptr;
  for (const ProgramValue& index : indices) {
    if (index.tensor) all = all.get() ? all + positions(index) : positions(index);
  }
  FUSER_SUPPORTED(all.get(), "every index is None");
  return all->shape();
}

Tensor* take(Tensor* source, const Selection& selection) {
  return gather(source, selection.shape, selection.axes);
}

void embedding(OpCall& call) {
  const ProgramValue table = call.tensor(0);
  FUSER_SUPPORTED(table.rank() == 2, "the weight is not a matrix");
  call.yield(take(table.tensor, selectAlong(table.tensor, 0, call.tensor(1))), table.dtype());
}

void indexSelect(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const ProgramValue index{atLeastOneAxis(call.tensor(2).tensor)};
  FUSER_SUPPORTED(index.rank() == 1, "the index is not a vector");
  Tensor* source = atLeastOneAxis(self.tensor);
  Tensor* result = take(source, selectAlong(source, call.axis(1, self.rank()), index));
  call.yield(self.rank() == 0 ? reshape(result, {}) : result, self.dtype());
}

void gatherElements(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const int axis = call.axis(1, self.rank());
  Tensor* source = atLeastOneAxis(self.tensor);
  const Shape shape = call.tensor(2).shape();
  if (contains(shape, Expr(0))) {
    return call.yield(full(call.fusion, shape, false, self.dtype()), self.dtype());
  }
  call.yield(reshape(take(source, selectElements(call, source, axis, call.tensor(2))), shape),
             self.dtype());
}

void advancedIndex(OpCall& call) {
  std::vector<Strided> layouts;
  const Selection selection = selectAdvanced(call, layouts);
  call.yield(take(call.tensor(0).tensor, selection), call.tensor(0).dtype(),
             call.tracksLayouts() ? pointwiseOrder(call.sizes, selection.shape, layouts)
                                  : std::vector<int>());
}

// How many of a row's `bounds` are below each value, or with `right` not above it. A binary search.
void search(OpCall& call, const ProgramValue& bounds, const ProgramValue& values, bool right) {
  const int last = bounds.rank() - 1;
  const Shape shape = values.shape();
  FUSER_SUPPORTED(last == 0 || (last > 0 && values.rank() == bounds.rank()),
                  "the ranks do not fit");
  std::vector<GatherAxis> axes;
  for (int axis = 0; axis < last; ++axis) {
    FUSER_SUPPORTED(call.sizes.isEqual(shape[axis], bounds.tensor->extent(axis)),
                    "the rows differ");
    axes.push_back({.axis = axis});
  }
  axes.emplace_back();
  const DType dtype = promote({bounds, values}, call.defaultDType());
  FUSER_SUPPORTED(dtype != DType::Bool, "it does not take bool");
  const Term value = call.rounded(values, dtype);
  Term first = full(call.fusion, shape, int64_t{0}, DType::Int64);
  Term end = sizeValue(call.fusion, bounds.tensor->extent(last));
  // The steps are eager's, so that bounds with a NaN give its result too.
  const Term final = end - 1;
  const bool isEmptyCall = isEmpty(bounds.tensor) || contains(shape, Expr(0));
  for (int64_t left = isEmptyCall ? 0 : call.sizes.atMost(bounds.tensor->extent(last)); left > 0;
       left /= 2) {
    const Term middle = compute(Math::ShiftRight, {first + end, 1});
    axes.back() = {.index = smaller(middle, final).get()};
    const Term bound = gather(call.rounded(bounds, dtype).get(), shape, axes);
    const Term goesOn = (first < end) & ~(right ? bound > value : bound >= value);
    first = where(goesOn, middle + 1, first);
    end = where(goesOn, end, middle);
  }
  call.yield(first, call.flag(2) ? DType::Int32 : DType::Int64);
}

void searchSorted(OpCall& call) {
  const std::string side = call.text(4);
  FUSER_SUPPORTED(side.empty() || side == "right" || (side == "left" && !call.flag(3)),
                  "the side is not valid");
  ProgramValue bounds = call.tensor(0);
  if (call.has(5)) {
    const ProgramValue sorter = call.tensor(5);
    FUSER_SUPPORTED(sorter.dtype() == DType::Int64 && bounds.rank() > 0 &&
                        std::ranges::equal(
                            sorter.shape(), bounds.shape(),
                            [&](const Expr& a, const Expr& b) { return call.sizes.isEqual(a, b); }),
                    "the sorter does not fit the sequence");
    bounds = {take(bounds.tensor, selectElements(call, bounds.tensor, bounds.rank() - 1, sorter))};
  }
  search(call, bounds, call.tensor(1), call.flag(3) || side == "right");
}

void bucketize(OpCall& call) {
  FUSER_SUPPORTED(call.tensor(1).rank() == 1, "the boundaries are not a vector");
  search(call, call.tensor(1), call.tensor(0), call.flag(3));
}

void oneHot(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const Expr classes = call.shape(1).at(0);
  FUSER_SUPPORTED(self.dtype() == DType::Int64 && classes != 0, "there are no int64 classes");
  const Term index = unsqueeze(checkIndex(self.tensor, classes), {self.rank()});
  call.yield(equals(index, indexAlong(call.fusion, {classes}, 0)), DType::Int64);
}

const char* refuseUnknownClasses(const std::vector<Operand>& operands) {
  return operands[1] == Operand{int64_t{-1}} ? "needs num_classes" : nullptr;
}

}  // namespace

Tensor* atLeastOneAxis(Tensor* tensor) {
  return tensor->rank() == 0 ? unsqueeze(tensor, {0}) : tensor;
}

Selection selectAlong(const Tensor* self, int axis, const ProgramValue& index) {
  const int spliced = index.rank();
  Shape shape = self->shape();
  const Shape inner = index.shape();
  shape.insert(shape.erase(shape.begin() + axis), inner.begin(), inner.end());
  std::vector<GatherAxis> axes;
  for (int i = 0; i < self->rank(); ++i) axes.push_back({.axis = i < axis ? i : i + spliced - 1});
  const std::vector<int> trailing = axisRange(spliced, count(shape) - axis);
  axes[axis] = {.index =
                    unsqueeze(checkIndex(positions(index).get(), self->extent(axis)), trailing)};
  return {shape, axes};
}

Selection selectElements(const OpCall& call, const Tensor* self, int axis,
                         const ProgramValue& index) {
  Tensor* chosen = atLeastOneAxis(positions(index).get());
  FUSER_SUPPORTED(chosen->rank() == self->rank(), "the index has another rank than the input");
  std::vector<GatherAxis> axes;
  for (int i = 0; i < self->rank(); ++i) {
    FUSER_SUPPORTED(i == axis || !call.sizes.isLess(self->extent(i), chosen->extent(i)),
                    "the index is larger than the input");
    axes.push_back({.axis = i});
  }
  axes[axis] = {.index = checkIndex(chosen, self->extent(axis))};
  return {chosen->shape(), axes};
}

// The indices broadcast to one block of axes, which takes their place if they are neighbours, and
// otherwise comes first.
Selection selectAdvanced(const OpCall& call, std::vector<Strided>& layouts) {
  const ProgramValue self = call.tensor(0);
  std::vector<ProgramValue> indices = call.tensors(1);
  FUSER_SUPPORTED(count(indices) <= self.rank(), "there are more indices than axes");
  indices.resize(self.rank());
  const Shape block = broadcastShape(indices);
  std::vector<int> indexed;
  Shape shape;
  Shape strides;  // of the source, by the result's axes
  for (int axis = 0; axis < self.rank(); ++axis) {
    if (indices[axis].tensor) {
      indexed.push_back(axis);
    } else {
      shape.push_back(self.tensor->extent(axis));
      strides.push_back(self.strides[axis]);
    }
  }
  const int first = indexed.back() - indexed[0] + 1 == count(indexed) ? indexed[0] : 0;
  const int after = count(shape) - first;
  shape.insert(shape.begin() + first, block.begin(), block.end());
  strides.insert(strides.begin() + first, block.size(), 0);

  std::vector<GatherAxis> axes;
  layouts = {{shape, strides}};
  for (int axis = 0, kept = 0; axis < self.rank(); ++axis) {
    const ProgramValue& given = indices[axis];
    if (!given.tensor) {
      axes.push_back({.axis = kept < first ? kept : kept + count(block)});
      ++kept;
      continue;
    }
    const Expr extent = self.tensor->extent(axis);
    const Term index = positions(given);
    const Term wrapped = boundsOf(*index.get()).low >= 0
                             ? index
                             : where(index < 0, index + sizeValue(call.fusion, extent), index);
    axes.push_back({.index = unsqueeze(checkIndex(wrapped.get(), extent),
                                       axisRange(given.rank(), given.rank() + after))});
    Strided& layout = layouts.emplace_back(given.strided());
    layout.shape.insert(layout.shape.end(), after, 1);
    layout.strides.insert(layout.strides.end(), after, 0);
  }
  return {shape, axes};
}

void addIndexingOps(OpTable& t) {
  t.add("embedding", "weight, indices, padding_idx=-1, scale_grad_by_freq=False, sparse=False",
        embedding);
  t.add("index_select", "self, dim, index", indexSelect);
  t.add("gather", "self, dim, index, sparse_grad=False", gatherElements);
  t.add("index.Tensor", "self, indices", advancedIndex);
  t.add("searchsorted.Tensor",
        "sorted_sequence, self, out_int32=False, right=False, side=None, sorter=None",
        {.takesFloat8 = false}, searchSorted);
  t.add("bucketize.Tensor", "self, boundaries, out_int32=False, right=False",
        {.takesFloat8 = false}, bucketize);
  t.add("one_hot", "self, num_classes=-1", {.refusal = refuseUnknownClasses}, oneHot);
}

}  // namespace fuser
