// Lets the programs that were recorded for different sizes share their kernels.
//
// A recording has sizes as literals, so each new size would be a new program to compile. A literal
// that differs from the first recording's becomes a scalar instead:
//
//   rows of 64    %3 = aten.div.Scalar(%2, 64)
//   rows of 96    %3 = aten.div.Scalar(%2, %n)    with %n = 96, and so for all later sizes
#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "torch/autograd/program_builder.h"

namespace fuser {

class Generalizer {
 public:
  // Changes the program, which has no scalars yet, and returns those to call it with. `types` are
  // those of its tensors. Safe to call from several threads.
  std::vector<Number> generalize(Program& program, const std::vector<SizedType>& types);

 private:
  // Of the sizes of a program's tensors, and then of its literals.
  struct History {
    std::vector<int64_t> first;
    std::vector<bool> hasChanged;
  };

  std::vector<bool> findChanged(const std::string& form, const std::vector<int64_t>& numbers);

  std::mutex mutex_;
  std::map<std::string, History> histories_;  // by the program without its literals
};

}  // namespace fuser
