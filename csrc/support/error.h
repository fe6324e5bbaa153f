// The kinds of failure. Whose fault it is decides what the caller of the compiler does.
#pragma once

#include <stdexcept>

#include "support/text.h"

namespace fuser {

// The caller asked for something wrong: a malformed program, a schedule that is not valid.
struct UserError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Work that we leave to PyTorch. The interpreter runs it, and raises eager's error if there is one.
struct Unsupported : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The machine lacks something. The message says what was looked for and what to install.
struct SetupError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Not a failure: these ops cannot be one kernel, so the segmenter cuts them. explain shows why.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A scheduler's refusal of a fusion that only it can judge. No other is asked.
struct Veto : Refusal {
  using Refusal::Refusal;
};

// A fault of ours.
struct InternalError : std::logic_error {
  using std::logic_error::logic_error;
};

}  // namespace fuser

// Macros, so that the message is built only on failure.
#define FUSER_REQUIRE(Error, condition, ...)                  \
  do {                                                        \
    if (!(condition)) throw Error(::fuser::str(__VA_ARGS__)); \
  } while (false)
#define FUSER_CHECK(condition, ...) FUSER_REQUIRE(::fuser::UserError, condition, __VA_ARGS__)
#define FUSER_SUPPORTED(condition, ...) FUSER_REQUIRE(::fuser::Unsupported, condition, __VA_ARGS__)
#define FUSER_REFUSE_UNLESS(condition, ...) FUSER_REQUIRE(::fuser::Refusal, condition, __VA_ARGS__)
#define FUSER_VETO_UNLESS(condition, ...) FUSER_REQUIRE(::fuser::Veto, condition, __VA_ARGS__)
#define FUSER_ASSERT(condition, ...) \
  FUSER_REQUIRE(::fuser::InternalError, condition, __func__, ": ", __VA_ARGS__)
