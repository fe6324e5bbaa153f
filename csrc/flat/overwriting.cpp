#include "flat/overwriting.h"

#include "support/containers.h"
#include "support/error.h"

namespace fuser {

bool canOverwrite(const FlatFusion& flat, const FlatStore& store, int buffer) {
  const AxisSet reduced = flat.reducedAxes();
  const bool setsEach = store.mode == StoreMode::Set && store.mask == 1 && store.indices.empty();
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
    if (loads && (!setsEach || !needed[i] || value.op.expr != store.address)) return false;
    if (fromOld[i] && (mayBeLater[i] || value.reduced != 0 || value.axes != store.axes ||
                       (value.axes & reduced) != 0)) {
      return false;
    }
  }
  return std::ranges::all_of(flat.stores, [&](const FlatStore& other) {
    const auto isOld = [&](int operand) -> bool { return fromOld[operand]; };
    return other.axes == store.axes || std::ranges::none_of(other.operands(), isOld);
  });
}

void requireSafeWrites(const FlatFusion& flat) {
  for (const FlatStore& write : flat.stores) {
    const int buffer = write.buffer;
    if (flat.source->buffers[buffer].role != Buffer::Role::Input) continue;
    const auto writes = std::ranges::count(flat.stores, buffer, &FlatStore::buffer);
    FUSER_REFUSE_UNLESS(writes == 1 && canOverwrite(flat, write, buffer),
                        "it would overwrite memory that other threads have yet to read");
  }
}

}  // namespace fuser
