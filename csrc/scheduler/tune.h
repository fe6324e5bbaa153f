#pragma once
#include <cstdint>
#include <cstdlib>
#include <string>
namespace fuser {
inline int64_t tune(const std::string& name, int64_t fallback) {
  const char* text = std::getenv(("TUNE_" + name).c_str());
  return text != nullptr ? std::atoll(text) : fallback;
}
}  // namespace fuser
