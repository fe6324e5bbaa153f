// Materialization points: the tensors that may be written to memory, and so where a fusion may be
// cut.
//
// Whatever lies between them is never stored: each kernel that needs it computes it. A point is a
// result, a reduction, a scan, a sort, a scatter, a value that is broadcast over a larger tensor,
// one that costs more to recompute than to store, or one whose formula has grown too long. Each,
// with its producers up to other points, is a kernel that some scheduler accepts.
#pragma once

#include <optional>
#include <vector>

#include "ir/fusion.h"

namespace fuser {

struct MaterializationPoint {
  Tensor* tensor = nullptr;
  std::vector<Layout> results;      // where it is always stored
  std::optional<Layout> temporary;  // where it is stored if another kernel reads it
  std::vector<int> reads;           // points, all earlier in the list
  // Points that must have read an input before this one writes it. For a scatter, those that
  // wrote its buffer before, which must be in earlier kernels.
  std::vector<int> after;
  std::vector<int> inputs;   // buffers
  bool isStatistic = false;  // a reduction on which a broadcast depends, as a norm's are
};

struct Materialization {
  std::vector<MaterializationPoint> points;

  // The buffer of an input or a point, and the points that write it.
  struct Stored {
    Layout layout;
    // Several for a cat, whose operands each store their own part, and for a scatter: the copy of
    // its base, and its stores. It is then never recomputed.
    std::vector<int> writers;
    bool inParts = false;
  };
  std::vector<std::optional<Stored>> stored;  // by tensor number
};

// Adds temporary buffers to the fusion, and copies where a store needs a tensor of its own.
Materialization findMaterializationPoints(Fusion& fusion);

}  // namespace fuser
