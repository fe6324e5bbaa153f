// The CUDA driver, opened when it is first needed.
#pragma once

#include <string>

#include "runtime/kernel.h"

namespace fuser {

// Throws SetupError if there is no driver or no such GPU, or if the GPU is too old.
Device describeGpu(int ordinal);

// A kernel in the primary context of a GPU, which is the context that PyTorch uses. It is never
// unloaded: a CUDA graph may hold it.
class GpuFunction {
 public:
  GpuFunction(const KernelSource& source, const std::string& cubin, int ordinal);
  void launch(const Launch& launch) const;

 private:
  std::string name_;
  unsigned threadsX_, threadsY_, clusterBlocks_, sharedBytes_;
  bool isDependent_;
  std::map<int, int> wideParameters_;
  void* context_ = nullptr;
  void* function_ = nullptr;
};

}  // namespace fuser
