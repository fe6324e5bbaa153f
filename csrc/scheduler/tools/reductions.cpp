#include "scheduler/tools/reductions.h"

#include <bit>
#include <map>

#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int kMostPasses = 16;

// The reduced axes that some later value or store has again.
AxisSet axesBroadcastBack(const FlatFusion& flat) {
  std::vector<AxisSet> behind(flat.values.size());
  AxisSet broadcast = 0;
  for (int i = 0; i < count(flat.values); ++i) {
    const FlatValue& value = flat.values[i];
    for (const int operand : value.operands) behind[i] |= behind[operand];
    broadcast |= behind[i] & (value.axes | value.reduced);
    behind[i] |= value.reduced;
  }
  for (const FlatStore& store : flat.stores) {
    for (const int operand : store.operands()) broadcast |= behind[operand] & store.axes;
  }
  return broadcast;
}

std::vector<bool> afterReducing(const FlatFusion& flat, AxisSet axes) {
  return flat.computedFrom([&](int i) { return (flat.values[i].reduced & axes) != 0; });
}

// Whether some reduction takes in the result of one over any of these axes.
bool reducesAfter(const FlatFusion& flat, AxisSet axes) {
  const std::vector<bool> follows = afterReducing(flat, axes);
  return std::ranges::any_of(flat.values, [&](const FlatValue& value) {
    return value.reduced != 0 &&
           std::ranges::any_of(value.operands, [&](int i) { return follows[i]; });
  });
}

void assignRoles(const FlatFusion& flat, Reductions& reductions) {
  std::vector<AxisSet> sets;
  for (const FlatValue& value : flat.values) {
    if ((value.reduced | value.ordered) != 0) appendUnique(sets, value.reduced | value.ordered);
    FUSER_REFUSE_UNLESS(value.ordered == 0 || value.axes == flat.allAxes(),
                        "many threads would scan or sort the same values");
    if (value.op.kind == OpKind::Scan)
      (value.op.reverse ? reductions.scansBackward : reductions.scansForward) = true;
  }
  if (sets.empty()) return;
  const bool sorts = flat.has(OpKind::Sort);
  FUSER_REFUSE_UNLESS(sets.size() == 1 || !(sorts || reductions.scans()),
                      "they work along different axes");
  reductions.broadcastBack = axesBroadcastBack(flat);
  const AxisSet innermost = only(count(flat.axes) - 1);
  reductions.main = *std::ranges::min_element(
      sets, {}, [&](AxisSet set) { return std::pair((set & innermost) == 0, std::popcount(set)); });
  const char* const kMixed = "they reduce different axes";
  FUSER_REFUSE_UNLESS(sets.size() == 1 || (reductions.main & innermost) != 0, kMixed);
  for (const FlatValue& value : flat.values) {
    if (value.reduced == 0 || value.reduced == reductions.main) continue;
    const AxisSet others = value.reduced & ~reductions.main;
    const bool overColumns = (value.axes & reductions.main) != 0;
    AxisSet& role = overColumns ? reductions.across : reductions.nested;
    FUSER_REFUSE_UNLESS(role == 0 || role == others, kMixed);
    FUSER_REFUSE_UNLESS(
        others == value.reduced || (value.reduced & reductions.main) == reductions.main, kMixed);
    role = others;
  }
  reductions.kind =
      (reductions.main & innermost) != 0 ? Reductions::Kind::Rows : Reductions::Kind::Columns;
  if (sorts) reductions.kind = Reductions::Kind::Sort;
  if (reductions.across == 0) return;
  reductions.kind = Reductions::Kind::RowsAndColumns;
  FUSER_REFUSE_UNLESS(reductions.nested == 0, kMixed);
  FUSER_REFUSE_UNLESS(
      (reductions.broadcastBack & reductions.across) == 0 && !reducesAfter(flat, reductions.across),
      "every block would wait for the column sums");
}

// The first pass in which each value can be computed.
std::vector<int> earliestPasses(const FlatFusion& flat) {
  std::vector<int> pass(flat.values.size());
  for (int i = 0; i < count(flat.values); ++i) {
    for (const int operand : flat.values[i].operands) {
      pass[i] = std::max(pass[i], pass[operand] + (flat.values[operand].reduced != 0 ? 1 : 0));
    }
    FUSER_REFUSE_UNLESS(pass[i] < kMostPasses, "too many reductions follow each other");
  }
  return pass;
}

int storePass(const FlatFusion& flat, const std::vector<int>& pass, const FlatStore& store) {
  int latest = 0;
  for (const int operand : store.operands())
    latest = std::max(latest, pass[operand] + (flat.values[operand].reduced != 0 ? 1 : 0));
  return latest;
}

