// A stand-in for libcuda.so.1 that prints what it is asked. It is compiled against NVIDIA's own
// cuda.h, so it reads our structures and numbers the way that the real driver does.
R"(
#include <cuda.h>
#include <stdio.h>
#include <string.h>

static thread_local CUcontext current;
static thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static const int capabilities[] = {90, 90, 75, 250};
static bool largeClusters;
static int sharedLimit = 48 << 10;
static CUcontext primary(int device) { return reinterpret_cast<CUcontext>(100L + device); }

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = 12030, CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "refused", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return *device = ordinal, ordinal < 4 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int, CUdevice) { return strcpy(name, "Fake"), CUDA_SUCCESS; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capabilities[device] / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capabilities[device] % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: *value = 2048; break;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: *value = 65536; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 227 << 10; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = 228 << 10; break;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: *value = 50 << 20; break;
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH: *value = 1; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = primary(device), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) {
  fprintf(stderr, "context %ld\n", reinterpret_cast<long>(current = context));
  return CUDA_SUCCESS;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* other) {
  const CUstreamCaptureMode old = mode;
  return mode = *other, *other = old, CUDA_SUCCESS;
}
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  if (mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  *module = reinterpret_cast<CUmodule>(current);
  const bool fits = current == primary(3) ? strstr(static_cast<const char*>(image), ".entry k(") != 0
                                          : memcmp(image, "\177ELF", 4) == 0;
  return current && fits ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return *function = reinterpret_cast<CUfunction>(module), CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) sharedLimit = value;
  if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) largeClusters = value;
  return CUDA_SUCCESS;
}
CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  if (!current || reinterpret_cast<size_t>(map) % alignof(CUtensorMap) != 0 || rank != 2 ||
      type != CU_TENSOR_MAP_DATA_TYPE_UINT16 || steps[0] != 1 || steps[1] != 1 ||
      interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || swizzle != CU_TENSOR_MAP_SWIZZLE_128B ||
      promotion != CU_TENSOR_MAP_L2_PROMOTION_L2_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  fprintf(stderr, "map of %s: %lu x %lu, %lu bytes apart, in boxes of %u x %u\n",
          static_cast<char*>(data), sizes[1], sizes[0], strides[0], box[1], box[0]);
  return map->opaque[0] = 99, CUDA_SUCCESS;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** values, void**) {
  const auto& cluster = c->attrs[0].value.clusterDim;
  if (reinterpret_cast<CUcontext>(function) != current || mode != CU_STREAM_CAPTURE_MODE_GLOBAL ||
      c->numAttrs < 1 || c->attrs[0].id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION ||
      !largeClusters || c->sharedMemBytes > sharedLimit || !c->hStream) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  fprintf(stderr, "launch %u,%u,%u of %u,%u,%u in %u,%u,%u with %u on %s: %d %d\n", c->gridDimX,
          c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ, cluster.x, cluster.y,
          cluster.z, c->sharedMemBytes, reinterpret_cast<char*>(c->hStream),
          *static_cast<int*>(values[0]), *static_cast<int*>(values[1]));
  if (c->numAttrs == 2 && c->attrs[1].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
    fprintf(stderr, "dependent %d\n", c->attrs[1].value.programmaticStreamSerializationAllowed);
  return CUDA_SUCCESS;
}
)"
