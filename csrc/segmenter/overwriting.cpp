#include "segmenter/overwriting.h"

#include "support/containers.h"

namespace fuser {
namespace {

std::vector<bool> neededBy(const FlatFusion& flat, const FlatStore& store) {
  std::vector<bool> needed(flat.values.size());
  needed[store.value] = true;
  for (int i = store.value; i >= 0; --i) {
    for (const int operand : flat.values[i].operands)
      needed[operand] = needed[operand] || needed[i];
  }
  return needed;
}

}  // namespace

bool canOverwrite(const FlatFusion& flat, const FlatStore& store, int buffer) {
  AxisSet reduced = 0;
  for (const FlatValue& value : flat.values) reduced |= value.reduced;
  // The store is sure to come only after what it needs. That must include every load of the buffer,
  // and every reduction that a reader of one waits for, since a second kernel would load it again.
  const std::vector<bool> needed = neededBy(flat, store);
  std::vector<bool> fromOld(flat.values.size());
  std::vector<bool> mayBeLater(flat.values.size());
  for (int i = 0; i < count(flat.values); ++i) {
    const FlatValue& value = flat.values[i];
    const auto anyOperand = [&](const std::vector<bool>& flags) {
      return std::ranges::any_of(value.operands, [&](int operand) { return flags[operand]; });
    };
    const bool loads = value.buffer == buffer;
    if (loads && (!needed[i] || value.op.expr != addressOf(store.layout, flat.axes))) return false;
    fromOld[i] = loads || anyOperand(fromOld);
    mayBeLater[i] = (value.reduced != 0 && !needed[i]) || anyOperand(mayBeLater);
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
