// A lowered kernel as CUDA source. The functions that it calls are in device/.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "lowering/kernel_ir.h"

namespace fuser {

// The parameters are the fusion's buffers, then `sizes`, then `arguments`.
struct PrintedKernel {
  std::string code;
  std::vector<Expr> sizes;
  std::vector<int> arguments;     // their positions in Sizes; each is a double, an int64 or a bool
  std::set<std::string> headers;  // the optional ones of device/ that the code needs
  std::vector<std::string> parameters;  // their declarations
};

PrintedKernel printKernel(const KernelIr& kernel, const std::string& name, int minimumBlocks);
// The same as a device function, for a kernel that chooses its arguments. It ignores the grid.
PrintedKernel printDeviceFunction(const KernelIr& kernel, const std::string& name);
// The same as a device function, which first takes the number of its block along x. An epilogue's
// block has 32 threads, so any warp can run it, and it also takes the sums of the next tile.
enum class RunBy : uint8_t { Block, Warp };
PrintedKernel printPart(const KernelIr& kernel, const std::string& name, RunBy runBy);
// Up to the first parameter.
std::string kernelHead(const std::string& name, int threads, int minimumBlocks);

}  // namespace fuser
