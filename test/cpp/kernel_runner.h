// Runs handwritten kernels, for the tests of the device headers and of the emulator.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "runtime/kernel.h"

namespace fuser {

inline std::shared_ptr<const Kernel> compileOne(const KernelSource& source,
                                                const Target& target = emulatorTarget()) {
  return compileKernels({&source, 1}, target)[0];
}

// Arguments().in(x).out(y).scalar(3).run(source, blocks)
class Arguments {
 public:
  template <class T>
  Arguments& in(const std::vector<T>& data, bool isSteady = false) {
    return buffer({data.data(), data.size() * sizeof(T), false, isSteady});
  }

  template <class T>
  Arguments& out(std::vector<T>& data) {
    return buffer({data.data(), data.size() * sizeof(T), true});
  }

  template <class T>
  Arguments& scalar(T value) {
    std::memcpy(&slots_.emplace_back(0), &value, sizeof(T));
    return *this;
  }

  // Tensor maps come after all other arguments.
  Arguments& matrix(const std::vector<uint16_t>& data, int64_t lines, int64_t length) {
    regions_.push_back({data.data(), data.size() * 2});
    matrices_.push_back({data.data(), lines, length, 2 * length});
    return *this;
  }

  void run(const KernelSource& source, int64_t blocksX = 1, int64_t blocksY = 1) const {
    compileOne(source)->launch({.blocksX = blocksX,
                                .blocksY = blocksY,
                                .arguments = slots_,
                                .regions = regions_,
                                .matrices = matrices_});
  }

 private:
  Arguments& buffer(MemoryRegion region) {
    regions_.push_back(region);
    return scalar(region.data);
  }

  std::vector<uint64_t> slots_;
  std::vector<MemoryRegion> regions_;
  std::vector<Matrix> matrices_;
};

}  // namespace fuser
