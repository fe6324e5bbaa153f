#include "support/options.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <span>
#include <vector>

#include "support/containers.h"
#include "support/error.h"
#include "support/text.h"

namespace fuser {
namespace {

constexpr std::array<std::string_view, 8> kStages = {"program", "ir",   "segments", "schedule",
                                                     "ids",     "cuda", "launch",   "validate"};

constexpr auto kOptimizations = std::to_array<std::string_view>(
    {"move_repeats", "ending_repeat", "merge_reductions", "merge_branches", "share_divisors",
     "tile_columns", "transposed_rows", "unroll_pairs", "channels_last", "lists",
     "dependent_launch", "shared_launches"});
constexpr std::array<std::string_view, 6> kSwitchValues = {"1", "true", "on", "0", "false", "off"};

void warnUnlessValid(const char* variable, std::string_view value,
                     std::span<const std::string_view> valid) {
  if (!contains(valid, value))
    printWarningOnce(str(variable, " has '", value, "', but its values are ", join(valid)));
}

bool isOn(const char* variable) {
  const std::string_view value = environment(variable);
  if (value.empty()) return false;
  warnUnlessValid(variable, value, kSwitchValues);
  return value != "0" && value != "false" && value != "off";
}

// "a, b" gives a and b.
std::vector<std::string_view> namesIn(std::string_view list) {
  std::vector<std::string_view> names;
  while (!list.empty()) {
    const size_t length = std::min(list.find_first_of(", "), list.size());
    if (length > 0) names.push_back(list.substr(0, length));
    list.remove_prefix(std::min(length + 1, list.size()));
  }
  return names;
}

bool lists(const char* variable, std::string_view name, std::span<const std::string_view> valid) {
  FUSER_ASSERT(contains(valid, name), variable, " cannot list ", name);
  const std::vector<std::string_view> names = namesIn(environment(variable));
  for (const std::string_view each : names) warnUnlessValid(variable, each, valid);
  return contains(names, name);
}

}  // namespace

std::string_view environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value == nullptr ? "" : value;
}

bool emulationEnabled() { return isOn("TORCH_FUSER_EMULATE"); }
bool strictEnabled() { return isOn("TORCH_FUSER_STRICT"); }

bool debugEnabled(std::string_view stage) { return lists("TORCH_FUSER_DEBUG", stage, kStages); }

void debugPrint(std::string_view stage, const std::function<std::string()>& text) {
  if (!debugEnabled(stage)) return;
  // One write, so that the output of several threads does not mix.
  std::string output = str("==== ", stage, " ====\n", text());
  if (!output.ends_with('\n')) output += '\n';
  std::fputs(output.c_str(), stderr);
}

void printWarning(const std::string& message) {
  std::fputs(str("torch_fuser: warning: ", message, "\n").c_str(), stderr);
}

void printWarningOnce(const std::string& message) {
  static std::mutex mutex;
  static auto* const printed = new std::set<std::string>;
  const std::lock_guard lock(mutex);
  if (printed->insert(message).second) printWarning(message);
}

bool optimizationEnabled(std::string_view name) {
  return !lists("TORCH_FUSER_DISABLE", name, kOptimizations);
}

Stats& stats() {
  static Stats counters;
  return counters;
}

}  // namespace fuser
