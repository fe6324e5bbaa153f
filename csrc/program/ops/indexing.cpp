// Reads at positions that another tensor holds. A position out of range fails the kernel.
#include <algorithm>

#include "program/ops/movement.h"

namespace fuser {
namespace {

Term positions(const ProgramValue& index) {
  FUSER_SUPPORTED(index.dtype() == DType::Int64 || index.dtype() == DType::Int32, "an index is ",
                  toString(index.dtype()));
  return cast(index.tensor, DType::Int64);
}

// The source with the axes of `index` in place of `axis`.
Tensor* takeAlong(Tensor* source, int axis, Term index) {
  const int spliced = index->rank();
  Shape shape = source->shape();
  const Shape inner = index->shape();
  shape.insert(shape.erase(shape.begin() + axis), inner.begin(), inner.end());
  std::vector<GatherAxis> axes;
  for (int i = 0; i < source->rank(); ++i) axes.push_back({.axis = i < axis ? i : i + spliced - 1});
  const std::vector<int> trailing = axisRange(spliced, count(shape) - axis);
  axes[axis] = {.index = unsqueeze(checkIndex(index.get(), source->extent(axis)), trailing)};
  return gather(source, shape, axes);
}

Tensor* atLeastOneAxis(Tensor* tensor) {
  return tensor->rank() == 0 ? unsqueeze(tensor, {0}) : tensor;
}

void embedding(OpCall& call) {
  const ProgramValue table = call.tensor(0);
  FUSER_SUPPORTED(table.rank() == 2, "the weight is not a matrix");
  call.yield(takeAlong(table.tensor, 0, positions(call.tensor(1))), table.dtype());
}

void indexSelect(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const Term index = atLeastOneAxis(positions(call.tensor(2)).get());
  FUSER_SUPPORTED(index->rank() == 1, "the index is not a vector");
  Tensor* result = takeAlong(atLeastOneAxis(self.tensor), call.axis(1, self.rank()), index);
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
  Tensor* index = atLeastOneAxis(positions(call.tensor(2)).get());
  FUSER_SUPPORTED(index->rank() == source->rank(), "the index has another rank than the input");
  std::vector<GatherAxis> axes;
  for (int i = 0; i < source->rank(); ++i) {
    FUSER_SUPPORTED(i == axis || !call.sizes.isLess(source->extent(i), index->extent(i)),
                    "the index is larger than the input");
    axes.push_back({.axis = i});
  }
  axes[axis] = {.index = checkIndex(index, source->extent(axis))};
  call.yield(reshape(gather(source, index->shape(), axes), shape), self.dtype());
}

Shape broadcastShape(const std::vector<ProgramValue>& indices) {
  Term all = nullptr;
  for (const ProgramValue& index : indices) {
    if (index.tensor) all = all.get() ? all + positions(index) : positions(index);
  }
  FUSER_SUPPORTED(all.get(), "every index is None");
  return all->shape();
}

// self[None, a, b]. The indices broadcast to one block of axes, which takes their place if they are
// neighbours, and otherwise comes first.
void advancedIndex(OpCall& call) {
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
  std::vector<Strided> layouts = {{shape, strides}};
  for (int axis = 0, kept = 0; axis < self.rank(); ++axis) {
    const ProgramValue& given = indices[axis];
    if (!given.tensor) {
      axes.push_back({.axis = kept < first ? kept : kept + count(block)});
      ++kept;
      continue;
    }
    const Expr extent = self.tensor->extent(axis);
    const Term index = positions(given);
    const Term wrapped = where(index < 0, index + sizeValue(call.fusion, extent), index);
    axes.push_back({.index = unsqueeze(checkIndex(wrapped.get(), extent),
                                       axisRange(given.rank(), given.rank() + after))});
    Strided& layout = layouts.emplace_back(given.strided());
    layout.shape.insert(layout.shape.end(), after, 1);
    layout.strides.insert(layout.strides.end(), after, 0);
  }
  call.yield(
      gather(self.tensor, shape, axes), self.dtype(),
      call.tracksLayouts() ? pointwiseOrder(call.sizes, shape, layouts) : std::vector<int>());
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

void addIndexingOps(OpTable& t) {
  t.add("embedding", "weight, indices, padding_idx=-1, scale_grad_by_freq=False, sparse=False",
        embedding);
  t.add("index_select", "self, dim, index", indexSelect);
  t.add("gather", "self, dim, index, sparse_grad=False", gatherElements);
  t.add("index.Tensor", "self, indices", advancedIndex);
  t.add("one_hot", "self, num_classes=-1", {.refusal = refuseUnknownClasses}, oneHot);
}

}  // namespace fuser
