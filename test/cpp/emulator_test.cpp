// Each check of the emulator fails on a kernel that is broken on purpose, and passes its repair.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "kernel_runner.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

using testing::AllOf;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

// `broken` is an argument, so that one compile serves the fault and the repair.
class Emulator : public testing::Test {
 protected:
  void define(const std::string& body, int clusterBlocks = 1) {
    source = {.name = "probe",
              .code =
                  "FUSER_KERNEL(64, 0) probe(const float* in, float* out, int broken) {\n"
                  "const int t = threadIdx.x; float* tile = sharedMemory<float>(0);\n" +
                  body + "\n}",
              .threadsX = 64,
              .clusterBlocks = clusterBlocks,
              .sharedBytes = 256};
  }

  // Empty if there is none.
  std::string finding(int broken) {
    try {
      Arguments().in(in).out(out).scalar(broken).run(source, source.clusterBlocks);
    } catch (const InternalError& error) {
      return error.what();
    }
    return "";
  }

  KernelSource source;
  std::vector<float> in = std::vector<float>(64, 2.0F);
  std::vector<float> out = std::vector<float>(64);
};

TEST_F(Emulator, PassesEachKindOfArgumentAndPosition) {
  std::vector<double> seen(7);
  const int64_t before = stats().launches;
  Arguments()
      .out(seen)
      .scalar(-3)
      .scalar(int64_t{1} << 40)
      .scalar(0.5)
      .scalar(1.5F)
      .scalar(true)
      .run(
          {.name = "k",
           .code =
               R"(FUSER_KERNEL(6, 0) k(double* __restrict__ out, int32_t a, int64_t b, double c, float d, bool e) {
         if (threadIdx.x != 2 || threadIdx.y != 1 || blockIdx.x != 3 || blockIdx.y != 4) return;
         const double values[] = {1.0 * a, 1.0 * b, c, d, 1.0 * e, 1.0 * gridDim.x, 1.0 * blockDim.y};
         for (int i = 0; i < 7; ++i) store(out + i, values[i]);
       })",
           .threadsX = 3,
           .threadsY = 2},
          4, 5);
  EXPECT_THAT(seen, ElementsAre(-3, 0x1p40, 0.5, 1.5, 1, 4, 2));
  EXPECT_EQ(stats().launches, before + 1);
}

TEST_F(Emulator, PassesAWideArgumentIfItIsDescribed) {
  source = {.name = "k", .code = R"(
    struct alignas(16) Pair { int64_t first, second; };
    FUSER_KERNEL(1, 0) k(float* out, Pair pair, int last) {
      store(out, 100.0f * pair.first + 10.0f * pair.second + last);
    })"};
  const Arguments arguments = Arguments().out(out).scalar(1).scalar(2).scalar(3);
  EXPECT_THROW(arguments.run(source), InternalError);
  source.wideParameters = {{1, 2}};
  arguments.run(source);
  EXPECT_EQ(out[0], 123);
}

TEST_F(Emulator, FindsBadGlobalAccesses) {
  define(R"(
    store(out + t + (broken == 1), load(in + t - (broken == 2)));
    if (broken == 3) store(const_cast<float*>(in), 0);
    Packed<float, 4> four;
    loadVector<4>(four, 0, in + (broken == 4 ? 2 : 4));)");
  EXPECT_EQ(finding(0), "");
  EXPECT_THAT(out, Each(2.0F));
  EXPECT_THAT(finding(1),
              AllOf(HasSubstr("in probe, thread (63, 0) of block (0, 0) writes 4 bytes"),
                    HasSubstr("out of bounds")));
  EXPECT_THAT(finding(2), HasSubstr("reads 4 bytes at offset -4 of buffer 0 (256 bytes), out of"));
  EXPECT_THAT(finding(3), HasSubstr("read-only"));
  EXPECT_THAT(finding(4), HasSubstr("misaligned"));
  EXPECT_EQ(finding(0), "");
}

