// The C++ interface of libtorch_fuser.so. Loading the library registers fuser::run with PyTorch.
#pragma once

#include <cstdint>

namespace torch_fuser {

// While enabled, TorchScript graphs are fused when PyTorch optimizes them, on their second or third
// call. A graph stays as it was optimized. The setting holds for all threads, and none of
// PyTorch's own is changed.
void enable();
void disable();
bool isEnabled();

// How many fused kernels this process has launched.
std::int64_t launchCount();

}  // namespace torch_fuser