// Whether it has an element for each step of a pass. A column sum is computed once, however wide.
std::vector<bool> sweptValues(const FlatFusion& flat, const Reductions& reductions) {
  const std::vector<bool> summed = afterReducing(flat, reductions.across);
  std::vector<bool> swept(flat.values.size());
  for (int i = 0; i < count(flat.values); ++i)
    swept[i] = (flat.values[i].axes & reductions.main) != 0 && !summed[i];
  return swept;
}

void countPasses(const FlatFusion& flat, Reductions& reductions) {
  const std::vector<int> pass = earliestPasses(flat);
  const std::vector<bool> swept = sweptValues(flat, reductions);
  std::vector<uint64_t>& usedIn = reductions.usedIn;
  usedIn.assign(flat.values.size(), 0);
  std::vector<int> lastNeeded(flat.values.size());
  uint64_t all = 0;
  const auto need = [&](int value, uint64_t passes) {
    if (!swept[value]) return;
    usedIn[value] |= passes;
    all |= passes;
    lastNeeded[value] = std::max(lastNeeded[value], std::countr_zero(passes));
  };
  for (const FlatStore& store : flat.stores) {
    for (const int operand : store.operands()) need(operand, only(storePass(flat, pass, store)));
  }
  std::vector<int> carried(kMostPasses + 1);
  for (int i = count(flat.values) - 1; i >= 0; --i) {
    const FlatValue& value = flat.values[i];
    for (const int operand : value.operands) need(operand, swept[i] ? usedIn[i] : only(pass[i]));
    if (!swept[i]) continue;
    const int bytes =
        value.op.kind == OpKind::Read ? byteSize(value.type) : std::max(byteSize(value.type), 4);
    for (int p = std::countr_zero(usedIn[i]); p < lastNeeded[i]; ++p) carried[p] += bytes;
  }
  reductions.passes = std::max(std::popcount(all), 1);
  reductions.carriedBytes = std::ranges::max(carried);
}

}  // namespace

AxisSet Reductions::innermostRun(const FlatFusion& flat) const {
  return main & flat.inside(kept(flat));
}

Reductions analyzeReductions(const FlatFusion& flat) {
  Reductions reductions;
  assignRoles(flat, reductions);
  if (reductions.main != 0) countPasses(flat, reductions);
  return reductions;
}

std::vector<int> fullLoads(const FlatFusion& flat) {
  std::vector<int> loads;
  for (int i = 0; i < count(flat.values); ++i) {
    if (flat.values[i].op.kind == OpKind::Read && flat.values[i].axes == flat.allAxes())
      loads.push_back(i);
  }
  return loads;
}

int64_t fullLoadBytes(const FlatFusion& flat) {
  int64_t bytes = 0;
  for (const int load : fullLoads(flat)) bytes += byteSize(flat.values[load].type);
  return std::max<int64_t>(bytes, 1);
}

int64_t scannedBytes(const FlatFusion& flat) {
  int64_t bytes = 0;
  for (const FlatValue& value : flat.values) {
    if (value.op.kind == OpKind::Scan) bytes += std::max(byteSize(value.type), 4);
  }
  return bytes;
}

FlatFusion recomputeEachPass(const FlatFusion& flat, const Reductions& reductions,
                             std::vector<int>& persistent, Memory persistentIn) {
  const std::vector<int> pass = earliestPasses(flat);
  const std::vector<int> loads = std::exchange(persistent, {});
  FlatFusion result{.source = flat.source, .axes = flat.axes, .stores = flat.stores};
  std::map<std::pair<int, int>, int> copies;  // by value and pass, which is -1 if they share it
  const auto copyOf = [&](int value, int wanted) {
    const auto found = copies.find({value, wanted});
    return found != copies.end() ? found->second : copies.lower_bound({value, -1})->second;
  };
  const auto add = [&](FlatValue value, int inPass) {
    for (int& operand : value.operands) operand = copyOf(operand, inPass);
    result.values.push_back(std::move(value));
    return count(result.values) - 1;
  };
  for (int i = 0; i < count(flat.values); ++i) {
    const FlatValue& value = flat.values[i];
    const std::vector<int> passes = members(reductions.usedIn[i]);
    if (passes.empty()) {
      copies[{i, -1}] = add(value, pass[i]);
    } else if (contains(loads, i)) {
      persistent.push_back(copies[{i, -1}] = add(value, passes[0]));
      for (const int p : persistentIn == Memory::Shared ? passes : std::vector<int>{}) {
        copies[{i, p}] = add({.type = value.type, .operands = {i}, .axes = value.axes}, -1);
      }
    } else {
      for (const int p : passes) copies[{i, p}] = add(value, p);
    }
  }
  for (FlatStore& store : result.stores) {
    const int inPass = storePass(flat, pass, store);
    store.renumber([&](int value) { return copyOf(value, inPass); });
  }
  return result;
}

}  // namespace fuser
