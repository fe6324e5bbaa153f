// NVRTC, NVIDIA's compiler library, opened when it is first needed. It works without a GPU.
#pragma once

#include <string>

namespace fuser {

// Each function throws SetupError if NVRTC is missing.
struct NvrtcInfo {
  std::string path;
  int major = 0;
  int minor = 0;
};
NvrtcInfo nvrtcInfo();

// The options that compileCubin uses, as one line, without a suffix.
std::string nvrtcOptions(int architecture);

struct Cubin {
  std::string image;  // PTX for a GPU that is newer than NVRTC, and then the counts below are 0
  int registers = 0;
  int spillBytes = 0;  // stored to local memory by one thread
};

// `source` is a whole translation unit with the one kernel `name`. `suffix` is the "a" of sm_90a.
Cubin compileCubin(const std::string& name, const std::string& source, int architecture,
                   const std::string& suffix = "");

}  // namespace fuser
