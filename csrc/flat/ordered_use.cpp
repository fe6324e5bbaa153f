#include "flat/ordered_use.h"

#include "support/containers.h"
#include "support/error.h"

namespace fuser {

OrderedUse describeUse(const FlatFusion& flat, const Tensor& tensor, const Indices& at) {
  const char* const kElsewhere = "a scan's or a sort's result is needed in another order";
  const int position = tensor.op.position;
  const Expr& index = at[position];
  const AxisSet axes = flat.axesOf(index);
  FUSER_REFUSE_UNLESS(std::popcount(axes) == 1, kElsewhere);
  for (int i = 0; i < count(at); ++i) {
    FUSER_REFUSE_UNLESS(i == position || (flat.axesOf(at[i]) & axes) == 0, kElsewhere);
    visit(at[i], [&](const Expr& part) {  // a gathered index is no axis
      FUSER_REFUSE_UNLESS(!part.limit() || contains(flat.axes, part), kElsewhere);
    });
  }
  OrderedUse use{.axis = members(axes)[0], .operandAt = at};
  const Expr& axis = flat.axes[use.axis];
  const Expr start = substitute(index, {axis}, {0});
  use.reverse = index == start - axis;
  FUSER_REFUSE_UNLESS(use.reverse || index == start + axis, kElsewhere);
  const Expr least = use.reverse ? start - flat.extent(use.axis) + 1 : start;
  Sizes& sizes = flat.source->sizes;
  FUSER_REFUSE_UNLESS(!sizes.isLess(0, least), kElsewhere);
  FUSER_REFUSE_UNLESS(
      tensor.op.kind == OpKind::Scan ||
          (index == axis && sizes.isEqual(flat.extent(use.axis), tensor.extent(position))),
      "what follows a sort needs only some of a row");
  use.exclusive = least == -1;
  if (use.exclusive) use.operandAt[position] = index + 1;
  return use;
}

}  // namespace fuser
