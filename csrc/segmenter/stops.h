// The tensors at which a fusion may be cut.
//
// Whatever lies between stops is never stored: each kernel that needs it computes it. A stop is a
// result, a reduction, a value that is spread over a larger tensor, one that costs more to
// recompute than to store, or one whose formula has grown too long. Each, with what lies above it
// up to other stops, is a kernel that some scheduler accepts.
#pragma once

#include <optional>
#include <vector>

#include "ir/fusion.h"

namespace fuser {

struct Stop {
  Tensor* tensor = nullptr;
  std::vector<Layout> results;      // where it is always stored
  std::optional<Layout> temporary;  // where it is stored if another kernel reads it
  std::vector<int> reads;           // stops, all earlier in the list
  std::vector<int> after;           // stops that must have read an input before this one writes it
  std::vector<int> inputs;          // buffers
};

struct Stops {
  std::vector<Stop> list;

  // For a tensor that can be read from memory.
  struct Home {
    Layout layout;
    // Several for a cat, whose operands each store their own part. It is then never recomputed.
    std::vector<int> writers;
    bool inParts = false;
  };
  std::vector<std::optional<Home>> homes;  // by tensor number
};

// Adds temporary buffers to the fusion, and copies where a store needs a tensor of its own.
Stops findStops(Fusion& fusion);

}  // namespace fuser
