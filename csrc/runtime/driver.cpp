#include "runtime/driver.h"

#include <dlfcn.h>

#include <array>
#include <vector>

#include "runtime/system.h"
#include "support/error.h"
#include "support/options.h"

namespace fuser {
namespace {

// ---- The part of cuda.h that we use, so that building needs no CUDA Toolkit.

enum DeviceAttribute : int {
  kThreadsPerBlock = 1,
  kMultiprocessors = 16,
  kCacheBytes = 38,
  kThreadsPerMultiprocessor = 39,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kSharedBytesPerMultiprocessor = 81,
  kRegistersPerMultiprocessor = 82,
  kSharedBytesPerBlockOptIn = 97,
  kHasClusters = 120,
};
enum FunctionAttribute : int {
  kMostDynamicSharedBytes = 8,
  kSharedCarveout = 9,
  kAllowLargeClusters = 14
};
constexpr int kCaptureModeRelaxed = 2;
constexpr int kClusterDimension = 4;
constexpr int kProgrammaticStreamSerialization = 6;
constexpr int kPortableClusterBlocks = 8;
constexpr int kChainCarveout = 25;  // percent of the largest

struct LaunchAttribute {
  int id;
  alignas(8) std::array<unsigned, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned sharedBytes;
  void* stream;
  LaunchAttribute* attributes;
  unsigned attributeCount;
};

struct alignas(128) TensorMap {
  std::array<uint64_t, 16> opaque;
};
constexpr int kElementsOf16Bits = 1;
constexpr int kNoInterleave = 0;
constexpr int kSwizzle128 = 3;
constexpr int kPromoteTo128 = 2;  // bytes that L2 fetches at once
constexpr int kFillWithZeros = 0;
static_assert(sizeof(LaunchAttribute) == 72 && sizeof(LaunchConfig) == 56);

// Each function returns 0 on success.
struct Driver {
  int (*init)(unsigned flags);
  int (*driverGetVersion)(int* version);
  int (*getErrorString)(int result, const char** text);
  int (*deviceGet)(int* device, int ordinal);
  int (*deviceGetName)(char* name, int length, int device);
  int (*deviceGetAttribute)(int* value, DeviceAttribute, int device);
  int (*devicePrimaryCtxRetain)(void** context, int device);
  int (*ctxGetCurrent)(void** context);
  int (*ctxSetCurrent)(void* context);
  int (*threadExchangeStreamCaptureMode)(int* mode);
  int (*moduleLoadData)(void** module, const void* image);
  int (*moduleGetFunction)(void** function, void* module, const char* name);
  int (*funcSetAttribute)(void* function, FunctionAttribute, int value);
  int (*launchKernelEx)(const LaunchConfig*, void* function, void** parameters, void** extra);
  int (*tensorMapEncodeTiled)(TensorMap*, int type, unsigned rank, const void* data,
                              const int64_t* sizes, const int64_t* strideBytes, const int* box,
                              const int* steps, int interleave, int swizzle, int promotion,
                              int fill);

