// Builds a program one statement at a time, and knows the dtype and sizes of each value.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "program/program.h"

namespace fuser {

struct SizedType {
  DType dtype = DType::Float;
  std::vector<int64_t> sizes;
  bool operator==(const SizedType&) const = default;
};

class ProgramBuilder {
 public:
  explicit ProgramBuilder(DType defaultDType);
  ~ProgramBuilder();

  int addInput(const SizedType& type);
  // Returns a value for each result, or kUnused for one that is None. The op's own translation
  // finds their types, so this throws Unsupported for a call that kernels cannot take.
  std::vector<int> add(const OpDefinition& op, std::vector<Operand> operands);
  SizedType typeOf(int value) const;

  Program program;

 private:
  struct Translated;
  std::unique_ptr<Translated> translated_;
};

}  // namespace fuser
