// The tests get a kernel cache of their own, unless TORCH_FUSER_CACHE_DIR names one.
#include <gtest/gtest.h>

#include <cstdlib>
#include <optional>

#include "runtime/system.h"
#include "support/options.h"

namespace fuser {
namespace {

class TemporaryCache : public testing::Environment {
  void SetUp() override {
    if (!environment("TORCH_FUSER_CACHE_DIR").empty()) return;
    setenv("TORCH_FUSER_CACHE_DIR", folder_.emplace().path().c_str(), 1);
  }

  void TearDown() override {
    if (folder_) unsetenv("TORCH_FUSER_CACHE_DIR");
    folder_.reset();
  }

  std::optional<TemporaryFolder> folder_;
};

[[maybe_unused]] const auto* const kCache = testing::AddGlobalTestEnvironment(new TemporaryCache);

}  // namespace
}  // namespace fuser
