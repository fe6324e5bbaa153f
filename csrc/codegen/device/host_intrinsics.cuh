// The emulator's twin of intrinsics.cuh, which says what each function does.

static const EmulatorCalls* emulator;

#define __device__
#define __forceinline__ inline
#define threadIdx (emulator->thread)
#define blockIdx (emulator->block)
#define blockDim (emulator->threads)
#define gridDim (emulator->blocks)

#define FUSER_DEVICE inline
#define FUSER_KERNEL(threads, blocks) static void
#define FUSER_IN_PLACE const
#define FUSER_UNROLL
#define FUSER_UNROLL_BY(factor)
#define FUSER_UNROLL_SOME
#define FUSER_NO_UNROLL

// ---- The entry point

template <class... Parameters>
constexpr int countParameters(void (*)(Parameters...)) {
  return sizeof...(Parameters);
}

template <class T>
constexpr int kSlots = (sizeof(T) + 7) / 8;

template <class... Parameters>
constexpr int countSlots(void (*)(Parameters...)) {
  return (kSlots<Parameters> + ... + 0);
}

template <class... Parameters>
constexpr int countParameterBytes(void (*)(Parameters...)) {
  const int sizes[] = {sizeof(Parameters)..., 0}, alignments[] = {alignof(Parameters)..., 0};
  int end = 0;
  for (int i = 0; sizes[i] > 0; ++i) end += -end & (alignments[i] - 1), end += sizes[i];
  return end;
}

template <class T>
inline T takeArgument(const uint64_t*& slot) {
  T value;
  __builtin_memcpy(&value, slot, sizeof(T));
  slot += kSlots<T>;
  return value;
}

// A braced list is evaluated from left to right, and a call's arguments are not.
struct OrderedCall {
  template <class... Parameters>
  __attribute__((always_inline)) OrderedCall(void (*kernel)(Parameters...), Parameters... values) {
    kernel(values...);
  }
};

template <class... Parameters>
inline void callKernel(void (*kernel)(Parameters...), [[maybe_unused]] const uint64_t* slot) {
  OrderedCall{kernel, takeArgument<Parameters>(slot)...};
}

#define FUSER_ENTRY(kernel)                                                             \
  static void runThread(const EmulatorCalls* calls, const void* arguments) {            \
    emulator = calls;                                                                   \
    callKernel(kernel, static_cast<const uint64_t*>(arguments));                        \
  }                                                                                     \
  extern "C" __attribute__((visibility("default"))) const EmulatedEntry fuserKernel = { \
      countParameters(kernel), countSlots(kernel), countParameterBytes(kernel), runThread};

// ---- CUDA's math library

