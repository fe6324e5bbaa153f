// The functions of math.cuh. test_opinfo.py checks their values against PyTorch's.
#include "ir/math.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "kernel_runner.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {
namespace {

bool takes(const std::string& type, Math math) {
  const bool isFloat = type == "float" || type == "double";
  if (math >= Math::SharedDiv && math <= Math::FastTanh) return type == "float";
  if (math >= Math::Exp && math <= Math::NextAfter) return isFloat;
  if (math >= Math::And && math <= Math::ShiftRight) return !isFloat;
  return math != Math::Uniform;
}

// Calls every function, in every type that it takes, on each pair of the inputs.
KernelSource everyFunction(int inputs) {
  std::string calls;
  for (const std::string type : {"uint8_t", "int8_t", "int32_t", "int64_t", "float", "double"}) {
    calls += str("{ const ", type, " a = convert<", type, ">(x), b = convert<", type, ">(y);\n");
    for (const MathInfo& function : allMath()) {
      if (!takes(type, function.math)) continue;
      const char* operands[] = {"a", "a, b",
                                function.math == Math::Where ? "x < y, a, b" : "a, b, a"};
      const std::string call = str(function.name, "(", operands[function.arity - 1], ")");
      calls += str("static_assert(kSame<decltype(", call, "), ", function.predicate ? "bool" : type,
                   ">);\nnumbers += ", call, " == ", call, ";\n");
    }
    calls += "}\n";
  }
  return {
      .name = "every_function",
      .code = str("FUSER_KERNEL(", inputs, ", 1) every_function(const int64_t* in, int* out) {\n",
                  "const int64_t x = load(in + blockIdx.x), y = load(in + threadIdx.x);\n",
                  "int numbers = randomBelow(x, y, x, 3, 1.0f) < 1;\n", calls,
                  "store(out + blockIdx.x * ", inputs, " + threadIdx.x, numbers);\n}\n"),
      .threadsX = inputs};
}

TEST(Math, NoOperandTrapsOrLoopsForever) {
  const std::vector<int64_t> inputs = {0, 1, -1, 64, -128, INT32_MIN, INT64_MIN, INT64_MAX};
  std::vector<int> numbers(inputs.size() * inputs.size());
  Arguments().in(inputs).out(numbers).run(everyFunction(count(inputs)), count(inputs));
  // Each thread counts the results that are not NaN, which include those of all the integers.
  for (const int found : numbers) EXPECT_GT(found, 100);
}

TEST(Math, ASharedDivisorGivesTheCorrectlyRoundedQuotient) {
  using Limits = std::numeric_limits<float>;
  std::vector<float> numbers = {0,
                                1,
                                3,
                                0x1.fffffep0,
                                0x1p126,
                                Limits::max(),
                                Limits::min(),
                                Limits::denorm_min(),
                                Limits::infinity(),
                                Limits::quiet_NaN()};
  for (const float number : std::vector(numbers)) numbers.push_back(-number);
  for (uint32_t bits = 1; numbers.size() < 512;) {
    bits = bits * 1664525 + 1013904223;
    numbers.push_back(std::bit_cast<float>(bits));
  }
  std::vector<float> quotients(numbers.size() * numbers.size());
  const KernelSource kernel = {.name = "k",
                               .code = R"(
    FUSER_KERNEL(512, 1) k(const float* in, float* out) {
      store(out + blockIdx.x * 512 + threadIdx.x,
            divideByShared(load(in + blockIdx.x), load(in + threadIdx.x)));
    })",
                               .threadsX = 512};
  Arguments().in(numbers).out(quotients).run(kernel, 512);
  for (int i = 0; i < count(quotients); ++i) {
    const float a = numbers[i / 512];
    const float b = numbers[i % 512];
    const float wanted = a / b;
    ASSERT_EQ(std::isnan(quotients[i]), std::isnan(wanted)) << a << " / " << b;
    if (std::isnan(wanted)) continue;
    const int64_t gap =
        int64_t{std::bit_cast<uint32_t>(quotients[i])} - std::bit_cast<uint32_t>(wanted);
    ASSERT_LE(std::abs(gap), a != 0 && std::abs(wanted) < 0x1p-100F ? 2 : 0) << a << " / " << b;
  }
}

TEST(Math, EveryFunctionCompilesForAGpu) {
  EXPECT_GT(compileOne(everyFunction(8), offlineTarget("sm_80"))->registers(), 0);
}

}  // namespace
}  // namespace fuser
