// What transforms and ops do to indices. This is the only place that knows: the indexer and the
// passes that look through views both come here.
#pragma once

#include <vector>

#include "ir/tensor.h"

namespace fuser {

using Indices = std::vector<Expr>;

// The indices of `step.to()`, from those of `step.from()`.
Indices carry(const Step& step, const Indices& from);
// Holds where that step has not left the axis that it arrives at.
Expr staysInside(const Step& step, const Indices& to);

// Fresh symbols x0, x1, ... for an element of a tensor of this shape.
Indices indexSymbols(const Shape& shape);
Expr addressOf(const Layout& layout, const Indices& indices);

// The widest vector, in elements, that is whole and aligned wherever `element` runs along
// `address`. `element` has a constant extent, and `baseAlignment` is that of address 0, in bytes.
int vectorWidth(const Expr& address, const Expr& element, Type type, int baseAlignment);

struct Element {
  Indices indices;  // logical
  Expr exists = 1;  // false in a pad's margin, and outside an operand's part of a cat
};

// The element of an operand that the consumer reads for its own element at `logical`. An axis that
// a gather indexes is left at 0.
Element operandElement(const Tensor& consumer, int operand, const Indices& logical);
// The same for a consumer whose root indices are known.
Element operandElementFromRoot(const Tensor& consumer, int operand, const Indices& root);

// Where a view with the trait kRearranges puts the operand's element.
Indices viewElement(const Tensor& view, const Indices& ofOperand);

}  // namespace fuser
