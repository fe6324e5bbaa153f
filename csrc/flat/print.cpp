// The flat IR as text. It also prints a malformed fusion, for the verifier's messages.
#include "flat/flat_fusion.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {

std::string toString(const FlatFusion& flat) {
  const auto names = [](const std::vector<int>& values) {
    return join(values, ", ", [](int value) { return str("v", value); });
  };
  const auto axes = [&](AxisSet set) {
    const auto name = [&](int i) { return i < count(flat.axes) ? toString(flat.axes[i]) : "?"; };
    return str("[", join(members(set), ", ", name), "]");
  };
  const auto bounded = [](const Expr& axis) { return str(axis, " < ", axis.limit().value_or(1)); };

  std::string text = str("axes ", join(flat.axes, ", ", bounded), "\n");
  for (int i = 0; i < count(flat.values); ++i) {
    const FlatValue& value = flat.values[i];
    text += str("v", i, ": ", toString(value.type), axes(value.axes), " = ", toString(value.op),
                "(", names(value.operands), ")");
    if (!value.op.symbols.empty()) text += str(" as ", join(value.op.symbols));
    if (value.buffer >= 0) text += str(" from buffer ", value.buffer);
    if (value.reduced != 0) text += str(" over ", axes(value.reduced));
    if (value.ordered != 0) text += str(" along ", axes(value.ordered));
    text += "\n";
  }
  for (const FlatStore& store : flat.stores) {
    text += str(info(store.mode).name, " v", store.value, axes(store.axes), " to buffer ",
                store.buffer, " at ", store.address);
    if (store.mask != 1) text += str(" if ", store.mask);
    if (!store.indices.empty())
      text += str(" with ", names(store.indices), " as ", join(store.symbols));
    if (store.splitFactor != 1) text += str(" in ", store.splitFactor, " partial results");
    text += "\n";
  }
  return text;
}

}  // namespace fuser
