// The loads and stores of a flat fusion, and the bytes that they move.
#pragma once

#include <vector>

#include "flat/flat_fusion.h"

namespace fuser {

struct Access {
  int buffer = 0;
  int value = 0;   // that is loaded or stored
  int store = -1;  // its position among the stores
  Expr address;
  AxisSet axes = 0;
  bool isMasked = false;
  bool isIndirect = false;  // it depends on data: a gather or a scatter
  bool isSparse = false;    // a store whose mask leaves most elements out
  bool takesVectors = true;
  // It has an element of its own for each point of the kernel's axes: it is neither broadcast nor
  // indirect, and no atomic. Only such an access can go through a tile of shared memory.
  bool isFull = false;
  int64_t bytes = 0;  // an estimate, if sizes are symbolic

  bool isStore() const { return store >= 0; }
  bool isPlain() const { return isFull && !isMasked; }
};

// The loads, and then the stores.
std::vector<Access> accessesOf(const FlatFusion& flat);

// What the kernel moves if caches serve whatever it reads twice. A cost model needs constants,
// which `Estimate` gives at the price of guards. A report needs the exact formula.
enum class Precision : uint8_t { Estimate, Exact };
struct BytesMoved {
  Expr read;
  Expr written;
};
BytesMoved bytesMoved(const FlatFusion& flat, Precision precision);

}  // namespace fuser
