// Our use of the driver and of NVRTC. Each is opened once in a process, so each test starts its
// own.
#include <dlfcn.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <csignal>
#include <filesystem>
#include <iostream>
#include <thread>

#include "kernel_runner.h"
#include "runtime/emulator/host_compiler.h"
#include "runtime/nvrtc.h"
#include "runtime/system.h"
#include "support/error.h"

namespace fuser {
namespace {

using testing::AllOf;
using testing::ExitedWithCode;
using testing::HasSubstr;

constexpr const char* kFakeDriver =
#include "fake_driver.inc"
    ;

constexpr const char* kFailingNvrtc = R"(extern "C" {
  int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 0; }
  const char* nvrtcGetErrorString(int) { return "NVRTC_ERROR_OUT_OF_MEMORY"; }
  int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
  int nvrtcGetSupportedArchs(int* architectures) { return *architectures = 90, 0; }
  int nvrtcCreateProgram() { return 0; }
  int nvrtcDestroyProgram() { return 0; }
  int nvrtcCompileProgram() { return 1; }
  int nvrtcGetProgramLogSize(void*, unsigned long* size) { return *size = 1, 0; }
  int nvrtcGetProgramLog(void*, char* log) { return *log = 0; }
  int nvrtcGetCUBINSize() { return 1; }
  int nvrtcGetCUBIN() { return 1; }
  int nvrtcGetPTXSize() { return 1; }
  int nvrtcGetPTX() { return 1; }
})";

// Afterwards dlopen finds the library by this name.
void loadLibrary(const std::string& name, const char* source, const std::string& headers = ".") {
  const TemporaryFolder folder;
  const std::string library = folder.path() / name;
  runProgram({emulator::hostCompilerPath(), "-shared", "-fPIC", "-I", headers,
              "-Wl,-soname," + name, folder.write("library.cpp", source), "-o", library},
             folder.path() / "log");
  FUSER_ASSERT(dlopen(library.c_str(), RTLD_NOW) != nullptr, folder.read("log"));
}

template <class Error, class Action>
void printError(Action action) {
  try {
    action();
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
  }
}

KernelSource largeKernel() {
  return {.name = "k",
          .code = "FUSER_KERNEL(64, 0) k(int, int) {}",
          .threadsX = 32,
          .threadsY = 2,
          .clusterBlocks = 16,
          .sharedBytes = 100000};
}

void useFakeDriver(const std::string& headers) {
  loadLibrary("libcuda.so.1", kFakeDriver, headers);
  const auto limits = [](const Device& d) {
    return std::tuple(d.architecture, d.multiprocessors, d.threadsPerBlock,
                      d.threadsPerMultiprocessor, d.registersPerMultiprocessor,
                      d.sharedBytesPerBlock, d.sharedBytesPerMultiprocessor, d.blocksPerCluster,
                      d.cacheBytes);
  };
  FUSER_ASSERT(limits(gpuTarget(0).device) == limits(Device{}), "the fake is an H100");
  const auto first = compileOne(largeKernel(), gpuTarget(0));
  const auto second = compileOne(largeKernel(), gpuTarget(1));
  std::string stream = "mine";
  const std::vector<uint64_t> arguments = {7, 8};
  const Launch launch{.blocksX = 48, .blocksY = 5, .arguments = arguments, .stream = stream.data()};
  first->launch(launch);
  std::thread([&] { second->launch(launch); }).join();
  printError<std::runtime_error>([&] { first->launch({.blocksX = 16, .arguments = arguments}); });
  KernelSource early = largeKernel();
  early.code = "struct Wide { int words[5]; };\nFUSER_KERNEL(64, 0) k(Wide, int) {}";
  early.isDependent = true;
  early.wideParameters = {{0, 3}};
  const std::vector<uint64_t> slots = {1, 2, 3, 4};
  compileOne(early, gpuTarget(0))
      ->launch({.blocksX = 16, .arguments = slots, .stream = stream.data()});
  const std::vector<Matrix> matrices = {
      {.data = "weight", .lines = 3, .length = 40, .strideBytes = 96}};
  first->launch({.blocksX = 16,
                 .arguments = {slots.data(), 1},
                 .stream = stream.data(),
                 .matrices = matrices});
  printError<SetupError>([] { gpuTarget(2); });
  printError<SetupError>([] { gpuTarget(4); });
  std::exit(0);
}

