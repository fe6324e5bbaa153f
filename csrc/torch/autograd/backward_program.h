// From a joint program to the program that backward runs. It computes again what it needs of
// forward.
//
// A call's tensors are numbered by position: its inputs, its results, and the results' gradients.
#pragma once

#include <vector>

#include "torch/autograd/joint.h"

namespace fuser {

struct BackwardProgram {
  // Where an input's gradient comes from. It has none if both are kNone.
  struct Gradient {
    int result = Joint::kNone;    // of this program
    int position = Joint::kNone;  // of a result's gradient, which is passed on as it is
  };

  Program program;
  std::vector<int> positions;  // of the program's tensors
  std::vector<SizedType> types;
  std::vector<Gradient> gradients;  // by input
};

// The positions of the inputs and results that forward must save.
std::vector<int> chooseSaved(const Joint& joint);

// `orders` has the order of each input's axes in memory, which its gradient gets too.
BackwardProgram extractBackward(const Joint& joint, const std::vector<int>& saved,
                                const std::vector<std::vector<int>>& orders);

}  // namespace fuser
