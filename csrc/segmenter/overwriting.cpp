#include "segmenter/overwriting.h"

#include "support/containers.h"

namespace fuser {

bool canOverwrite(const FlatFusion& flat, const FlatStore& store, int buffer) {
  AxisSet reduced = 0;
  for (const FlatValue& value : flat.values) reduced |= value.reduced;
  std::vector<bool> fromOld(flat.values.size());
  bool reads = false;
  for (int i = 0; i < count(flat.values); ++i) {
    const FlatValue& value = flat.values[i];
    if (value.buffer == buffer && value.op.expr != addressOf(store.layout, flat.axes)) return false;
    reads |= value.buffer == buffer;
    fromOld[i] = value.buffer == buffer ||
                 std::ranges::any_of(value.operands, [&](int operand) { return fromOld[operand]; });
    if (fromOld[i] &&
        (value.reduced != 0 || value.axes != store.axes() || (value.axes & reduced) != 0)) {
      return false;
    }
  }
  // Only a store that needs the old value is sure to come after the load.
  return (!reads || fromOld[store.value]) &&
         std::ranges::all_of(flat.stores, [&](const FlatStore& other) {
           return !fromOld[other.value] || other.axes() == store.axes();
         });
}

}  // namespace fuser
