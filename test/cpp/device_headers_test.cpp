// Conversions, vector accesses, random numbers and reducers, in the emulator and through NVRTC.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "kernel_runner.h"
#include "support/text.h"

namespace fuser {
namespace {

using testing::ElementsAre;

constexpr float kInf = INFINITY;

KernelSource oneThread(const std::string& parameters, const std::string& body,
                       const std::string& helpers = "") {
  return {.name = "k",
          .code = str(helpers, "\nFUSER_KERNEL(1, 0) k(", parameters, ") {\n", body, "\n}"),
          .sharedBytes = 256};
}

// Rounds by the definition: to the nearest multiple of the format's spacing, ties to even.
float roundedByDefinition(float x, int digits, int leastExponent, float greatest) {
  if (!std::isfinite(x) || x == 0) return x;
  const double spacing = std::ldexp(1.0, std::max(std::ilogb(x), leastExponent) - digits + 1);
  const double rounded = std::nearbyint(x / spacing) * spacing;
  return std::abs(rounded) > greatest ? std::copysign(kInf, x) : static_cast<float>(rounded);
}

TEST(DeviceHeaders, NarrowFloatsRoundToNearestEven) {
  std::vector<float> in;
  for (uint32_t high = 0; high < (1U << 20); high += 7) {  // many are ties
    for (const uint32_t low : {0U, 1U, 0xfffU})
      in.push_back(std::bit_cast<float>(high << 12 | low));
  }
  in.insert(in.end(), {65519.996F, 65520, 0x1p-25F, kInf, -kInf, -0.0F, FLT_MAX});
  std::vector<float> halves(in.size()), bfloats(in.size());
  Arguments().in(in).out(halves).out(bfloats).scalar(in.size()).run(
      oneThread("const float* in, float* halves, float* bfloats, int64_t n", R"(
        for (int i = 0; i < n; ++i) {
          store(halves + i, roundTo<Half>(load(in + i)));
          store(bfloats + i, roundTo<BFloat16>(load(in + i)));
        })"));
  const auto same = [](float a, float b) {
    return std::isnan(a) ? std::isnan(b) : std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b);
  };
  for (size_t i = 0; i < in.size(); ++i) {
    ASSERT_PRED2(same, halves[i], roundedByDefinition(in[i], 11, -14, 65504)) << in[i];
    ASSERT_PRED2(same, bfloats[i], roundedByDefinition(in[i], 8, -126, 0x1.fep127F)) << in[i];
  }
}

// test_float8.py checks the one that the installed PyTorch has, on every input.
TEST(DeviceHeaders, E4M3OverflowsToNanOrSaturates) {
  const std::vector<float> in = {464, 465, -kInf, -NAN};
  std::vector<uint8_t> toNan(in.size()), saturated(in.size());
  Arguments().in(in).out(toNan).out(saturated).run(
      oneThread("const float* in, Float8E4M3* toNan, SaturatingFloat8E4M3* saturated", R"(
        for (int i = 0; i < 4; ++i) {
          store(toNan + i, load(in + i));
          store(saturated + i, load(in + i));
        })"));
  EXPECT_THAT(toNan, ElementsAre(0x7e, 0x7f, 0xff, 0xff));
  EXPECT_THAT(saturated, ElementsAre(0x7e, 0x7e, 0xfe, 0xff));
}

// Sends 64 bytes through each way of moving them, and counts the elements that come back changed.
KernelSource roundTrips() {
  return oneThread("char* memory, int* wrong", R"(
    const int tuples = tupleTrip<MomentsOf<float>>(memory, {1, 2, 3}) +
                       tupleTrip<MaxSumOf<double>>(memory, {1, 2}) +
                       tupleTrip<IndexedOf<int8_t>>(memory, {1, 2});
    store(wrong, tuples + trip<bool, 2>(memory) + trip<int8_t, 1>(memory) +
                 trip<uint8_t, 64>(memory) + trip<int16_t, 2>(memory) + trip<Half, 1>(memory) +
                 trip<Half, 4>(memory) + trip<BFloat16, 8>(memory) + trip<float, 8>(memory) +
                 trip<int64_t, 1>(memory) + trip<double, 4>(memory));)",
                   R"(
    static_assert(sizeof(MomentsOf<double>) == 24 && sizeof(MaxSumOf<float>) == 8 &&
                  sizeof(IndexedOf<bool>) == 16);
    template <class S, int W>
    FUSER_DEVICE int trip(char* memory) {
      constexpr int N = 64 / sizeof(S);
      S* global = reinterpret_cast<S*>(memory);
      S* shared = sharedMemory<S>(64);
      Value<S> values[N];
      for (int i = 0; i < N; ++i) values[i] = static_cast<Value<S>>(i % 2 * i * 7 % 50 - i % 3 * 9);
      for (int i = 0; i < N; i += W) storeVector<W>(global + i, values + i);
      copyAsync<N>(shared, global);
      cpAsyncWait();
      Packed<S, N> packed;
      for (int i = 0; i < N; i += W) loadVector<W>(packed, i, shared + i);
      keepPacked(packed);
      packed.set(1, values[1] = 0);
      for (int i = 0; i < N; i += W) copyVector<W>(global + i, packed, i);
      store(global + 2, values[2] = 1);
      int wrong = packed[N - 1] != values[N - 1];
      for (int i = 0; i < N; ++i) wrong += load(global + i) != values[i];
      return wrong;
    }
    template <class S>
    FUSER_DEVICE int tupleTrip(char* memory, S value) {
      S* global = reinterpret_cast<S*>(memory);
      store(global + 1, value);
      Packed<S, 2> packed;
      loadVector<1>(packed, 1, global + 1);
      value = packed[1];
      storeVector<1>(global + 2, &value);
      return load(global + 2).field0 != 1 || load(global + 2).field1 != 2;
    })");
}

TEST(DeviceHeaders, EveryTypeSurvivesEveryKindOfAccess) {
  std::vector<char> memory(64);
  std::vector<int> wrong = {-1};
  Arguments().out(memory).out(wrong).run(roundTrips());
  EXPECT_EQ(wrong[0], 0);
}

KernelSource scalars() {
  return oneThread("int64_t* out, int64_t seed", R"(
    const RandomBits zero = philox(0, 0, 0);
    const RandomBits pi = philox(seed, 0x0370734413198a2e, 0x85a308d3243f6a88);
    const int64_t values[] = {
        zero.a, zero.d, pi.a, pi.b, pi.c, pi.d, static_cast<int64_t>(uniform(pi, 1) * 0x1p24f),
        floorDiv(-7, 2), floorMod(-7, int64_t{4}), floorDiv(8, 4), indexMax(-1, 0),
        least<int8_t>(), greatest<int16_t>(), greatest<uint8_t>(), least<bool>(), greatest<bool>(),
        checkIndex(seed, 4, seed == 0)};
    for (int i = 0; i < 17; ++i) store(out + i, values[i]);)");
}

TEST(DeviceHeaders, PhiloxGivesThePublishedAnswersAndIndicesRoundDown) {
  std::vector<int64_t> out(17);
  Arguments().out(out).scalar(int64_t{0x299f31d0a4093822}).run(scalars());
  EXPECT_THAT(out, ElementsAre(0x6627e8d5, 0x9b00dbd8, 0xd16cfe09, 0x94fdcceb, 0x5001e420,
                               0x24126ea1, 0x94fdcc, -4, 1, 2, 0, -128, 32767, 255, 0, 1, 0));
}

// Reduces four elements in three ways: one by one, as an array, and by merging in reverse.
KernelSource reducers(const std::string& type) {
  return oneThread("const float* in, double* out", R"(
    T x[4];
    for (int i = 0; i < 4; ++i) x[i] = load(in + i);
    for (int way = 0; way < 3; ++way) {
      const auto moments = reduce<Welford, MomentsOf<T>>(way, x);
      const auto maxSum = reduce<LogSumExp, MaxSumOf<T>>(way, x);
      const auto argMax = reduce<ArgMax, IndexedOf<T>, int64_t>(way, x);
      const auto argMin = reduce<ArgMin, IndexedOf<T>, int64_t>(way, x);
      T minimum = Min::identity<T>();
      for (int i = 0; i < 4; ++i) Min::add(minimum, x[i]);
      const double fields[] = {moments.field0, moments.field1, moments.field2, maxSum.field0,
                               maxSum.field1, 1.0 * argMax.field1, 1.0 * argMin.field1, minimum};
      storeVector<8>(out + 8 * way, fields);
    })",
                   "using T = " + type + R"(;
    template <class R, class State, class... Position>
    FUSER_DEVICE State reduce(int way, const T (&x)[4]) {
      State state = R::template identity<State>();
      R::add(state, R::template identity<State>());
      if (way == 1) R::add(state, x, Position(0)...);
      for (int i = 0; i < 4; ++i) {
        if (way == 0) R::add(state, x[i], Position(i)...);
        State part = R::template identity<State>();
        if (way == 2) R::add(part, x[3 - i], Position(3 - i)...);
        R::add(state, part);
      }
      return state;
    })");
}

// Mean, squared deviations and count; maximum and sum; argmax, argmin and minimum.
void expectFields(const std::vector<float>& row, size_t firstField,
                  const std::vector<double>& expected, const std::string& type = "float") {
  std::vector<double> out(24);
  Arguments().in(row).out(out).run(reducers(type));
  for (size_t way = 0; way < 3; ++way) {
    for (size_t i = 0; i < expected.size(); ++i) {
      const double want = expected[i];
      EXPECT_THAT(
          out[8 * way + firstField + i],
          testing::NanSensitiveDoubleNear(want, std::isfinite(want) ? 1e-6 * std::abs(want) : 0))
          << type << ", way " << way << ", field " << firstField + i << " of " << join(row);
    }
  }
}

TEST(DeviceHeaders, ReducersHandleTiesAndSpecialValues) {
  for (const std::string type : {"float", "double"}) {
    expectFields({1, 3, 3, 1}, 0, {2, 4, 4, 3, 2 + 2 * std::exp(-2), 1, 0, 1}, type);
    expectFields({-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX}, 0, {-FLT_MAX, 0, 4, -FLT_MAX, 4, 0, 0},
                 type);
    expectFields({1, NAN, kInf, NAN}, 0, {NAN, NAN, 4, NAN, NAN, 1, 1, NAN}, type);
    expectFields({-kInf, 2, -kInf, -FLT_MAX}, 3, {2, 1, 1, 0, -kInf}, type);
    expectFields({0, kInf, 1, 2}, 3, {kInf, NAN, 1, 0, 0}, type);
    expectFields({-kInf, -kInf, -kInf, -kInf}, 4, {0, 0, 0, -kInf}, type);
  }
}

TEST(DeviceHeaders, VarianceDoesNotCancel) {
  expectFields({1e6, 1e6 + 6, 1e6 + 6, 1e6}, 0, {1e6 + 3, 36});
}

TEST(DeviceHeaders, CompileForTheOldestAndTheNewestGpu) {
  EXPECT_GT(compileOne(roundTrips(), offlineTarget("sm_80"))->registers(), 0);
  EXPECT_GT(compileOne(reducers("float"), offlineTarget("sm_80"))->registers(), 0);
  EXPECT_GT(compileOne(scalars(), offlineTarget("sm_120"))->registers(), 0);
}

}  // namespace
}  // namespace fuser