class GpuLibraries : public testing::Test {
 protected:
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

class FakeDriver : public GpuLibraries {
 protected:
  void SetUp() override {
    GpuLibraries::SetUp();
    if (!std::filesystem::exists(headers / "cuda.h")) GTEST_SKIP() << "cuda.h is not beside NVRTC";
    if (dlopen("libcuda.so.1", RTLD_NOW) != nullptr) GTEST_SKIP() << "the real driver is installed";
  }

  const std::filesystem::path headers =
      std::filesystem::canonical(nvrtcInfo().path).parent_path() / "../include";
};

TEST_F(FakeDriver, IsCalledAsItsHeaderSays) {
  EXPECT_EXIT(useFakeDriver(headers), ExitedWithCode(0),
              testing::Eq("context 100\n"  // a thread without a context keeps the one it is given
                          "context 101\ncontext 100\n"  // and one with a context gets it back
                          "launch 48,5,1 of 32,2,1 in 16,1,1 with 100000 on mine: 7 8\n"
                          "context 101\n"
                          "launch 48,5,1 of 32,2,1 in 16,1,1 with 100000 on mine: 7 8\n"
                          "CUDA could not launch k: refused (CUDA error 1)\n"
                          "launch 16,1,1 of 32,2,1 in 16,1,1 with 100000 on mine: 1 4\n"
                          "dependent 1\n"
                          "map of weight: 3 x 40, 96 bytes apart, in boxes of 64 x 64\n"
                          "launch 16,1,1 of 32,2,1 in 16,1,1 with 100000 on mine: 1 99\n"
                          "GPU 2 (Fake) is sm_75, but torch_fuser needs sm_80 (Ampere) or newer.\n"
                          "GPU 4 was not found: refused (CUDA error 101)\n"));
}

void printRefusals(const std::string& headers) {
  std::cerr << gpuRefusal(1) << '\n';
  loadLibrary("libcuda.so.1", kFakeDriver, headers);
  std::cerr << gpuRefusal(2) << "\n[" << gpuRefusal(0) << "]\n";
  std::exit(0);
}

TEST_F(FakeDriver, AnOldGpuOrAMissingDriverIsRefusedWithTheReason) {
  EXPECT_EXIT(printRefusals(headers), ExitedWithCode(0),
              AllOf(HasSubstr("the CUDA driver was not found"),
                    HasSubstr("sm_75, but torch_fuser needs sm_80 (Ampere) or newer.\n[]\n")));
}

void useFutureGpu(const std::string& headers) {
  loadLibrary("libcuda.so.1", kFakeDriver, headers);
  FUSER_ASSERT(gpuRefusal(3).empty(), gpuRefusal(3));
  for (const char* parameters : {"int", "float"}) {
    compileOne({.name = "k", .code = str("FUSER_KERNEL(1, 0) k(", parameters, ") {}")},
               gpuTarget(3));
  }
  std::exit(0);
}

TEST_F(FakeDriver, AGpuNewerThanNvrtcLoadsPtxAfterOneWarningOfEachKind) {
  EXPECT_EXIT(useFutureGpu(headers), ExitedWithCode(0),
              testing::MatchesRegex("[^\n]*sm_250 has not been tested[^\n]*\n"
                                    "[^\n]*does not know sm_250[^\n]*from PTX for sm_[0-9]+\n"
                                    "context 103\n"));
}

TEST(Devices, AnUnlistedArchitectureGetsTheNearestDescriptionAndOneWarning) {
  const auto limits = [](const Device& d) { return std::tuple(d.multiprocessors, d.cacheBytes); };
  testing::internal::CaptureStderr();
  EXPECT_EQ(limits(namedDevice("sm_103")), limits(namedDevice("sm_100")));
  EXPECT_EQ(namedDevice("sm_103").architecture, 103);
  EXPECT_EQ(testing::internal::GetCapturedStderr(),
            "torch_fuser: warning: there is no description of sm_103, so that of sm_100 is used\n");
  EXPECT_EQ(limits(namedDevice("sm_121")), limits(namedDevice("sm_120")));
  EXPECT_EQ(namedDevice("sm_75").architecture, 80);
  for (const char* name : {"sm_", "sm_9", "sm_90x", "A100"}) {
    EXPECT_THROW(namedDevice(name), UserError);
  }
}

void useBadNvrtc() {
  setenv("TORCH_FUSER_NVRTC", "libfailing_nvrtc.so", 1);
  printError<SetupError>([] { compileOne(largeKernel(), offlineTarget("sm_90")); });
  loadLibrary("libfailing_nvrtc.so", kFailingNvrtc);
  printError<SetupError>([] { compileCubin("k", "", 80); });
  printError<InternalError>([] { compileOne(largeKernel(), offlineTarget("sm_90")); });
  std::exit(0);
}

TEST_F(GpuLibraries, AMissingOrOldOrFailingNvrtcSaysSo) {
  EXPECT_EXIT(useBadNvrtc(), ExitedWithCode(0),
              AllOf(HasSubstr("Looked for:\n  libfailing_nvrtc.so"), HasSubstr("pip install"),
                    HasSubstr("cannot compile for sm_80, only for 90"),
                    HasSubstr("could not compile k: NVRTC_ERROR_OUT_OF_MEMORY")));
}

void compileUnderCtrlC() {
  static std::atomic<int> received{0};
  struct sigaction action{};
  action.sa_handler = [](int) { ++received; };
  sigaction(SIGINT, &action, nullptr);
  std::thread([] {
    while (kill(getpid(), SIGINT) == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }).detach();
  compileCubin("k", "__global__ void k() {}", 90);
  struct sigaction after{};
  sigaction(SIGINT, nullptr, &after);
  const bool kept = after.sa_handler == action.sa_handler && (after.sa_flags & SA_RESTART) == 0;
  std::_Exit(received > 0 && kept ? 0 : 1);
}

TEST_F(GpuLibraries, CtrlCInTheFirstCompileEndsNothingAndTheHandlerKeepsItsFlags) {
  EXPECT_EXIT(compileUnderCtrlC(), ExitedWithCode(0), "");
}

TEST_F(GpuLibraries, AKernelGetsItsArchitectureAndOnlyItsHeaders) {
  const Target& hopper = offlineTarget("sm_90");
  KernelSource source{.name = "k",
                      .code = R"(
    FUSER_KERNEL(128, 0) k(float* out) {
      asm volatile("wgmma.fence.sync.aligned;");
      store(out, randomBelow(1, 2, 3, 0, 1.0f));
    })",
                      .headers = std::set<std::string>{"random.cuh"},
                      .architectureSuffix = "a"};
  EXPECT_NO_THROW(compileOne(source, hopper));
  // Neither cache may answer for these with the kernel above.
  source.architectureSuffix = "";
  EXPECT_THROW(compileOne(source, hopper), InternalError);
  source.architectureSuffix = "a";
  source.headers->clear();
  EXPECT_THROW(compileOne(source, hopper), InternalError);
}

TEST_F(GpuLibraries, DependentLaunchNeedsHopper) {
  const KernelSource source{.name = "k", .code = "FUSER_KERNEL(1, 0) k() {}", .isDependent = true};
  EXPECT_NO_THROW(compileOne(source, offlineTarget("sm_90")));
  EXPECT_THROW(compileOne(source, offlineTarget("sm_80")), InternalError);
}

TEST_F(GpuLibraries, SpillsAreReported) {
  const auto kernel = compileOne({.name = "k", .code = R"(
    FUSER_KERNEL(1024, 2) k(float* data) {
      float held[64];
      FUSER_UNROLL for (int i = 0; i < 64; ++i) held[i] = load(data + threadIdx.x + 1024 * i);
      syncThreads();
      FUSER_UNROLL for (int i = 0; i < 64; ++i) store(data + threadIdx.x + 1025 * i, held[i]);
    })"},
                                 offlineTarget("sm_90"));
  EXPECT_EQ(kernel->registers(), 32);
  EXPECT_GT(kernel->spillBytes(), 100);
  EXPECT_THROW(kernel->launch({}), InternalError);
}

}  // namespace
}  // namespace fuser
