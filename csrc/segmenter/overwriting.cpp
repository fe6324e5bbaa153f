#include "segmenter/overwriting.h"

#include "support/containers.h"

namespace fuser {
namespace {

// A store is sure to come only after the loads that it needs. Others may have other masks.
bool followsEveryLoad(const FlatFusion& flat, const FlatStore& store, int buffer) {
  std::vector<bool> needed(flat.values.size());
  needed[store.value] = true;
  for (int i = count(flat.values) - 1; i >= 0; --i) {
    if (!needed[i] && flat.values[i].buffer == buffer) return false;
    for (const int operand : flat.values[i].operands)
      needed[operand] = needed[operand] || needed[i];
  }
  return true;
}

}  // namespace

bool canOverwrite(const FlatFusion& flat, const FlatStore& store, int buffer) {
  AxisSet reduced = 0;
  for (const FlatValue& value : flat.values) reduced |= value.reduced;
  std::vector<bool> fromOld(flat.values.size());
  for (int i = 0; i < count(flat.values); ++i) {
    const FlatValue& value = flat.values[i];
    if (value.buffer == buffer && value.op.expr != addressOf(store.layout, flat.axes)) return false;
    fromOld[i] = value.buffer == buffer ||
                 std::ranges::any_of(value.operands, [&](int operand) { return fromOld[operand]; });
    if (fromOld[i] &&
        (value.reduced != 0 || value.axes != store.axes() || (value.axes & reduced) != 0)) {
      return false;
    }
  }
  return followsEveryLoad(flat, store, buffer) &&
         std::ranges::all_of(flat.stores, [&](const FlatStore& other) {
           return !fromOld[other.value] || other.axes() == store.axes();
         });
}

}  // namespace fuser
