#include "flat/passes.h"
#include "support/containers.h"

namespace fuser {

void shareDivisors(FlatFusion& flat) {
  if (flat.axes.empty()) return;
  const AxisSet innermost = only(count(flat.axes) - 1);
  const AxisSet reduced = flat.reducedAxes();
  for (FlatValue& value : flat.values) {
    if (value.op.kind != OpKind::Math || value.op.math != Math::Div) continue;
    const FlatValue& divisor = flat.values[value.operands[1]];
    const bool alongRow = (value.axes & ~divisor.axes & innermost) != 0;
    const bool alongColumn = (divisor.axes & innermost) != 0 && (value.axes & reduced) != 0 &&
                             (divisor.axes & reduced) == 0;
    if (computeType(value.type.dtype) == DType::Float && divisor.op.kind != OpKind::Constant &&
        (alongRow || alongColumn)) {
      value.op.math = Math::SharedDiv;
    }
  }
}

}  // namespace fuser
