// What TMA loads and wgmma computes. device/hopper_intrinsics.cuh describes both.
#pragma once

#include <array>
#include <utility>
#include <vector>

#include "codegen/device/emulator_calls.h"
#include "runtime/emulator/global_memory.h"
#include "runtime/emulator/shared_memory.h"

namespace fuser::emulator {

// In the emulator a tensor map holds a Matrix.
constexpr int kTensorMapSlots = 16;
constexpr int kBoxBytes = kBoxSide * kBoxSide * 2;

// As it lies in shared memory.
std::array<uint8_t, kBoxBytes> fetchBox(const Matrix& matrix, int x, int y, GlobalMemory& global);

// One thread's wgmmas. While any is in flight, its sums in the thread's registers are NaN.
class WgmmaQueue {
 public:
  using Pieces = std::vector<const void*>;  // of kSwizzleBytes

  bool isIdle() const { return groups_.empty() && open_.empty(); }
  void fence() { isFenced_ = true; }
  // `thread` counts within the warpgroup. Returns what it reads.
  Pieces start(const EmulatorCalls::Wgmma& wgmma, int thread, SharedMemory& shared);
  void commit() { groups_.push_back(std::exchange(open_, {})); }
  // Ends all but the latest `pending` groups. Returns what they have read, and no other still does.
  Pieces wait(int pending);

 private:
  static constexpr int kSums = 128;

  bool isFenced_ = false;
  float* registers_ = nullptr;
  std::vector<float> sums_;
  Pieces open_;
  std::vector<Pieces> groups_;
};

}  // namespace fuser::emulator
