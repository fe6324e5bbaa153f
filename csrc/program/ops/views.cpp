// Ops that only change how a tensor's elements are addressed.
#include <algorithm>

#include "program/ops/movement.h"

namespace fuser {
namespace {

// A bound of a slice, within [0, extent].
Expr clampBound(Sizes& sizes, const Expr& bound, const Expr& extent) {
  // Front ends write "to the end" as the largest integer, on which no arithmetic is safe.
  constexpr int64_t kEndless = int64_t{1} << 62;
  if (bound.isConstant() && bound.constant() >= kEndless) return extent;
  if (bound.isConstant() && bound.constant() <= -kEndless) return 0;
  if (sizes.isLess(bound, 0)) return sizes.isLess(bound + extent, 0) ? Expr(0) : bound + extent;
  return sizes.isLess(extent, bound) ? extent : bound;
}

void yieldWindow(OpCall& call, const ProgramValue& self, const Window& window) {
  Shape strides = self.strides;
  strides[window.axis] = strides[window.axis] * std::max(window.step, window.idleStep);
  const Expr length = call.sizes.extent(window.length);
  call.yieldView(slice(self.tensor, window.axis, window.start, length, window.step), strides);
}

void yieldSqueezed(OpCall& call, const ProgramValue& self, const std::vector<int>& axes) {
  std::vector<int> dropped;
  Shape strides;
  for (int axis = 0; axis < self.rank(); ++axis) {
    if (contains(axes, axis) && self.tensor->extent(axis) == 1) {
      dropped.push_back(axis);
    } else {
      strides.push_back(self.strides[axis]);
    }
  }
  call.yieldView(squeeze(self.tensor, dropped), strides);
}

void yieldSelected(OpCall& call, ProgramValue self, int axis, const Expr& index) {
  self.tensor = slice(self.tensor, axis, index, 1);
  yieldSqueezed(call, self, {axis});
}

void yieldPermuted(OpCall& call, const std::vector<int>& order) {
  const ProgramValue self = call.tensor(0);
  FUSER_SUPPORTED(count(order) == self.rank(), "the order does not list every axis");
  Shape strides;
  for (const int axis : order) strides.push_back(self.strides[axis]);
  call.yieldView(permute(self.tensor, order), strides);
}

void yieldTransposed(OpCall& call, int64_t first, int64_t second) {
  const int rank = call.tensor(0).rank();
  const int a = OpCall::wrapAxis(first, rank);
  const int b = OpCall::wrapAxis(second, rank);
  std::vector<int> order = axisRange(0, rank);
  if (rank > 0) std::swap(order[a], order[b]);
  yieldPermuted(call, order);
}

void moveAxes(OpCall& call) {
  const int rank = call.tensor(0).rank();
  const std::vector<int> from = call.axes(1, rank);
  const std::vector<int> to = call.axes(2, rank);
  FUSER_SUPPORTED(from.size() == to.size(), "source and destination differ in length");
  std::vector<int> order(rank, -1);
  for (int i = 0; i < count(from); ++i) order[to[i]] = from[i];
  for (int axis = 0; axis < rank; ++axis) {
    if (!contains(from, axis)) order[indexOf(order, -1)] = axis;
  }
  yieldPermuted(call, order);
}

void addAxis(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const int axis = call.axis(1, self.rank() + 1);
  Shape strides = self.strides;
  strides.insert(strides.begin() + axis,
                 axis == self.rank() ? Expr(1) : self.tensor->extent(axis) * strides[axis]);
  call.yieldView(unsqueeze(self.tensor, {axis}), strides);
}

// -1 keeps an extent.
void yieldExpanded(OpCall& call, Shape shape) {
  const ProgramValue self = call.tensor(0);
  const int added = count(shape) - self.rank();
  FUSER_SUPPORTED(added >= 0, "the size has fewer axes than the tensor");
  Shape strides(shape.size(), 0);
  for (int axis = 0; axis < count(shape); ++axis) {
    shape[axis] = call.sizes.extent(shape[axis]);
    if (axis >= added) {
      const Expr own = self.tensor->extent(axis - added);
      if (shape[axis] == -1) shape[axis] = own;
      if (own != 1 || shape[axis] == 1) strides[axis] = self.strides[axis - added];
    }
    FUSER_SUPPORTED(!call.sizes.isLess(shape[axis], 0), "a size is negative");
  }
  call.yieldView(expand(self.tensor, shape), strides);
}

// Works out the one size that may be -1.
Shape inferred(Sizes& sizes, Shape shape, const Expr& elements) {
  int unknown = -1;
  Expr known = 1;
  for (int axis = 0; axis < count(shape); ++axis) {
    shape[axis] = sizes.extent(shape[axis]);
    if (shape[axis] == -1 && unknown < 0) {
      unknown = axis;
      continue;
    }
    FUSER_SUPPORTED(!sizes.isLess(shape[axis], 0), "a size is negative");
    known = known * shape[axis];
  }
  if (unknown >= 0) {
    FUSER_SUPPORTED(known != 0, "any size would do for -1");
    shape[unknown] = sizes.extent(exactQuotient(elements, known).value_or(elements / known));
  }
  FUSER_SUPPORTED(sizes.isEqual(product(shape), elements), "the shape [", join(shape),
                  "] does not hold ", elements, " elements");
  return shape;
}

enum class Copies : uint8_t { Never, IfNeeded };

void yieldReshaped(OpCall& call, const Shape& requested, Copies copies) {
  const ProgramValue self = call.tensor(0);
  const Shape shape = inferred(call.sizes, requested, product(self.shape()));
  std::optional<Shape> strides;
  if (call.tracksLayouts()) {
    strides = reshapedStrides(call.sizes, self.strided(), shape);
    FUSER_SUPPORTED(strides || copies == Copies::IfNeeded, "the strides allow no such view");
  }
  call.yieldView(reshape(self.tensor, shape), strides.value_or(denseStrides(shape)));
}

void flatten(OpCall& call) {
  Shape shape = call.tensor(0).shape();
  const int first = call.axis(1, count(shape));
  const int last = call.axis(2, count(shape));
  FUSER_SUPPORTED(first <= last, "start_dim comes after end_dim");
  if (shape.empty()) shape = {1};
  shape[first] = product({shape.begin() + first, shape.begin() + last + 1});
  shape.erase(shape.begin() + first + 1, shape.begin() + last + 1);
  yieldReshaped(call, shape, Copies::IfNeeded);
}

void unflatten(OpCall& call) {
  Shape shape = call.tensor(0).shape();
  const int axis = realAxis(call, 1, count(shape));
  const Shape parts = inferred(call.sizes, call.integers(2), shape[axis]);
  FUSER_SUPPORTED(!parts.empty(), "sizes is empty");
  shape.insert(shape.erase(shape.begin() + axis), parts.begin(), parts.end());
  yieldReshaped(call, shape, Copies::Never);
}

void viewAsDType(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const std::optional<DType> dtype = call.dtype(1);
  FUSER_SUPPORTED(dtype, "dtype is None");
  // Such a tensor reaches the kernel as a number, without the bits of a NaN.
  FUSER_SUPPORTED(!self.onHost, "the tensor is on the CPU");
  Tensor* view = bitCast(self.tensor, *dtype);
  const int from = byteSize(self.dtype());
  const int to = byteSize(*dtype);
  if (from == to) return call.yieldView(view, self.strides);
  if (!call.tracksLayouts()) return call.yieldView(view, denseStrides(view->shape()));
  Shape strides = self.strides;
  FUSER_SUPPORTED(call.sizes.isEqual(strides.back(), 1), "the last axis is not contiguous");
  for (int axis = 0; axis + 1 < self.rank(); ++axis) {
    FUSER_SUPPORTED(call.sizes.isEqual(strides[axis] * from % to, 0),
                    "the strides allow no such view");
    strides[axis] = strides[axis] * from / to;
  }
  call.yieldView(view, strides);
}

// A kernel's bool is 0 or 1, and would lose the other bits of its byte.
const char* refuseBool(const std::vector<Operand>& operands) {
  return operands[1] == Operand{DType::Bool} ? "does not view as bool" : nullptr;
}

void narrow(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  Window window{realAxis(call, 1, self.rank()), call.integer(2), call.integer(3)};
  const Expr extent = self.tensor->extent(window.axis);
  if (call.sizes.isLess(window.start, 0)) window.start = window.start + extent;
  FUSER_SUPPORTED(!call.sizes.isLess(window.start, 0) && !call.sizes.isLess(window.length, 0) &&
                      !call.sizes.isLess(extent, window.start + window.length),
                  "the range is outside the tensor");
  yieldWindow(call, self, window);
}

void yieldPieces(OpCall& call, int axis, const Shape& lengths) {
  const ProgramValue self = call.tensor(0);
  const Expr extent = self.tensor->extent(axis);
  Expr start = 0;
  for (const Expr& length : lengths) {
    FUSER_SUPPORTED(!call.sizes.isLess(length, 0) && !call.sizes.isLess(extent, start + length),
                    "a piece is outside the tensor");
    yieldWindow(call, self, {axis, start, length});
    start = start + length;
  }
  FUSER_SUPPORTED(call.sizes.isEqual(start, extent), "the pieces do not cover the tensor");
}

// As many pieces as the statement has results, the last of which takes what is left.
void yieldEqualPieces(OpCall& call, int axis, const Expr& length) {
  const Expr extent = call.tensor(0).tensor->extent(axis);
  Shape lengths(call.resultCount(), length);
  lengths.back() = extent - length * (call.resultCount() - 1);
  FUSER_SUPPORTED(!call.sizes.isLess(length, lengths.back()) &&
                      (extent == 0 || call.sizes.isLess(0, lengths.back())),
                  "it does not have ", call.resultCount(), " results");
  yieldPieces(call, axis, lengths);
}

void chunk(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const int axis = realAxis(call, 2, self.rank());
  const int64_t pieces = call.pinnedInteger(1);
  FUSER_SUPPORTED(pieces > 0, "chunks is not positive");
  const Expr extent = self.tensor->extent(axis);
  const bool divides = call.sizes.isEqual(extent % pieces, 0);
  if (divides && pieces == call.resultCount()) {
    return yieldPieces(call, axis, Shape(pieces, extent / pieces));
  }
  yieldEqualPieces(call, axis, ceilDiv(extent, Expr(pieces)));
}

void unbind(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const int axis = realAxis(call, 1, self.rank());
  FUSER_SUPPORTED(call.sizes.isEqual(self.tensor->extent(axis), call.resultCount()),
                  "it does not have ", call.resultCount(), " results");
  for (int i = 0; i < call.resultCount(); ++i) yieldSelected(call, self, axis, i);
}

constexpr OpTraits kView{.role = OpRole::View};

void addAxisOps(OpTable& t) {
  t.add("alias detach", "self", kView, [](OpCall& call) { call.yieldValue(call.tensor(0)); });
  t.add("dropout", "input, p, train",
        {.role = OpRole::MaybeView,
         .refusal = [](const std::vector<Operand>& operands) -> const char* {
           const bool dropsNothing = operands[2] == Operand{false} || operands[1] == Operand{0.0};
           return dropsNothing ? nullptr : "needs train=False: see fuser.dropout";
         }},
        [](OpCall& call) { call.yieldValue(call.tensor(0)); });
  t.add("permute", "self, dims", kView,
        [](OpCall& call) { yieldPermuted(call, call.axes(1, call.tensor(0).rank())); });
  t.add("transpose.int", "self, dim0, dim1", kView,
        [](OpCall& call) { yieldTransposed(call, call.pinnedInteger(1), call.pinnedInteger(2)); });
  t.add("t", "self", kView, [](OpCall& call) {
    FUSER_SUPPORTED(call.tensor(0).rank() <= 2, "the tensor has more than 2 axes");
    yieldTransposed(call, 0, -1);
  });
  t.add("movedim.int movedim.intlist", "self, source, destination", kView, moveAxes);
  t.add("unsqueeze", "self, dim", kView, addAxis);
  t.add("squeeze", "self", kView, [](OpCall& call) {
    yieldSqueezed(call, call.tensor(0), axisRange(0, call.tensor(0).rank()));
  });
  t.add("squeeze.dim squeeze.dims", "self, dim", kView, [](OpCall& call) {
    yieldSqueezed(call, call.tensor(0), call.axes(1, call.tensor(0).rank()));
  });
  t.add("expand", "self, size, implicit=False", kView,
        [](OpCall& call) { yieldExpanded(call, call.integers(1)); });
  t.add("expand_as", "self, other", kView,
        [](OpCall& call) { yieldExpanded(call, call.tensor(1).shape()); });
}

void addReshapes(OpTable& t) {
  const OpTraits maybeView{.role = OpRole::MaybeView};
  t.add("view _unsafe_view", "self, size", kView,
        [](OpCall& call) { yieldReshaped(call, call.integers(1), Copies::Never); });
  t.add("view.dtype", "self, dtype", {.role = OpRole::View, .refusal = refuseBool}, viewAsDType);
  t.add("view_as", "self, other", kView,
        [](OpCall& call) { yieldReshaped(call, call.tensor(1).shape(), Copies::Never); });
  t.add("reshape", "self, shape", maybeView,
        [](OpCall& call) { yieldReshaped(call, call.integers(1), Copies::IfNeeded); });
  t.add("reshape_as", "self, other", maybeView,
        [](OpCall& call) { yieldReshaped(call, call.tensor(1).shape(), Copies::IfNeeded); });
  t.add("flatten.using_ints", "self, start_dim=0, end_dim=-1", maybeView, flatten);
  t.add("unflatten.int", "self, dim, sizes", kView, unflatten);
}

void addSlices(OpTable& t) {
  const OpTraits views{.role = OpRole::View, .resultCount = OpDefinition::kList};
  t.add("slice.Tensor", "self, dim=0, start=None, end=None, step=1", kView, [](OpCall& call) {
    yieldWindow(call, call.tensor(0), sliceWindow(call, call.tensor(0).shape(), 1));
  });
  t.add("select.int", "self, dim, index", kView, [](OpCall& call) {
    const Window window = selectWindow(call, call.tensor(0).shape(), 1);
    yieldSelected(call, call.tensor(0), window.axis, window.start);
  });
  t.add("narrow", "self, dim, start, length", kView, narrow);
  t.add("split.Tensor", "self, split_size, dim=0", views, [](OpCall& call) {
    yieldEqualPieces(call, realAxis(call, 2, call.tensor(0).rank()), call.integer(1));
  });
  const auto splitBySizes = [](OpCall& call) {
    yieldPieces(call, realAxis(call, 2, call.tensor(0).rank()), call.integers(1));
  };
  t.add("split_with_sizes", "self, split_sizes, dim=0", views, splitBySizes);
  t.add("split.sizes", "self, split_size, dim=0", views, splitBySizes);
  t.add("chunk", "self, chunks, dim=0", views, chunk);
  t.add("unbind.int", "self, dim=0", views, unbind);
}

}  // namespace

int realAxis(const OpCall& call, int position, int rank) {
  FUSER_SUPPORTED(rank > 0, "a 0-dim tensor has no axes");
  return call.axis(position, rank);
}

Window sliceWindow(const OpCall& call, const Shape& shape, int first) {
  const int axis = realAxis(call, first, count(shape));
  const auto bound = [&](int position, const Expr& absent) {
    return call.has(position) ? clampBound(call.sizes, call.integer(position), shape[axis])
                              : absent;
  };
  const Expr start = bound(first + 1, 0);
  const Expr span = bound(first + 2, shape[axis]) - start;
  const int64_t step = call.pinnedInteger(first + 3);
  FUSER_SUPPORTED(step > 0, "the step is not positive");
  if (!call.sizes.isLess(0, span)) return {axis, 0, 0};
  const Expr length = call.sizes.extent((span - 1) / step + 1);
  if (length != 1) return {axis, start, length, step};
  return {axis, start, 1, 1, std::min<int64_t>(step, INT32_MAX)};
}

Window selectWindow(const OpCall& call, const Shape& shape, int first) {
  const int axis = realAxis(call, first, count(shape));
  Expr index = call.integer(first + 1);
  if (call.sizes.isLess(index, 0)) index = index + shape[axis];
  FUSER_SUPPORTED(call.sizes.holds(inRange(index, shape[axis])), "the index is out of range");
  return {axis, index, 1};
}

void addViewOps(OpTable& table) {
  addAxisOps(table);
  addReshapes(table);
  addSlices(table);
}

}  // namespace fuser
