// From what follows a large matmul to the code that a warp runs on its part of a tile.
#pragma once

#include <vector>

#include "scheduler/scheduler.h"

namespace fuser {

struct Epilogue {
  std::vector<int> rows;  // axes, from the outermost to the innermost
  std::vector<int> columns;
  std::vector<int> staged;  // for each product, the value that the mainloop leaves in shared memory
};

// How many partial results a reduction over the rows leaves for each column.
Expr partialsPerColumn(const FlatFusion& flat, const std::vector<int>& rows);

// A store of such a reduction stands for those of all its partial results. The mainloop comes
// without `staged` and `pieces`.
ScheduledKernel scheduleEpilogue(const FlatFusion& flat, const Epilogue& epilogue,
                                 Mainloop mainloop);

}  // namespace fuser