  std::string explain(int result) const {
    const char* text = nullptr;
    getErrorString(result, &text);
    return str(text != nullptr ? text : "unknown error", " (CUDA error ", result, ")");
  }
};

Driver openDriver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  FUSER_REQUIRE(SetupError, library != nullptr, "the CUDA driver was not found (", dlerror(),
                "). Install NVIDIA's driver, release 525 or later.");
  Driver api{};
  bindSymbol(library, "cuInit", api.init);
  bindSymbol(library, "cuDriverGetVersion", api.driverGetVersion);
  bindSymbol(library, "cuGetErrorString", api.getErrorString);
  bindSymbol(library, "cuDeviceGet", api.deviceGet);
  bindSymbol(library, "cuDeviceGetName", api.deviceGetName);
  bindSymbol(library, "cuDeviceGetAttribute", api.deviceGetAttribute);
  bindSymbol(library, "cuDevicePrimaryCtxRetain", api.devicePrimaryCtxRetain);
  bindSymbol(library, "cuCtxGetCurrent", api.ctxGetCurrent);
  bindSymbol(library, "cuCtxSetCurrent", api.ctxSetCurrent);
  bindSymbol(library, "cuThreadExchangeStreamCaptureMode", api.threadExchangeStreamCaptureMode);
  bindSymbol(library, "cuModuleLoadData", api.moduleLoadData);
  bindSymbol(library, "cuModuleGetFunction", api.moduleGetFunction);
  bindSymbol(library, "cuFuncSetAttribute", api.funcSetAttribute);
  bindSymbol(library, "cuLaunchKernelEx", api.launchKernelEx);
  bindSymbol(library, "cuTensorMapEncodeTiled", api.tensorMapEncodeTiled);
  const int result = api.init(0);
  FUSER_REQUIRE(SetupError, result == 0, "the CUDA driver did not start: ", api.explain(result));
  return api;
}

const Driver& driver() {
  static const Driver api = openDriver();
  return api;
}

void check(int result, std::string_view action, std::string_view subject) {
  if (result == 0) return;
  throw std::runtime_error(
      str("CUDA could not ", action, ' ', subject, ": ", driver().explain(result)));
}

// Before CUDA 12.3 no CUDA graph can hold one. In an ordinary launch the kernel's wait does
// nothing.
bool capturesDependentLaunch() {
  int version = 0;
  check(driver().driverGetVersion(&version), "tell", "its version");
  return version >= 12030;
}

int findDevice(int ordinal) {
  int device = 0;
  const int result = driver().deviceGet(&device, ordinal);
  FUSER_REQUIRE(SetupError, result == 0, "GPU ", ordinal,
                " was not found: ", driver().explain(result));
  return device;
}

// Makes the context current. A thread that had none, such as a new one of autograd's, keeps it, as
// it would after any call of the CUDA runtime.
class ContextScope {
 public:
  explicit ContextScope(void* context) {
    check(driver().ctxGetCurrent(&previous_), "read", "the current context");
    if (previous_ == context) {
      previous_ = nullptr;
    } else {
      check(driver().ctxSetCurrent(context), "enter", "the GPU's context");
    }
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    if (previous_ != nullptr) driver().ctxSetCurrent(previous_);
  }

 private:
  void* previous_ = nullptr;
};

// While any stream is being captured, CUDA refuses calls that may allocate, and ends the capture.
// Loading a kernel is safe, since no graph needs to repeat it.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { driver().threadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { driver().threadExchangeStreamCaptureMode(&mode_); }

 private:
  int mode_ = kCaptureModeRelaxed;
};

// It needs a current context.
void encode(TensorMap& map, const Matrix& matrix, std::string_view kernel) {
  const std::array sizes = {matrix.length, matrix.lines};
  constexpr std::array kBox = {kBoxSide, kBoxSide};
  constexpr std::array kSteps = {1, 1};
  check(driver().tensorMapEncodeTiled(&map, kElementsOf16Bits, 2, matrix.data, sizes.data(),
                                      &matrix.strideBytes, kBox.data(), kSteps.data(),
                                      kNoInterleave, kSwizzle128, kPromoteTo128, kFillWithZeros),
        "make a tensor map for", kernel);
}

// Clusters of 16 need a group of 16 multiprocessors. The data center GPUs have such groups, but a
// partition of one may not.
int largestCluster(const Device& device) {
  const bool large = device.architecture < 110 && device.multiprocessors >= 128;
  return large ? 2 * kPortableClusterBlocks : kPortableClusterBlocks;
}

}  // namespace