#define FUSER_LIBM_1(name)         \
  extern "C" double name(double);  \
  extern "C" float name##f(float); \
  inline float name(float x) { return name##f(x); }
#define FUSER_LIBM_2(name)                \
  extern "C" double name(double, double); \
  extern "C" float name##f(float, float); \
  inline float name(float a, float b) { return name##f(a, b); }
// clang-format off
FUSER_LIBM_1(acos) FUSER_LIBM_1(acosh) FUSER_LIBM_1(asin) FUSER_LIBM_1(asinh) FUSER_LIBM_1(atan)
FUSER_LIBM_1(atanh) FUSER_LIBM_1(cbrt) FUSER_LIBM_1(ceil) FUSER_LIBM_1(cos) FUSER_LIBM_1(cosh)
FUSER_LIBM_1(erf) FUSER_LIBM_1(erfc) FUSER_LIBM_1(exp) FUSER_LIBM_1(exp2) FUSER_LIBM_1(exp10)
FUSER_LIBM_1(expm1) FUSER_LIBM_1(fabs) FUSER_LIBM_1(floor) FUSER_LIBM_1(lgamma) FUSER_LIBM_1(log)
FUSER_LIBM_1(log10) FUSER_LIBM_1(log1p) FUSER_LIBM_1(log2) FUSER_LIBM_1(nearbyint)
FUSER_LIBM_1(rint) FUSER_LIBM_1(round) FUSER_LIBM_1(sin) FUSER_LIBM_1(sinh) FUSER_LIBM_1(sqrt)
FUSER_LIBM_1(tan) FUSER_LIBM_1(tanh) FUSER_LIBM_1(tgamma) FUSER_LIBM_1(trunc)
FUSER_LIBM_2(atan2) FUSER_LIBM_2(copysign) FUSER_LIBM_2(fmax) FUSER_LIBM_2(fmin) FUSER_LIBM_2(fmod)
FUSER_LIBM_2(hypot) FUSER_LIBM_2(nextafter) FUSER_LIBM_2(pow) FUSER_LIBM_2(remainder)
extern "C" double fma(double, double, double);
// clang-format on
extern "C" float fmaf(float, float, float);
extern "C" void* memcpy(void*, const void*, decltype(sizeof(0)));

inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return static_cast<float>(rsqrt(x)); }
inline float rsqrt(float x) { return rsqrtf(x); }
#define isnan(x) (__builtin_isnan(x) != 0)
#define isinf(x) (__builtin_isinf(x) != 0)
#define isfinite(x) (__builtin_isfinite(x) != 0)
#define signbit(x) (__builtin_signbit(x) != 0)

// Four that CUDA has and the host's library lacks. They are slow, and computed in a wider type.

extern "C" long double expl(long double);
extern "C" long double erfl(long double);
extern "C" long double erfcl(long double);

template <class T>
T erfcx(T x) {
  const long double wide = x;
  if (!(x > 100)) return static_cast<T>(expl(wide * wide) * erfcl(wide));
  long double sum = 1;  // of the asymptotic series
  for (int k = 6; k > 0; --k) sum = 1 - sum * (2 * k - 1) / (2 * wide * wide);
  return static_cast<T>(sum / (wide * 1.7724538509055160273L));  // sqrt(pi)
}

// Newton's method from 0. erf is concave there, so no step overshoots.
template <class T>
T erfinv(T y) {
  const long double size = fabs(y);
  if (!(size < 1)) return size == 1 ? y * __builtin_inff() : __builtin_nanf("");
  long double x = 0, step = 1;
  for (int i = 0; i < 64 && step > x * 0x1p-60L; ++i) {
    const long double gap = size < 0.5 ? size - erfl(x) : erfcl(x) - (1 - size);
    step = gap * expl(x * x) * 0.88622692545275801365L;  // sqrt(pi) / 2
    x += step;
  }
  return copysign(static_cast<T>(x), y);
}

// The power series, with enough terms for |x| < 100.
inline long double besselBySeries(int order, long double x) {
  long double sum = 1;
  for (int k = 128; k > 0; --k) sum = 1 + sum * x * x / (4 * k * (k + order));
  return order == 0 ? sum : sum * x / 2;
}

template <class T>
T cyl_bessel_i0(T x) {
  return static_cast<T>(besselBySeries(0, x));
}

template <class T>
T cyl_bessel_i1(T x) {
  return static_cast<T>(besselBySeries(1, x));
}

// ---- Numbers

template <class To, class From>
inline To bitCast(From from) {
  return __builtin_bit_cast(To, from);
}

inline float flushSubnormal(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float ex2Approx(float x) { return flushSubnormal(exp2f(x)); }
inline float rcpApprox(float x) { return flushSubnormal(1 / flushSubnormal(x)); }
inline float rsqrtApprox(float x) { return rsqrtf(x); }
inline float sqrtApprox(float x) { return sqrtf(x); }
inline float lg2Approx(float x) { return log2f(x); }
inline float tanhApprox(float x) { return tanhf(x); }
inline float divApprox(float a, float b) { return a / b; }

inline float maxNan(float a, float b) {
  if (a != a || b != b) return __builtin_nanf("");
  return a > b || (a == b && signbit(b)) ? a : b;
}

inline float minNan(float a, float b) {
  if (a != a || b != b) return __builtin_nanf("");
  return a < b || (a == b && signbit(a)) ? a : b;
}

inline uint32_t mulHigh(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

inline float unpackHalf(uint16_t bits) {
  const uint32_t sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
  if ((bits & 0x7c00) == 0x7c00) return bitCast<float>(sign | 0x7f800000 | rest);
  return bitCast<float>(sign | rest) * 0x1p112f;  // the difference between the exponents' biases
}

// Drops the low bits, rounding to nearest, ties to even.
inline uint32_t roundAwayBits(uint32_t bits, int dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

inline uint32_t halfBits(float x) {
  if (x != x) return 0x7fff;
  const uint32_t sign = bitCast<uint32_t>(x) >> 16 & 0x8000;
  const float size = fabsf(x);
  if (size >= 65520.0f) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | static_cast<uint32_t>(rintf(size * 0x1p24f));
  return sign | roundAwayBits(bitCast<uint32_t>(size) - (112u << 23), 13);
}

inline uint32_t bfloat16Bits(float x) {
  return x != x ? 0x7fff : roundAwayBits(bitCast<uint32_t>(x), 16);
}

inline uint32_t packHalves(float low, float high) { return halfBits(low) | halfBits(high) << 16; }

inline uint32_t packBFloat16s(float low, float high) {
  return bfloat16Bits(low) | bfloat16Bits(high) << 16;
}

// Exact for a product or a sum alone: a float has over twice their digits.
template <bool IsHalf>
inline uint32_t fmaOfPairs(uint32_t a, uint32_t b, uint32_t c) {
  const auto of = [&](int shift) {
    const auto unpack = [&](uint32_t word) {
      return IsHalf ? unpackHalf(word >> shift & 0xffff) : bitCast<float>(word >> shift << 16);
    };
    return unpack(a) * unpack(b) + unpack(c);
  };
  return IsHalf ? packHalves(of(0), of(16)) : packBFloat16s(of(0), of(16));
}

// The emulator converts float8 as sm_80 does, and never calls these.
constexpr bool kConvertsFloat8 = false;
template <int FractionBits>
uint32_t packFloat8Pair(float low, float high);
template <class S>
uint32_t halvesOfE4M3Pair(uint16_t pair);

inline void makeOpaque(uint32_t&) {}

template <class T>
T opaque(T x) {
  return x;
}

// ---- Memory

template <class T>
inline T readMemory(const T* address) {
  T value;
  emulator->read(&value, address, sizeof(T), alignof(T));
  return value;
}

inline Access<16> readOnce(const Access<16>* global) { return readMemory(global); }

template <class T>
inline void writeMemory(T* address, const T& value) {
  emulator->write(address, &value, sizeof(T), alignof(T));
}

template <int Bytes>
inline void writeAtOnce(Access<Bytes>* global, const Access<Bytes>& value) {
  writeMemory(global, value);
}

// No other thread runs between the two.
template <class T, class Update>
inline void updateMemory(T* global, Update update) {
  writeMemory(global, static_cast<T>(update(readMemory(global))));
}

template <class T>
inline void addToMemory(T* global, T value) {
  updateMemory(global, [&](T old) { return old + value; });
}

template <class T>
inline void raiseMemory(T* global, T value) {
  updateMemory(global, [&](T old) { return old > value ? old : value; });
}

template <int Count, int Bytes, bool IsHalf>
inline void addFloats(void* global, const uint32_t* words) {
  using Bits = typename Choose<Bytes == 4, uint32_t, uint16_t>::Type;
  struct alignas(Count * Bytes) Elements {
    Bits bits[Count];
  };
  updateMemory(static_cast<Elements*>(global), [&](Elements sums) {
    Elements added;
    __builtin_memcpy(&added, words, sizeof(added));
    for (int i = 0; i < Count; ++i) {
      const uint32_t a = sums.bits[i], b = added.bits[i];
      sums.bits[i] = Bytes == 4 ? bitCast<uint32_t>(bitCast<float>(a) + bitCast<float>(b))
                     : IsHalf   ? halfBits(unpackHalf(a) + unpackHalf(b))
                                : bfloat16Bits(bitCast<float>(a << 16) + bitCast<float>(b << 16));
    }
    return sums;
  });
}

inline char* dynamicShared() { return emulator->dynamicShared(); }

template <class T, int Count, class Owner>
inline T* staticShared() {
  static char identity;
  return reinterpret_cast<T*>(emulator->staticShared(&identity, sizeof(T) * Count));
}

template <int Bytes>
inline void cpAsync(void* shared, const void* global) {
  emulator->cpAsync(shared, global, Bytes);
}

inline void prefetch(const void* /*global*/) {}
inline void cpAsyncWait() { emulator->cpAsyncWait(); }
inline void failIndexCheck(int64_t index, int64_t extent) {
  emulator->failIndexCheck(index, extent);
}

// ---- Warps and blocks

inline void syncThreads(int line = __builtin_LINE()) { emulator->syncThreads(line); }

inline uint32_t shuffleXor(uint32_t lanes, uint32_t word, int distance) {
  return emulator->shuffle(lanes, word, ~0, distance);
}

inline uint32_t shuffleFrom(uint32_t lanes, uint32_t word, int source, int width) {
  return emulator->shuffle(lanes, word, ~(width - 1), source);
}

inline bool anyInWarp(bool value) {
  const uint32_t own = value;
  const uint32_t* words = emulator->shareInWarp(&own, 1);
  for (int lane = 0; lane < 32; ++lane) value |= words[lane * 8] != 0;
  return value;
}

template <bool IsHalf>
inline void mma(float* sums, const uint32_t* a, const uint32_t* b) {
  const uint32_t own[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const uint32_t* words = emulator->shareInWarp(own, 6);
  const uint32_t lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
  const auto element = [&](uint32_t group, int word, int k) {
    const uint32_t bits = words[(4 * group + k % 8 / 2) * 8 + word] >> k % 2 * 16 & 0xffff;
    return IsHalf ? unpackHalf(bits) : bitCast<float>(bits << 16);
  };
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k)
      sums[i] +=
          element(lane / 4, k / 8 * 2 + i / 2, k) * element(lane % 4 * 2 + i % 2, 4 + k / 8, k);
  }
}

// ---- Dependent launch

inline void startNextKernel() {}
inline void waitForPreviousKernel() { emulator->waitForPreviousKernel(); }

// ---- Clusters

inline void clusterArrive() { emulator->clusterArrive(); }
inline void clusterWait() { emulator->clusterWait(); }
inline void mbarrierInit(uint64_t* mbarrier, uint32_t arrivals = 1) {
  emulator->mbarrierInit(mbarrier, arrivals);
}
inline void mbarrierInitFence() {}
inline void mbarrierExpect(uint64_t* mbarrier, uint32_t bytes) {
  emulator->mbarrierExpect(mbarrier, bytes);
}

inline void sendToPeer(uint32_t clusterRank, uint32_t* slot, uint32_t word, uint64_t* mbarrier) {
  emulator->sendToPeer(clusterRank, slot, word, mbarrier);
}

inline void mbarrierWait(uint64_t* mbarrier, uint32_t parity) {
  emulator->mbarrierWait(mbarrier, parity);
}
