// When a kernel may store into memory that it also reads.
#pragma once

#include "flat/flat_fusion.h"

namespace fuser {

// Whether `store` could go to `buffer`, at its own addresses: each thread has then read what it
// overwrites, and no other thread, pass or store wants it.
bool canOverwrite(const FlatFusion& flat, const FlatStore& store, int buffer);

// Throws a Refusal unless that holds for each store to an input.
void requireSafeWrites(const FlatFusion& flat);

}  // namespace fuser
