#include "flat/overwriting.h"

#include "support/containers.h"

namespace fuser {

bool canOverwrite(const FlatFusion& flat, const FlatStore& store, int buffer) {
  AxisSet reduced = 0;
  for (const FlatValue& value : flat.values) reduced |= value.reduced;
  // The store is sure to come only after what it needs. That must include every load of the buffer,
  // and every reduction that a reader of one waits for, since a second kernel would load it again.
  const std::vector<bool> needed = flat.neededBy({&store, 1});
  const std::vector<bool> fromOld =
      flat.computedFrom([&](int i) { return flat.values[i].buffer == buffer; });
  const std::vector<bool> mayBeLater =
      flat.computedFrom([&](int i) { return flat.values[i].reduced != 0 && !needed[i]; });
  for (int i = 0; i < count(flat.values); ++i) {
    const FlatValue& value = flat.values[i];
    const bool loads = value.buffer == buffer;
    if (loads && (!needed[i] || value.op.expr != addressOf(store.layout, flat.axes))) return false;
    if (fromOld[i] && (mayBeLater[i] || value.reduced != 0 || value.axes != store.axes() ||
                       (value.axes & reduced) != 0)) {
      return false;
    }
  }
  return std::ranges::all_of(flat.stores, [&](const FlatStore& other) {
    return !fromOld[other.value] || other.axes() == store.axes();
  });
}

}  // namespace fuser
