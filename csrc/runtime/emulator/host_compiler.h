// The C++ compiler that builds kernels for the emulator.
#pragma once

#include <string>

#include "runtime/kernel.h"

namespace fuser::emulator {

// Each throws SetupError if there is no compiler. It is $CXX, or else g++, clang++ or c++.
std::string hostCompilerPath();
// The compiler and its options, for the cache's keys.
std::string describeHostCompiler();
// The bytes of a shared library that exports the kernel's EmulatedEntry.
std::string compileForHost(const KernelSource& source);

}  // namespace fuser::emulator
