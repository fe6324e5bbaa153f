// What compileKernels needs from each kind of target.
#pragma once

#include <memory>
#include <string>

#include "runtime/kernel.h"

namespace fuser {

struct Backend {
  // Everything but the source that decides the binary: prelude, compiler, options, architecture.
  std::string (*describe)(const Target& target);
  std::string (*compile)(const KernelSource& source, const Target& target);
  std::shared_ptr<const Kernel> (*load)(const KernelSource& source, const std::string& binary,
                                        const Target& target);
};

extern const Backend kGpuBackend;  // for offline targets too
extern const Backend kEmulatorBackend;

// Whether the grid has any block. Throws if a GPU could not launch it.
bool checkGrid(const Launch& launch, int clusterBlocks);

}  // namespace fuser