TEST_F(Emulator, FindsAccessesBeforeTheWaitOfADependentLaunch) {
  define(R"(
    const float early = broken == 1 ? load(in + t) : 0;
    if (broken == 2) store(out + t, 0);
    if (broken == 3 && t == 9) return;
    waitForPreviousKernel();
    store(out + t, early + load(in + t));)");
  source.isDependent = true;
  EXPECT_EQ(finding(0), "");
  EXPECT_THAT(finding(1), AllOf(HasSubstr("reads 4 bytes"), HasSubstr("before it has waited")));
  EXPECT_THAT(finding(2), AllOf(HasSubstr("writes 4 bytes"), HasSubstr("before it has waited")));
  EXPECT_THAT(finding(3), HasSubstr("(9, 0) of block (0, 0) ends without waiting"));
  Arguments().in(in, /*isSteady=*/true).out(out).scalar(1).run(source);
  EXPECT_THAT(out, Each(4.0F));
}

TEST_F(Emulator, TracksUnwrittenGlobalMemory) {
  define("if (t < 60) store(out + t, broken ? load(out + t) : 1);");
  trackUnwritten(out.data(), 256);
  EXPECT_THAT(finding(1), HasSubstr("unwritten"));
  EXPECT_EQ(finding(0), "");
  EXPECT_EQ(finding(1), "");
  EXPECT_EQ(stopTracking(out.data()), 16U);
}

TEST_F(Emulator, FindsBadSharedAccesses) {
  define(R"(
    if (broken != 1 || t != 5) store(tile + t + (broken == 2), 1);
    syncThreads();
    Packed<float, 2> two;
    loadVector<2>(two, 0, tile + (broken == 3 ? 1 : 4));)");
  EXPECT_EQ(finding(0), "");
  EXPECT_THAT(finding(1), HasSubstr("unwritten"));
  EXPECT_THAT(finding(2),
              HasSubstr("offset 256 of dynamic shared memory (256 bytes), out of bounds"));
  EXPECT_THAT(finding(3), HasSubstr("misaligned"));
}

TEST_F(Emulator, ABlockDoesNotInheritSharedMemory) {
  define("if (blockIdx.x == 0) store(tile + t, 1); syncThreads(); load(tile + t);");
  EXPECT_THAT([&] { Arguments().in(in).out(out).scalar(0).run(source, 2); },
              testing::ThrowsMessage<InternalError>(HasSubstr("block (1, 0) reads")));
}

TEST_F(Emulator, FindsSharedRaces) {
  define(R"(
    store(tile + (broken == 1 ? 0 : t), t);
    if (broken != 2) syncThreads();
    const float left = load(tile + (t > 0 ? t - 1 : 0));
    if (broken != 3) syncThreads();
    store(tile + t, left);
    store(out + t, left);)");
  EXPECT_EQ(finding(0), "");
  EXPECT_EQ(out[9], 8);
  EXPECT_THAT(finding(1), AllOf(HasSubstr("writes"), HasSubstr("race with a write by thread 0")));
  EXPECT_THAT(finding(2), AllOf(HasSubstr("reads"), HasSubstr("race with a write by thread 0")));
  EXPECT_THAT(finding(3), HasSubstr("race with a"));
}

TEST_F(Emulator, FindsUseOfACopyInFlight) {
  define(R"(
    copyAsync<1>(tile + t, in + t);
    if (broken == 0) cpAsyncWait();
    syncThreads();
    if (broken == 2) cpAsyncWait();
    if (broken != 3) store(out + t, load(tile + (broken == 2 ? 63 : 63 - t)));)");
  EXPECT_EQ(finding(0), "");
  EXPECT_THAT(out, Each(2.0F));
  EXPECT_THAT(finding(1), HasSubstr("before waiting for the asynchronous write"));
  EXPECT_THAT(finding(2), HasSubstr("race with a write"));
  EXPECT_THAT(finding(3), HasSubstr("ends without waiting"));
}

