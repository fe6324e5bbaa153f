// The emulator's TMA and wgmma, on one warpgroup's product of 64 x 64 and 64 x 256.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "kernel_runner.h"
#include "support/error.h"

namespace fuser {
namespace {

using testing::HasSubstr;

constexpr const char* kProbe = R"(
FUSER_KERNEL(128, 0) probe(float* out, int broken, FUSER_IN_PLACE TensorMap map) {
  char* boxes = alignedShared();
  uint64_t* full = reinterpret_cast<uint64_t*>(boxes + 4 * 8192);
  const uint32_t t = threadIdx.x;
  if (t == 0) {
    mbarrierInit(full);
    mbarrierExpect(full, 4 * 8192 + (broken == 1));
    for (int i = 0; i < 4; ++i) loadBox<false>(boxes + i * 8192, map, broken == 2, 64 * i, full);
  }
  syncThreads();
  if (broken != 3) mbarrierWait(full, 0);
  float sums[128];
  if (broken != 4) wgmmaFence();
  for (int part = 0; part < 4; ++part) {
    const uint64_t lines = uint64_t{1} << (broken == 5 ? 63 : 62) | uint64_t{64} << 32 | 2 * part;
    wgmma<false, true, true>(sums, lines, lines, part > 0);
  }
  wgmmaCommit();
  if (broken == 6 && t == 0) loadBox<false>(boxes, map, 0, 0, full);
  if (broken != 7 && broken != 8) wgmmaWait(sums);
  for (int i = 0; i < 128; ++i) {
    const uint32_t row = t / 32 * 16 + t % 32 / 4 + i % 4 / 2 * 8;
    store(out + row * 256 + i / 4 * 8 + t % 4 * 2 + i % 2, sums[i]);
  }
  if (broken == 7) wgmmaWait(sums);
})";

class EmulatedHopper : public testing::Test {
 protected:
  // Both fall short of the boxes, whose rest TMA fills with zeros.
  static constexpr int kLines = 200;
  static constexpr int kLength = 56;

  static float element(int line, int k) {
    return line < kLines ? static_cast<float>((7 * line + k * k) % 13 - 6) : 0;
  }

  // Empty if there is none.
  std::string finding(int broken) {
    std::vector<uint16_t> matrix(size_t{kLines} * kLength);
    for (int i = 0; i < kLines * kLength; ++i)
      matrix[i] = std::bit_cast<uint32_t>(element(i / kLength, i % kLength)) >> 16;
    try {
      Arguments().out(out).scalar(broken).matrix(matrix, kLines, kLength).run(source);
    } catch (const InternalError& error) {
      return error.what();
    }
    return "";
  }

  KernelSource source{.name = "probe",
                      .code = kProbe,
                      .threadsX = 128,
                      .sharedBytes = 4 * 8192 + 8,
                      .architectureSuffix = "a"};
  std::vector<float> out = std::vector<float>(size_t{64} * 256);
};

TEST_F(EmulatedHopper, MultipliesWhatTmaHasLoaded) {
  ASSERT_EQ(finding(0), "");
  for (int i = 0; i < 64 * 256; ++i) {
    float expected = 0;
    for (int k = 0; k < kLength; ++k) expected += element(i / 256, k) * element(i % 256, k);
    ASSERT_EQ(out[i], expected) << "at " << i;
  }
}

TEST_F(EmulatedHopper, FindsFaultsOfTma) {
  EXPECT_THAT(finding(1), HasSubstr("waits at an mbarrier"));
  EXPECT_THAT(finding(2), HasSubstr("must start at a multiple of 16 bytes"));
  EXPECT_THAT(finding(3), HasSubstr("before waiting for its mbarrier"));
  EXPECT_THAT(finding(6), HasSubstr("in a race with a wgmma"));
}

TEST_F(EmulatedHopper, FindsFaultsOfWgmma) {
  EXPECT_THAT(finding(4), HasSubstr("no fence"));
  EXPECT_THAT(finding(5), HasSubstr("another swizzle"));
  EXPECT_THAT(finding(8), HasSubstr("ends without waiting for its wgmmas"));
  ASSERT_EQ(finding(7), "");
  EXPECT_TRUE(std::isnan(out[0]));
}

}  // namespace
}  // namespace fuser
