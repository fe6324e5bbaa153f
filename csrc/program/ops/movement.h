// What the view, resize and indexing families share.
#pragma once

#include "program/op_call.h"

namespace fuser {

// Elements start, start + step, ... of one axis. All exist.
struct Window {
  int axis = 0;
  Expr start;
  Expr length;
  int64_t step = 1;
  int64_t idleStep = 1;  // that leads to no second element, but still shows in eager's stride
};

// The window that the operands dim, start, end and step name, from position `first` on. Bounds are
// clamped as in Python.
Window sliceWindow(const OpCall& call, const Shape& shape, int first);
// The same for the operands dim and index.
Window selectWindow(const OpCall& call, const Shape& shape, int first);

// Yields operand 0, padded by the widths in operand 1 in one of `pad`'s modes besides "constant".
void padFromBorders(OpCall& call, const std::string& mode);

Tensor* atLeastOneAxis(Tensor* tensor);

// Some of a tensor's elements, arranged in a shape: what a gather reads, or a scatter writes.
struct Selection {
  Shape shape;
  std::vector<GatherAxis> axes;
};
// self[..., index, ...], with the axes of `index` in place of `axis`.
Selection selectAlong(const Tensor* self, int axis, const ProgramValue& index);
// As for `gather`: `index` has the shape of the selection.
Selection selectElements(const OpCall& call, const Tensor* self, int axis,
                         const ProgramValue& index);
// self[None, a, b] of operands 0 and 1. `layouts` gets those that decide the order of a gather.
Selection selectAdvanced(const OpCall& call, std::vector<Strided>& layouts);

// An axis of a tensor that must have one.
int realAxis(const OpCall& call, int position, int rank);

}  // namespace fuser