TEST_F(Emulator, FindsDivergence) {
  define(R"(if (broken == 1 && t == 7) return;
    if (broken == 2 && t < 32) syncThreads();
    syncThreads();
    if (broken != 3 || t != 40) store(out + t, shuffleXor(broken == 4 ? 1 : ~0u, t, 1));)");
  EXPECT_EQ(finding(0), "");
  EXPECT_EQ(out[40], 41);
  EXPECT_THAT(finding(1), HasSubstr("divergent barrier on line 5: only 63 threads"));
  EXPECT_THAT(finding(2), HasSubstr("divergent barrier on line 5 while others wait on line 4"));
  EXPECT_THAT(finding(3), HasSubstr("divergent shuffle"));
  EXPECT_THAT(finding(4), HasSubstr("with the mask 1"));
}

TEST_F(Emulator, FindsFaultsInClusters) {
  define(R"(
    uint64_t* mbarrier = staticShared<uint64_t, 2, void>();
    uint32_t* slots = sharedMemory<uint32_t>(0);
    const uint32_t clusterRank = blockIdx.x;
    if (t == 0) mbarrierInit(mbarrier), mbarrierInit(mbarrier + 1);
    if (broken != 1 || clusterRank == 0) clusterArrive();
    if (broken != 2 && (broken != 1 || clusterRank == 0)) clusterWait();
    if (broken == 1) return;
    for (int phase = 0; phase < 4; ++phase) {
      uint32_t* slot = slots + (broken == 3 ? 0 : phase % 2);
      syncThreads();
      if (t == 0) mbarrierExpect(mbarrier + phase % 2, broken == 4 ? 8 : 4);
      if (t == 0) sendToPeer(1 - clusterRank, slot, 10 * phase + clusterRank, mbarrier + phase % 2);
      if (broken == 5 && phase == 3) return;
      if (broken != 6) mbarrierWait(mbarrier + phase % 2, phase / 2);
      if (clusterRank == 0) store(out + t, load(slot));
    })",
         2);
  EXPECT_EQ(finding(0), "");
  EXPECT_THAT(out, Each(31.0F));
  EXPECT_THAT(finding(1), HasSubstr("not all the threads of the cluster call clusterArrive"));
  EXPECT_THAT(finding(2), HasSubstr("before clusterWait"));
  EXPECT_THAT(finding(3), HasSubstr("race with the peer's use"));
  EXPECT_THAT(finding(4), HasSubstr("a message that no peer sends"));
  EXPECT_THAT(finding(5), testing::AnyOf(HasSubstr("has ended"), HasSubstr("ends its block")));
  EXPECT_THAT(finding(6), testing::AnyOf(HasSubstr("unwritten"), HasSubstr("before waiting")));
}

TEST_F(Emulator, FindsTooMuchSharedMemory) {
  define("if (broken) staticShared<float, 13000, void>();");
  EXPECT_EQ(finding(0), "");
  EXPECT_THAT(finding(1), HasSubstr("too much shared memory"));
}

TEST_F(Emulator, AnIndexOutOfRangeThrowsOnlyIfEnabled) {
  define("store(out + t, checkIndex(t - 1, 62, broken));");
  EXPECT_EQ(finding(0), "");
  EXPECT_THAT(std::vector({out[0], out[62], out[63]}), ElementsAre(0, 61, 0));
  EXPECT_THROW(finding(1), std::out_of_range);
}

TEST_F(Emulator, RefusesWhatAGpuCouldNotLaunch) {
  define("");
  const Arguments arguments = Arguments().in(in).out(out).scalar(0);
  EXPECT_THROW(arguments.run(source, 1, 65536), InternalError);
  EXPECT_THROW(Arguments().in(in).run(source), InternalError);
  source.clusterBlocks = 2;
  EXPECT_THROW(arguments.run(source, 3), InternalError);
  source.threadsY = 17;
  EXPECT_THROW(arguments.run(source, 2), InternalError);
}

TEST_F(Emulator, RefusesTooManyParameters) {
  Arguments arguments;
  std::string parameters = "bool";
  for (int i = 0; i < 512; ++i) arguments.scalar(0), parameters += ", double";
  const KernelSource wide{.name = "k", .code = "FUSER_KERNEL(1, 0) k(" + parameters + ") {}"};
  EXPECT_THAT([&] { arguments.scalar(0).run(wide); },
              testing::ThrowsMessage<InternalError>(HasSubstr("4104 bytes of parameters")));
}

}  // namespace
}  // namespace fuser
