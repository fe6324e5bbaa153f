// The programs that this process has seen, by their text.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "program/program.h"
#include "runtime/executable.h"
#include "torch/autograd/generalizer.h"
#include "torch/signature_cache.h"

namespace fuser {

struct Derivative;
class ListPlan;

struct CachedProgram {
  CachedProgram(std::string_view source, DType defaultDType);

  const std::string text;
  const std::shared_ptr<const Program> program;
  Executable executable;
  std::vector<std::string> devices;  // that its statements name
  bool scatters = false;
  SignatureCache<Derivative> derivatives;
  Generalizer generalizer;  // of their programs
  SignatureCache<const std::string> autocastTexts;
  SignatureCache<const ListPlan> listPlans;  // null where there can be none
  std::atomic<bool> hasWarned{false};
  std::atomic<bool> hasFailedToLaunch{false};
  std::atomic<bool> hasFailedOnList{false};
  uint64_t lastUse = 0;  // only the cache touches it, under its lock
};

// Parses the text unless it is known. Throws a UserError if it is malformed. When the cache is
// full, the programs that were used longest ago are dropped. Safe to call from several threads.
std::shared_ptr<CachedProgram> findProgram(std::string_view text, DType defaultDType);

}  // namespace fuser
