#include "runtime/emulator/tensor_cores.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "runtime/emulator/finding.h"
#include "support/containers.h"

namespace fuser::emulator {
namespace {

constexpr int kLineBytes = 2 * kBoxSide;
constexpr int kDepth = 16;  // of one wgmma

int64_t swizzled(int64_t address) { return address ^ (address / kLineBytes % 8 * 16); }

float decode(uint32_t bits, bool isHalf) {
  if (!isHalf) return std::bit_cast<float>(bits << 16);
  const uint32_t moved = (bits & 0x8000U) << 16 | (bits & 0x7fffU) << 13;
  const bool isFinite = (bits & 0x7c00U) != 0x7c00U;
  return isFinite ? std::bit_cast<float>(moved) * 0x1p112F
                  : std::bit_cast<float>(moved | 0x7f800000U);
}

// Reads an operand as its descriptor says. The PTX manual calls the two layouts K-major and
// MN-major, and the two distances the leading and the stride dimension's byte offset.
class Operand {
 public:
  Operand(const EmulatorCalls::Wgmma& wgmma, int position, SharedMemory& shared,
          WgmmaQueue::Pieces& pieces)
      : descriptor_(wgmma.descriptors[position]),
        isAlongK_(wgmma.isAlongK[position]),
        isHalf_(wgmma.isHalf),
        shared_(shared),
        pieces_(pieces) {
    FUSER_EXPECT(descriptor_ >> 46 == 1U << 16 && (descriptor_ & 0xc000c000U) == 0,
                 "gives wgmma a descriptor of another swizzle than 128 bytes, or with stray bits");
  }

  std::array<float, kDepth> row(int64_t number) const {
    std::array<float, kDepth> values{};
    for (int64_t k = 0; k < kDepth; ++k) {
      const int64_t line = isAlongK_ ? number : k;
      const int64_t inLine =
          isAlongK_ ? 2 * k : number / kBoxSide * field(16) + number % kBoxSide * 2;
      const int64_t address =
          swizzled(field(0) + line / 8 * field(32) + line % 8 * kLineBytes + inLine);
      std::array<uint8_t, 2> bytes{};
      shared_.readBox(bytes, SharedMemory::dynamicArray() + address);
      values[k] = decode(std::bit_cast<uint16_t>(bytes), isHalf_);
      if (k % 8 == 0)
        appendUnique(pieces_, SharedMemory::dynamicArray() + (address - address % kSwizzleBytes));
    }
    return values;
  }

 private:
  int64_t field(int firstBit) const {
    return static_cast<int64_t>(descriptor_ >> firstBit & 0x3fffU) * 16;
  }

  uint64_t descriptor_;
  bool isAlongK_;
  bool isHalf_;
  SharedMemory& shared_;
  WgmmaQueue::Pieces& pieces_;
};

}  // namespace

std::array<uint8_t, kBoxBytes> fetchBox(const Matrix& matrix, int x, int y, GlobalMemory& global) {
  FUSER_EXPECT(reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 && matrix.strideBytes % 16 == 0 &&
                   matrix.length > 0 && matrix.lines > 0 && matrix.strideBytes >= 2 * matrix.length,
               "has a tensor map that the driver would refuse");
  FUSER_EXPECT(x % 8 == 0,
               "loads a box that is misaligned: it must start at a multiple of 16 bytes");
  std::array<uint8_t, kBoxBytes> box{};
  for (int64_t i = 0; i < kBoxBytes / 2; ++i) {
    const int64_t line = y + i / kBoxSide;
    const int64_t element = x + i % kBoxSide;
    if (line < 0 || line >= matrix.lines || element < 0 || element >= matrix.length) continue;
    const char* from =
        static_cast<const char*>(matrix.data) + line * matrix.strideBytes + 2 * element;
    global.checkRead(from, 2, 2, /*isEarly=*/false);
    std::memcpy(&box[swizzled(2 * i)], from, 2);
  }
  return box;
}

WgmmaQueue::Pieces WgmmaQueue::start(const EmulatorCalls::Wgmma& wgmma, int thread,
                                     SharedMemory& shared) {
  FUSER_EXPECT(isFenced_, "starts a wgmma with no fence after the last use of its sums");
  if (isIdle()) sums_.assign(wgmma.sums, wgmma.sums + kSums);
  registers_ = wgmma.sums;
  std::fill_n(registers_, kSums, NAN);

  Pieces pieces;
  const Operand a(wgmma, 0, shared, pieces);
  const Operand b(wgmma, 1, shared, pieces);
  const int upper = thread / kWarpSize * 16 + thread % kWarpSize / 4;
  const std::array rows = {a.row(upper), a.row(upper + 8)};
  for (int i = 0; i < kSums / 2; ++i) {
    const std::array<float, kDepth> column = b.row(i / 2 * 8 + thread % 4 * 2 + i % 2);
    for (const int row : {0, 1}) {
      float& sum = sums_[i / 2 * 4 + row * 2 + i % 2];
      if (!wgmma.adds) sum = 0;
      for (int k = 0; k < kDepth; ++k) sum += rows[row][k] * column[k];
    }
  }
  appendAll(open_, pieces);
  return pieces;
}

WgmmaQueue::Pieces WgmmaQueue::wait(int pending) {
  Pieces read;
  for (; count(groups_) > pending; groups_.erase(groups_.begin())) appendAll(read, groups_.front());
  std::erase_if(read, [&](const void* piece) {
    const auto reads = [&](const Pieces& group) { return contains(group, piece); };
    return reads(open_) || std::ranges::any_of(groups_, reads);
  });
  if (isIdle() && registers_ != nullptr) {
    std::ranges::copy(sums_, std::exchange(registers_, nullptr));
    isFenced_ = false;
  }
  return read;
}

}  // namespace fuser::emulator
