// The script that a warning about a compiler failure points to.
#pragma once

#include <string>

#include "program/program.h"
#include "runtime/executable.h"

namespace fuser {

// Saves a Python script that makes the same call in strict mode, on zeros of the same sizes,
// strides and alignment. Returns its path, or nothing if it cannot be written.
std::string saveReproducer(const Program& program, const Call& call);

}  // namespace fuser
