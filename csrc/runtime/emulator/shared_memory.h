// One block's shared memory, with a record of who last touched each byte.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace fuser::emulator {

constexpr int kSwizzleBytes = 1024;  // 8 lines of a box, after which its swizzle repeats

// Time is counted in epochs, which barriers separate. Two threads race if they touch a byte with no
// barrier of both between, and either writes, whichever the emulator happened to run first.
//
// The addresses that kernels get point at nothing: they only name an array and an offset. So every
// block sees the same ones, as on a GPU, and an overrun never lands in another array.
class SharedMemory {
 public:
  // `limit` is for the dynamic and the static arrays together.
  SharedMemory(int dynamicBytes, int limit);

  static bool owns(const void* address);
  static char* dynamicArray();
  // The number of the array is the same in all the blocks of a launch.
  static char* staticArray(int number);
  void addStaticArray(int bytes);

  // Forgets everything, to serve another block.
  void startBlock() { firstEpoch_ = barrierEpoch_ = ++epoch_; }
  void passBarrier() { barrierEpoch_ = ++epoch_; }
  void passWarpBarrier(int warp) { warpEpochs_.at(warp) = ++epoch_; }
  uint32_t startEpoch() { return ++epoch_; }
  uint32_t epoch() const { return epoch_; }
  // All that the block did before this one is over.
  uint32_t barrierEpoch() const { return barrierEpoch_; }

  // All of these throw a Finding for an access that is wrong.
  void read(int thread, void* value, const void* address, int bytes, int alignment);
  void write(int thread, void* address, const void* value, int bytes, int alignment);
  // An asynchronous write: nobody may touch the bytes between the two calls.
  void cpAsync(int thread, void* address, const void* value, int bytes);
  void finishCopy(int thread, void* address, int bytes);
  // A write by another block, which knows that the epochs before `settled` are over.
  void startDelivery(uint32_t settled, void* address, const void* value, int bytes);
  void finishDelivery(void* address, int bytes);
  // For TMA and wgmma, whose order Deliveries checks. No thread may touch such bytes itself.
  void writeBox(void* address, std::span<const uint8_t> values);
  void readBox(std::span<uint8_t> values, const void* address);

 private:
  static constexpr int16_t kSeveral = -1;  // readers
  static constexpr int16_t kPeer = -2;     // a writer that any thread may read after

  struct Byte {
    uint32_t writeEpoch = 0;
    uint32_t readEpoch = 0;
    int16_t writer = 0;
    int16_t reader = 0;
    bool inFlight = false;
    uint8_t value = 0;
  };

  Byte* find(const char* verb, const void* address, int bytes, int alignment);
  std::string describe(const char* verb, const void* address, int bytes) const;
  // Whether what `other` did in that epoch is over, as far as `thread` knows.
  bool isOver(uint32_t epoch, int other, int thread) const;
  bool isInFlight(const Byte& byte) const {
    return byte.inFlight && byte.writeEpoch >= firstEpoch_;
  }

  std::vector<std::vector<Byte>> arrays_;  // the dynamic one first
  int limit_;
  int staticBytes_ = 0;
  uint32_t epoch_ = 0;
  uint32_t firstEpoch_ = 0;
  uint32_t barrierEpoch_ = 0;
  std::array<uint32_t, 32> warpEpochs_{};
};

}  // namespace fuser::emulator
