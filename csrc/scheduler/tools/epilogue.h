// From what follows a large matmul to the code that a warp runs on its part of a tile.
#pragma once

#include <vector>

#include "scheduler/scheduler.h"

namespace fuser {

struct Epilogue {
  enum class Reduces : uint8_t { Nothing, Columns, Rows };  // each to one value

  Reduces reduces = Reduces::Nothing;
  std::vector<int> rows;  // axes, from the outermost to the innermost
  std::vector<int> columns;
  std::vector<int> staged;  // for each product, the value that the mainloop leaves in shared memory
};

// How many partial results a reduction leaves for each of its columns or rows.
Expr countPartials(const FlatFusion& flat, const Epilogue& epilogue);

// A store of a reduction stands for those of all its partial results. The mainloop comes without
// `staged`, `defers` and `showsWholeRows`.
ScheduledKernel scheduleEpilogue(const FlatFusion& flat, const Epilogue& epilogue,
                                 Mainloop mainloop);

}  // namespace fuser
