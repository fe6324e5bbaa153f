#include "torch/program_cache.h"

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "program/op_table.h"
#include "support/containers.h"
#include "support/options.h"

namespace fuser {
namespace {

constexpr size_t kMostPrograms = 4096;

std::shared_ptr<const Program> parse(std::string_view text, DType defaultDType) {
  auto program = std::make_shared<Program>(parseProgram(text));
  program->defaultDType = defaultDType;
  debugPrint("program", [&] { return toString(*program); });
  return program;
}

class ProgramCache {
 public:
  std::shared_ptr<CachedProgram> find(std::string_view text, DType defaultDType) {
    {
      const std::lock_guard lock(mutex_);
      const auto found = programs_.find({text, defaultDType});
      if (found != programs_.end()) return used(found->second);
    }
    const auto parsed = std::make_shared<CachedProgram>(text, defaultDType);
    const std::lock_guard lock(mutex_);
    if (programs_.size() >= kMostPrograms) dropOlderHalf();
    return used(programs_.try_emplace({parsed->text, defaultDType}, parsed).first->second);
  }

 private:
  using Key = std::pair<std::string_view, DType>;  // the text belongs to the entry
  struct Hash {
    size_t operator()(const Key& key) const { return std::hash<std::string_view>()(key.first); }
  };

  const std::shared_ptr<CachedProgram>& used(const std::shared_ptr<CachedProgram>& entry) {
    entry->lastUse = ++clock_;
    return entry;
  }

  void dropOlderHalf() {
    std::vector<uint64_t> uses;
    for (const auto& entry : programs_) uses.push_back(entry.second->lastUse);
    const auto middle = uses.begin() + count(uses) / 2;
    std::ranges::nth_element(uses, middle);
    std::erase_if(programs_, [&](const auto& entry) { return entry.second->lastUse < *middle; });
  }

  std::mutex mutex_;
  std::unordered_map<Key, std::shared_ptr<CachedProgram>, Hash> programs_;
  uint64_t clock_ = 0;
};

}  // namespace

CachedProgram::CachedProgram(std::string_view source, DType defaultDType)
    : text(source), program(parse(text, defaultDType)), executable(program) {
  for (const Program::Statement& statement : program->statements) {
    scatters |= statement.op->family == "scatter";
    for (int i = 0; i < count(statement.operands); ++i) {
      const auto* name = statement.operands[i].as<std::string>();
      if (name && statement.op->parameters[i].name == "device") appendUnique(devices, *name);
    }
  }
}

std::shared_ptr<CachedProgram> findProgram(std::string_view text, DType defaultDType) {
  // Never destroyed: at exit, the driver that its kernels belong to may be gone.
  static auto* const cache = new ProgramCache;
  return cache->find(text, defaultDType);
}

}  // namespace fuser
