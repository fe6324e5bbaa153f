// Compiled kernels with their buffers and launch sizes, still in terms of symbols.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "runtime/signature.h"
#include "scheduler/scheduler.h"

namespace fuser {

struct PlannedKernel {
  KernelSource source;
  std::shared_ptr<const Kernel> kernel;
  std::vector<int> buffers;             // the plan's, in the order of the parameters
  std::vector<bool> writes;             // for each of those
  std::vector<Expr> sizes;              // the parameters that follow
  std::vector<int> arguments;           // and the last ones
  std::vector<std::string> parameters;  // their declarations
  std::vector<MatmulOperand> matrices;  // after those, as tensor maps
  Expr blocksX;
  Expr blocksY;

  std::string scheduler;
  std::vector<int> statements;
  std::vector<std::string> cuts;
  Expr bytesMoved;
};

struct Plan {
  Sizes sizes;
  std::vector<Buffer> buffers;
  std::vector<ArgumentSource> arguments;
  std::vector<PlannedKernel> kernels;
  // For a result's buffer, an input's that it may overwrite if the caller donates that input.
  std::map<int, int> reusable;
};

// The statements that a scheduled fusion computes.
std::vector<int> statementsOf(const Fusion& fusion);
// After the user's ops, so that a profile can be read: fuser_pow_mean_rsqrt_mul.
std::string kernelName(const Program& program, const std::vector<int>& statements);

// Lowers and prints a scheduled fusion. It is not compiled yet.
PlannedKernel planKernel(const ScheduledKernel& scheduled, const std::string& name,
                         const Device& device);

// One launch of parts that were printed as device functions. They have one size of block.
PlannedKernel joinParts(const std::vector<PlannedKernel>& parts, const std::string& name,
                        int minimumBlocks);

// A large matmul's kernel. Its epilogue was printed as a device function for one warp.
PlannedKernel wrapInMainloop(PlannedKernel epilogue, const Mainloop& mainloop,
                             const std::string& name);

// From a fusion as it was translated to CUDA source: fills in the plan's buffers and kernels, and
// returns the schedule of each kernel.
ScheduledKernels planKernels(Fusion& fusion, const Program& program, const Device& device,
                             Plan& plan);

// The whole compiler: planKernels, and then NVRTC or the emulator's compiler.
void compile(Fusion& fusion, const Program& program, const Target& target, Plan& plan);

// The plan with these values for its symbols.
std::shared_ptr<const BoundPlan> bindPlan(std::shared_ptr<const Plan> plan,
                                          const std::vector<int64_t>& values);

}  // namespace fuser
