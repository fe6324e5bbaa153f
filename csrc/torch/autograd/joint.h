// A program and its backward as one program, for inputs of certain dtypes and sizes.
#pragma once

#include <stdexcept>
#include <vector>

#include "torch/autograd/program_builder.h"

namespace fuser {

// What a derivative depends on, besides the program.
struct GradientRequest {
  std::vector<SizedType> inputs;
  std::vector<Number> scalars;
  std::vector<bool> wanted;       // by input
  std::vector<bool> hasGradient;  // by result
  bool createsGraph = false;      // autograd then uses formulas that can be differentiated again
};

struct Joint {
  static constexpr int kNone = -1;

  Program program;  // it has neither scalars nor outputs
  std::vector<SizedType> types;
  int forwardStatements = 0;
  // These hold values, or kNone.
  std::vector<int> inputs;
  std::vector<int> results;
  std::vector<int> resultGradients;  // kNone if no wanted input gets a gradient from the result
  std::vector<int> inputGradients;
};

// Kernels cannot compute a statement's derivative, as that of a gather, which scatters.
struct NoDerivative : std::runtime_error {
  NoDerivative(int position, const std::string& reason)
      : runtime_error(reason), statement(position) {}
  int statement;  // or Joint::kNone, if no single one is to blame
};

// Interprets the program under autograd, runs its backward, and records both. So the formulas are
// eager's, down to their ties and their values at a kink. Nothing is computed. Throws NoDerivative.
Joint recordJoint(const Program& program, const GradientRequest& request);

}  // namespace fuser
