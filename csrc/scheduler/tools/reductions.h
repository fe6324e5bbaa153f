// What the reduction schedulers share: the roles of the axes, and the passes over the data.
#pragma once

#include <vector>

#include "scheduler/scheduler.h"

namespace fuser {

struct Reductions {
  // Rows are along the axis that is innermost in memory, and columns across it. A scan counts as a
  // reduction of its axis. A kernel with a sort is a Sort, along whichever axis.
  enum class Kind : uint8_t { None, Rows, Columns, RowsAndColumns, Sort };
  Kind kind = Kind::None;

  AxisSet main = 0;    // reduced first; 0 if nothing is reduced
  AxisSet nested = 0;  // reduced after those, within the same row: group norm's channels
  AxisSet across = 0;  // the rows, if columns are summed too: a weight's gradient
  // The reduced axes that a result is broadcast back over, so that the data is needed more than
  // once.
  AxisSet broadcastBack = 0;

  // A pass is one sweep over the main axes. A reduction's result is known only in the next.
  int passes = 1;
  std::vector<uint64_t> usedIn;  // for each value that varies along them, the passes that need it
  // The bytes for each element that must live from one pass to a later one, if nothing is
  // recomputed.
  int carriedBytes = 0;
  bool scansForward = false;
  bool scansBackward = false;

  bool scans() const { return scansForward || scansBackward; }
  // Then no order of steps suits them all, and a thread must hold its part of the row at once.
  bool scansBothWays() const { return scansForward && scansBackward; }

  AxisSet kept(const FlatFusion& flat) const { return flat.allAxes() & ~main & ~nested; }
  // The main axes inside every kept one: H and W, if batch norm reduces N, H and W of [N, C, H, W].
  AxisSet innermostRun(const FlatFusion& flat) const;
};

// Throws a Refusal for reductions that fit none of those roles.
Reductions analyzeReductions(const FlatFusion& flat);

// The loads that have every axis, and their bytes for each element: at least 1.
std::vector<int> fullLoads(const FlatFusion& flat);
int64_t fullLoadBytes(const FlatFusion& flat);
// The bytes of the states that its scans hold for each element.
int64_t scannedBytes(const FlatFusion& flat);

// The same fusion, in which each pass computes its own copy of what it needs. Only the loads in
// `persistent` are shared, through a Copy in each pass if `persistentIn` is shared memory. On
// return `persistent` has their new numbers.
FlatFusion recomputeEachPass(const FlatFusion& flat, const Reductions& reductions,
                             std::vector<int>& persistent, Memory persistentIn);

}  // namespace fuser
