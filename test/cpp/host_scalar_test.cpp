// A 0-dim tensor on the host is decoded by its dtype's row of the table.
#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>

#include "runtime/signature.h"

namespace fuser {
namespace {

template <class Stored>
Number read(DType dtype, Stored stored) {
  const TensorArgument tensor{.dtype = dtype, .data = &stored, .onHost = true};
  return ArgumentSource{.isTensor = true}.read({.tensors = {&tensor, 1}});
}

TEST(HostScalar, Integers) {
  EXPECT_EQ(read(DType::Bool, uint8_t{2}), Number(true));
  EXPECT_EQ(read(DType::UInt8, uint8_t{255}), Number(int64_t{255}));
  EXPECT_EQ(read(DType::Int8, int8_t{-128}), Number(int64_t{-128}));
  EXPECT_EQ(read(DType::Int16, int16_t{-2}), Number(int64_t{-2}));
  EXPECT_EQ(read(DType::Int32, INT32_MAX), Number(int64_t{INT32_MAX}));
  EXPECT_EQ(read(DType::Int64, INT64_MIN), Number(INT64_MIN));
}

TEST(HostScalar, Floats) {
  for (const double value : {0.0, 0.1, -DBL_MAX, DBL_MIN, DBL_TRUE_MIN, -HUGE_VAL})
    EXPECT_EQ(read(DType::Double, value), Number(value));
  for (const float value : {0.1F, -FLT_MAX, FLT_TRUE_MIN, HUGE_VALF})
    EXPECT_EQ(read(DType::Float, value), Number(double{value}));
  EXPECT_EQ(read(DType::Half, uint16_t{0x7bff}), Number(65504.0));
  EXPECT_EQ(read(DType::Half, uint16_t{0x8001}), Number(-0x1p-24));
  EXPECT_EQ(read(DType::Half, uint16_t{0x7c00}), Number(HUGE_VAL));
  EXPECT_EQ(read(DType::BFloat16, uint16_t{0xbfc0}), Number(-1.5));
  EXPECT_TRUE(std::signbit(toDouble(read(DType::Half, uint16_t{0x8000}))));
  EXPECT_TRUE(std::isnan(toDouble(read(DType::Half, uint16_t{0x7c01}))));
  EXPECT_TRUE(std::isnan(toDouble(read(DType::Double, std::nan("")))));
}

TEST(HostScalar, Float8) {
  EXPECT_EQ(read(DType::Float8E4M3, uint8_t{0xfe}), Number(-448.0));
  EXPECT_EQ(read(DType::Float8E4M3, uint8_t{0x78}), Number(256.0));
  EXPECT_EQ(read(DType::Float8E4M3, uint8_t{0x01}), Number(0x1p-9));
  EXPECT_EQ(read(DType::Float8E5M2, uint8_t{0x7c}), Number(HUGE_VAL));
  EXPECT_EQ(read(DType::Float8E8M0, uint8_t{0x00}), Number(0x1p-127));
  EXPECT_EQ(read(DType::Float8E8M0, uint8_t{0xfe}), Number(0x1p127));
  for (const DType dtype : {DType::Float8E4M3, DType::Float8E5M2, DType::Float8E8M0})
    EXPECT_TRUE(std::isnan(toDouble(read(dtype, uint8_t{0xff}))));
}

}  // namespace
}  // namespace fuser
