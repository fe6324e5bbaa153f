// Ops that copy elements to new places: cat, pad, flip, roll, repeat, and the scatters of slices.
#include <algorithm>

#include "program/ops/movement.h"

namespace fuser {
namespace {

Tensor* wide(const OpCall& call, const ProgramValue& value) {
  return call.widened(value, value.dtype()).get();
}

void yieldJoined(OpCall& call, const std::vector<ProgramValue>& pieces, DType dtype, int axis,
                 const std::vector<int>& order) {
  std::vector<Tensor*> tensors;
  for (const ProgramValue& piece : pieces) {
    const bool loses = isNarrowFloat(dtype) && piece.dtype() != dtype;
    tensors.push_back((loses ? call.rounded(piece, dtype) : call.widened(piece, dtype)).get());
  }
  call.yield(cat(tensors, axis), dtype, order);
}

// Channels last only if every piece is.
std::vector<int> sharedOrder(const OpCall& call, const std::vector<ProgramValue>& pieces) {
  const std::vector<int> order = call.suggestedOrder(pieces[0]);
  const auto agrees = [&](const ProgramValue& piece) {
    return call.suggestedOrder(piece) == order;
  };
  return std::ranges::all_of(pieces, agrees) ? order : std::vector<int>();
}

std::vector<ProgramValue> piecesOf(const OpCall& call) {
  std::vector<ProgramValue> pieces = call.tensors(0);
  for (const ProgramValue& piece : pieces) FUSER_SUPPORTED(piece.tensor, "a tensor is None");
  return pieces;
}

void concatenate(OpCall& call) {
  std::vector<ProgramValue> pieces = piecesOf(call);
  const DType dtype = promote(pieces, call.defaultDType());
  const std::vector<int> order = sharedOrder(call, pieces);
  // A tensor of shape [0] goes with any other.
  std::erase_if(pieces, [](const ProgramValue& piece) { return piece.shape() == Shape{0}; });
  if (pieces.empty()) return call.yield(full(call.fusion, {0}, false, dtype), dtype);
  yieldJoined(call, pieces, dtype, realAxis(call, 1, pieces[0].rank()), order);
}

void stack(OpCall& call) {
  std::vector<ProgramValue> pieces = piecesOf(call);
  const int rank = pieces[0].rank();
  const int axis = call.axis(1, rank + 1);
  // Before an axis that they have, eager joins the tensors along it, and then splits it in two.
  std::vector<int> order;
  for (const int old : axis < rank ? sharedOrder(call, pieces) : std::vector<int>()) {
    if (old <= axis) order.push_back(old);
    if (old >= axis) order.push_back(old + 1);
  }
  for (ProgramValue& piece : pieces) {
    FUSER_SUPPORTED(piece.rank() == rank, "the tensors differ in rank");
    piece.strides.insert(piece.strides.begin() + axis, 1);
    piece.tensor = unsqueeze(piece.tensor, {axis});
  }
  if (axis == rank) order = sharedOrder(call, pieces);
  yieldJoined(call, pieces, promote(pieces, call.defaultDType()), axis, order);
}

Tensor* padAxes(Tensor* tensor, const Shape& widths, Number value) {
  for (int i = 0; i < count(widths); i += 2) {
    const int axis = tensor->rank() - 1 - i / 2;
    const Expr cropped = minimum(widths[i], 0) + minimum(widths[i + 1], 0);
    FUSER_SUPPORTED(!tensor->fusion.sizes.isLess(tensor->extent(axis) + cropped, 0),
                    "it crops more than there is");
    tensor = pad(tensor, axis, widths[i], widths[i + 1], value);
  }
  return tensor;
}

void padWithConstant(OpCall& call, int value) {
  const ProgramValue self = call.tensor(0);
  const Shape widths = call.integers(1);
  FUSER_SUPPORTED(widths.size() % 2 == 0 && count(widths) <= 2 * self.rank(),
                  "pad needs two widths for each of the last axes");
  call.checkFits(value, self.dtype());
  const bool onlyCrops =
      std::ranges::all_of(widths, [](const Expr& width) { return width.range().high <= 0; });
  const std::vector<int> order = onlyCrops ? call.requestedOrder(self) : call.suggestedOrder(self);

  // A pad in the IR holds its value as a constant. Any other value is chosen afterwards.
  if (!call.has(value) || call.literal(value)) {
    const Number filler = call.has(value) ? call.pinned(value) : false;
    return call.yield(padAxes(wide(call, self), widths, filler), self.dtype(), order);
  }
  const Term inside = padAxes(full(call.fusion, self.shape(), true, DType::Bool), widths, false);
  const Term filler = call.rounded(call.value(value), self.dtype());
  call.yield(where(inside, padAxes(wide(call, self), widths, false), filler), self.dtype(), order);
}

// `part` in its window of an axis of `extent`, with zeros around and between.
Tensor* spread(Tensor* part, const Window& window, const Expr& extent) {
  Shape shape = part->shape();
  shape[window.axis] = window.length * window.step;
  // The odd elements then lie beside the even ones, and not a step further on.
  const Expr phase = window.start % window.step;
  if (window.step > 1) {
    const int gaps = window.axis + 1;
    part =
        reshape(pad(unsqueeze(part, {gaps}), gaps, phase, window.step - 1 - phase, false), shape);
  }
  const Expr before = window.start - phase;
  return pad(part, window.axis, before, extent - before - shape[window.axis], false);
}

void checkPart(const OpCall& call, const Tensor* part, Shape shape, const Window& window) {
  shape[window.axis] = window.length;
  const auto isEqual = [&](const Expr& a, const Expr& b) { return call.sizes.isEqual(a, b); };
  FUSER_SUPPORTED(std::ranges::equal(part->shape(), shape, isEqual),
                  "the source does not have the shape of the slice");
}

Tensor* withAxis(Tensor* part, int axis) {
  FUSER_SUPPORTED(axis <= part->rank(), "the source does not have the shape of the slice");
  return unsqueeze(part, {axis});
}

// A copy of operand 0 with `part` in the window.
void yieldScattered(OpCall& call, Tensor* part, const Window& window) {
  const ProgramValue self = call.tensor(0);
  checkPart(call, part, self.shape(), window);
  Tensor* whole = wide(call, self);
  const int axis = window.axis;
  const Expr extent = whole->extent(axis);
  Tensor* result = nullptr;
  if (window.step == 1) {
    const Expr end = window.start + window.length;
    result = cat({slice(whole, axis, 0, window.start), part, slice(whole, axis, end, extent - end)},
                 axis);
  } else {
    const Term offset =
        indexAlong(call.fusion, self.shape(), axis) - sizeValue(call.fusion, window.start);
    const Term inside =
        (offset >= 0) & (offset < sizeValue(call.fusion, window.length * window.step)) &
        equals(compute(Math::Fmod, {offset, sizeValue(call.fusion, window.step)}), 0);
    result = where(inside, spread(part, window, extent), whole).get();
  }
  call.yield(result, self.dtype(), call.requestedOrder(self));
}

Tensor* sourceOf(const OpCall& call) {
  const ProgramValue source = call.tensor(1);
  const DType dtype = call.tensor(0).dtype();
  return (source.dtype() == dtype ? call.widened(source, dtype) : call.rounded(source, dtype))
      .get();
}

// Zeros of the shape at position 1, with `part` in the window.
void yieldSpread(OpCall& call, Tensor* part, const Window& window) {
  const Shape shape = call.shape(1);
  checkPart(call, part, shape, window);
  call.yield(spread(part, window, shape[window.axis]), call.tensor(0).dtype());
}

void flipAxes(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  Tensor* result = self.tensor;
  for (const int axis : call.axes(1, self.rank())) result = flip(result, axis);
  call.yield(result, self.dtype(), call.requestedOrder(self));
}

Tensor* rollAxis(Tensor* tensor, int axis, const Expr& shift) {
  const Expr extent = tensor->extent(axis);
  Sizes& sizes = tensor->fusion.sizes;
  // The usual shifts need no remainder, which would hide the lengths' sum from the simplifier.
  Expr moved = sizes.isLess(shift, 0) ? shift + extent : shift;
  if (!sizes.holds(inRange(moved, extent))) moved = shift % extent;
  return cat({slice(tensor, axis, extent - moved, moved), slice(tensor, axis, 0, extent - moved)},
             axis);
}

void roll(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const Shape shifts = call.integers(1);
  const Shape axes = call.integers(2);
  FUSER_SUPPORTED(shifts.size() == std::max<size_t>(axes.size(), 1), "each axis needs one shift");
  FUSER_SUPPORTED(axes.empty() || self.rank() > 0, "a 0-dim tensor has no axes");
  Tensor* result = wide(call, self);
  if (isEmpty(result)) return call.yield(result, self.dtype());
  if (axes.empty()) {
    result = rollAxis(reshape(result, {product(self.shape())}), 0, shifts[0]);
    return call.yield(reshape(result, self.shape()), self.dtype());
  }
  for (int i = 0; i < count(axes); ++i) {
    result = rollAxis(result, OpCall::wrapAxis(call.sizes.pin(axes[i]), self.rank()), shifts[i]);
  }
  call.yield(result, self.dtype(), call.suggestedOrder(self));
}

void yieldTiled(OpCall& call, const Shape& times) {
  const ProgramValue self = call.tensor(0);
  FUSER_SUPPORTED(count(times) >= self.rank(), "repeats has fewer axes than the tensor");
  Tensor* result = unsqueeze(self.tensor, axisRange(0, count(times) - self.rank()));
  for (int axis = 0; axis < count(times); ++axis) {
    result = repeat(result, axis, times[axis], Repeat::Tile);
  }
  call.yield(result, self.dtype());
}

void interleave(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  Tensor* source = call.has(2) ? self.tensor : reshape(self.tensor, {product(self.shape())});
  const int axis = call.has(2) ? realAxis(call, 2, self.rank()) : 0;
  Tensor* result = repeat(source, axis, call.shape(1).at(0), Repeat::Interleave);
  FUSER_SUPPORTED(!call.has(3) || call.sizes.isEqual(call.integer(3), result->extent(axis)),
                  "output_size is not the size of the result");
  call.yield(result, self.dtype());
}

// Keeps the elements whose column minus row passes `test` against the diagonal.
OpDefinition::Translation triangle(Term (*test)(Term, Term)) {
  return [=](OpCall& call) {
    const ProgramValue self = call.tensor(0);
    const int rank = self.rank();
    FUSER_SUPPORTED(rank >= 2, "the tensor is not a matrix");
    const Term offset = indexAlong(call.fusion, self.shape(), rank - 1) -
                        indexAlong(call.fusion, self.shape(), rank - 2);
    const Term kept = test(offset, sizeValue(call.fusion, call.integer(1)));
    call.yield(where(kept, wide(call, self), 0), self.dtype());
  };
}

void differences(OpCall& call) {
  const ProgramValue self = call.tensor(0);
  const int axis = realAxis(call, 2, self.rank());
  const int64_t times = call.pinnedInteger(1);
  constexpr int kMostTimes = 64;
  FUSER_SUPPORTED(times >= 0 && times <= kMostTimes, "n is not from 0 to ", kMostTimes);
  if (times == 0) return call.yield(self.tensor, self.dtype(), call.requestedOrder(self));
  std::vector<ProgramValue> pieces;
  for (const int position : {3, 0, 4}) {
    if (call.has(position)) pieces.push_back(call.tensor(position));
  }
  const DType dtype = promote(pieces, call.defaultDType());
  std::vector<Tensor*> tensors;
  for (const ProgramValue& piece : pieces) tensors.push_back(call.widened(piece, dtype).get());
  Tensor* result = cat(tensors, axis);
  for (int i = 0; i < times && result->extent(axis) != 0; ++i) {
    const Expr length = result->extent(axis) - 1;
    result = math(dtype == DType::Bool ? Math::Xor : Math::Sub,
                  {slice(result, axis, 1, length), slice(result, axis, 0, length)});
  }
  call.yield(result, dtype,
             pieces.size() == 1 ? call.requestedOrder(self) : sharedOrder(call, pieces));
}

void padInAnyMode(OpCall& call) {
  if (call.text(2) == "constant") return padWithConstant(call, 3);
  FUSER_SUPPORTED(!call.has(3) || toDouble(call.pinned(3)) == 0, "this mode takes no value");
  padFromBorders(call, call.text(2));
}

}  // namespace

void addResizeOps(OpTable& t) {
  const OpTraits noFloat8{.takesFloat8 = false};
  t.add("cat", "tensors, dim=0", concatenate);
  t.add("stack", "tensors, dim=0", stack);
  t.add("constant_pad_nd", "self, pad, value=0", [](OpCall& call) { padWithConstant(call, 2); });
  t.add("pad", "self, pad, mode=\"constant\", value=None", padInAnyMode);
  t.add("flip", "self, dims", flipAxes);
  t.add("roll", "self, shifts, dims=[]", roll);
  t.add("repeat", "self, repeats", [](OpCall& call) { yieldTiled(call, call.shape(1)); });
  t.add("tile", "self, dims", [](OpCall& call) {
    Shape times = call.shape(1);
    times.insert(times.begin(), std::max(call.tensor(0).rank() - count(times), 0), 1);
    yieldTiled(call, times);
  });
  t.add("repeat_interleave.self_int", "self, repeats, dim=None, output_size=None", interleave);
  t.add("tril", "self, diagonal=0", noFloat8, triangle([](Term a, Term b) { return a <= b; }));
  t.add("triu", "self, diagonal=0", noFloat8, triangle([](Term a, Term b) { return a >= b; }));
  t.add("diff", "self, n=1, dim=-1, prepend=None, append=None", noFloat8, differences);

  t.add("slice_scatter", "self, src, dim=0, start=None, end=None, step=1", [](OpCall& call) {
    yieldScattered(call, sourceOf(call), sliceWindow(call, call.tensor(0).shape(), 2));
  });
  t.add("select_scatter", "self, src, dim, index", [](OpCall& call) {
    const Window window = selectWindow(call, call.tensor(0).shape(), 2);
    yieldScattered(call, withAxis(sourceOf(call), window.axis), window);
  });
  t.add("slice_backward", "grad_output, input_sizes, dim, start, end, step", [](OpCall& call) {
    yieldSpread(call, wide(call, call.tensor(0)), sliceWindow(call, call.shape(1), 2));
  });
  t.add("select_backward", "grad_output, input_sizes, dim, index", [](OpCall& call) {
    const Window window = selectWindow(call, call.shape(1), 2);
    yieldSpread(call, withAxis(wide(call, call.tensor(0)), window.axis), window);
  });
}

}  // namespace fuser