Device describeGpu(int ordinal) {
  const int handle = findDevice(ordinal);
  const auto attribute = [&](DeviceAttribute which) {
    int value = 0;
    check(driver().deviceGetAttribute(&value, which, handle), "describe", "the GPU");
    return value;
  };
  std::array<char, 256> name{};
  check(driver().deviceGetName(name.data(), name.size(), handle), "name", "the GPU");

  Device device{.name = name.data(),
                .architecture = attribute(kCapabilityMajor) * 10 + attribute(kCapabilityMinor),
                .multiprocessors = attribute(kMultiprocessors),
                .threadsPerBlock = attribute(kThreadsPerBlock),
                .threadsPerMultiprocessor = attribute(kThreadsPerMultiprocessor),
                .registersPerMultiprocessor = attribute(kRegistersPerMultiprocessor),
                .sharedBytesPerBlock = attribute(kSharedBytesPerBlockOptIn),
                .sharedBytesPerMultiprocessor = attribute(kSharedBytesPerMultiprocessor),
                .cacheBytes = attribute(kCacheBytes)};
  FUSER_REQUIRE(SetupError, device.architecture >= kOldestArchitecture, "GPU ", ordinal, " (",
                device.name, ") is sm_", device.architecture,
                ", but torch_fuser needs sm_80 (Ampere) or newer.");
  device.blocksPerCluster = attribute(kHasClusters) != 0 ? largestCluster(device) : 1;
  if (!isKnownArchitecture(device.architecture)) {
    printWarningOnce(str("sm_", device.architecture,
                         " has not been tested, so kernels follow the limits that its driver "
                         "reports"));
  }
  return device;
}

GpuFunction::GpuFunction(const KernelSource& source, const std::string& cubin, int ordinal)
    : name_(source.name),
      threadsX_(source.threadsX),
      threadsY_(source.threadsY),
      clusterBlocks_(source.clusterBlocks),
      sharedBytes_(source.sharedBytes),
      isDependent_(source.isDependent && capturesDependentLaunch()),
      wideParameters_(source.wideParameters) {
  const Driver& api = driver();
  check(api.devicePrimaryCtxRetain(&context_, findDevice(ordinal)), "open", "the GPU's context");
  const ContextScope context(context_);
  const RelaxedCaptureScope relaxed;

  void* module = nullptr;
  check(api.moduleLoadData(&module, cubin.data()), "load", name_);
  // With lazy loading, this is the call that puts the code on the GPU.
  check(api.moduleGetFunction(&function_, module, name_.c_str()), "load", name_);
  if (source.sharedBytes > 0) {  // without this, static and dynamic together get 48 KiB
    check(api.funcSetAttribute(function_, kMostDynamicSharedBytes, source.sharedBytes),
          "reserve shared memory for", name_);
  }
  if (isDependent_) {  // kernels that divide the L1 cache differently cannot share a multiprocessor
    check(api.funcSetAttribute(function_, kSharedCarveout, kChainCarveout),
          "choose the shared memory of", name_);
  }
  if (source.clusterBlocks > kPortableClusterBlocks) {
    check(api.funcSetAttribute(function_, kAllowLargeClusters, 1), "allow large clusters for",
          name_);
  }
}

void GpuFunction::launch(const Launch& launch) const {
  // The driver knows each parameter's size, and reads that many bytes from its slot.
  static thread_local std::vector<void*> parameters;
  parameters.clear();
  for (size_t slot = 0; slot < launch.arguments.size();) {
    const auto wide = wideParameters_.find(static_cast<int>(parameters.size()));
    parameters.push_back(const_cast<uint64_t*>(&launch.arguments[slot]));
    slot += wide == wideParameters_.end() ? 1 : wide->second;
  }

  std::array<LaunchAttribute, 2> attributes{};
  unsigned used = 0;
  if (clusterBlocks_ > 1) attributes[used++] = {kClusterDimension, {clusterBlocks_, 1, 1}};
  if (isDependent_) attributes[used++] = {kProgrammaticStreamSerialization, {1}};
  const LaunchConfig config{
      .grid = {static_cast<unsigned>(launch.blocksX), static_cast<unsigned>(launch.blocksY), 1},
      .block = {threadsX_, threadsY_, 1},
      .sharedBytes = sharedBytes_,
      .stream = launch.stream,
      .attributes = used > 0 ? attributes.data() : nullptr,
      .attributeCount = used};
  const ContextScope context(context_);
  static thread_local std::array<TensorMap, kMostMatrices> maps;
  for (size_t i = 0; i < launch.matrices.size(); ++i) {
    encode(maps.at(i), launch.matrices[i], name_);
    parameters.push_back(&maps[i]);
  }
  check(driver().launchKernelEx(&config, function_, parameters.data(), nullptr), "launch", name_);
}

}  // namespace fuser
