// How the emulator's checks report a broken kernel.
#pragma once

#include <stdexcept>

#include "support/error.h"

namespace fuser::emulator {

// What a thread did wrong, as a phrase: "reads 4 bytes at ...". The machine says which thread.
struct Finding : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace fuser::emulator

#define FUSER_EXPECT(condition, ...) \
  FUSER_REQUIRE(::fuser::emulator::Finding, condition, __VA_ARGS__)
