// The environment variables, and the counters behind torch_fuser.stats().
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace fuser {

// The variable's value, or nothing if it is not set.
std::string_view environment(const char* variable);

// Each reads its variable anew, so a process may change them as it runs.
bool emulationEnabled();  // TORCH_FUSER_EMULATE
bool strictEnabled();     // TORCH_FUSER_STRICT

// Whether TORCH_FUSER_DEBUG names the stage. The stages are program, ir, segments, schedule, ids,
// cuda and launch, and validate, which prints nothing but checks every ID graph.
bool debugEnabled(std::string_view stage);
// Prints `text()` to standard error if it does.
void debugPrint(std::string_view stage, const std::function<std::string()>& text);

// To standard error, for a fault of the set-up that no result depends on.
void printWarning(const std::string& message);
// The same, unless this message has been printed before.
void printWarningOnce(const std::string& message);

// False if TORCH_FUSER_DISABLE names the optimization, which exists to measure and to bisect.
bool optimizationEnabled(std::string_view name);

struct Stats {
  std::atomic<int64_t> launches{0};
  std::atomic<int64_t> compiles{0};
  std::atomic<int64_t> diskHits{0};
  std::atomic<int64_t> fallbacks{0};
  std::atomic<int64_t> declined{0};
};
Stats& stats();

}  // namespace fuser
