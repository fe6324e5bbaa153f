// Every instruction and keyword that only a GPU has. host_intrinsics.cuh is the emulator's twin of
// this file, and all other headers serve both. Needs sm_80; the cluster functions need sm_90.

#define FUSER_DEVICE __device__ __forceinline__
#define FUSER_KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
// A parameter that is indexed at run time. Without this, each thread copies it to local memory.
#define FUSER_IN_PLACE const __grid_constant__
#define FUSER_PRAGMA(text) _Pragma(#text)
#define FUSER_UNROLL FUSER_PRAGMA(unroll)
#define FUSER_UNROLL_BY(factor) FUSER_PRAGMA(unroll factor)
#define FUSER_UNROLL_SOME FUSER_PRAGMA(unroll 4)
#define FUSER_NO_UNROLL FUSER_PRAGMA(unroll 1)

// ---- Numbers

template <class To, class From>
FUSER_DEVICE To bitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

#define FUSER_UNARY(name, instruction)              \
  FUSER_DEVICE float name(float x) {                \
    float y;                                        \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                       \
  }
#define FUSER_BINARY(name, instruction)                         \
  FUSER_DEVICE float name(float a, float b) {                   \
    float y;                                                    \
    asm(instruction " %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); \
    return y;                                                   \
  }

// These two take subnormal arguments and results for zero, which makes each one instruction.
FUSER_UNARY(ex2Approx, "ex2.approx.ftz.f32")
FUSER_UNARY(rcpApprox, "rcp.approx.ftz.f32")
FUSER_UNARY(rsqrtApprox, "rsqrt.approx.f32")
FUSER_UNARY(sqrtApprox, "sqrt.approx.f32")
FUSER_UNARY(lg2Approx, "lg2.approx.f32")
FUSER_UNARY(tanhApprox, "tanh.approx.f32")
FUSER_BINARY(divApprox, "div.full.f32")
// NaN wins, and +0 is greater than -0.
FUSER_BINARY(maxNan, "max.NaN.f32")
FUSER_BINARY(minNan, "min.NaN.f32")

FUSER_DEVICE uint32_t mulHigh(uint32_t a, uint32_t b) { return __umulhi(a, b); }

FUSER_DEVICE float unpackHalf(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

FUSER_DEVICE uint32_t packHalves(float low, float high) {
  uint32_t word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

FUSER_DEVICE uint32_t packBFloat16s(float low, float high) {
  uint32_t word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

// a * b + c, of the two 16-bit floats in each word, with one rounding.
template <bool IsHalf>
FUSER_DEVICE uint32_t fmaOfPairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t word;
  if constexpr (IsHalf) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(word) : "r"(a), "r"(b), "r"(c));
  }
  return word;
}

// Whether the next two exist. They are templates, so that only a kernel that calls them needs that.
constexpr bool kConvertsFloat8 = __CUDA_ARCH__ >= 890;

// Two floats as two bytes, saturated.
template <int FractionBits>
FUSER_DEVICE uint32_t packFloat8Pair(float low, float high) {
  uint16_t pair;
  if constexpr (FractionBits == 3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class S>
FUSER_DEVICE uint32_t halvesOfE4M3Pair(uint16_t pair) {
  uint32_t halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}

// Makes the compiler forget what it knows of the word.
FUSER_DEVICE void makeOpaque(uint32_t& word) { asm volatile("" : "+r"(word)); }

// The host could write to it, so no compiler may assume its value.
template <class T>
__constant__ T unknownZero = 0;

// The same integer, with its origin hidden from ptxas too, at the cost of one instruction. ptxas
// (12.8 to 13.3 at least) has two faults that this keeps it from:
// - For sm_90 and sm_100 it merges max(max(a, -b), c) into one instruction, without the sign.
// - A 16-bit negation or absolute value that is then widened does not wrap at the least value.
template <class T>
FUSER_DEVICE T opaque(T x) {
  uint32_t low = static_cast<uint32_t>(x);
  asm("or.b32 %0, %0, %1;" : "+r"(low) : "r"(unknownZero<uint32_t>));
  return static_cast<T>((x & ~0xffffffffll) | low);
}

// ---- Memory

template <class T>
FUSER_DEVICE T readMemory(const T* address) {
  return *address;
}

// From global memory, past the L1 cache. The compiler also leaves such loads where they stand.
FUSER_DEVICE Access<16> readOnce(const Access<16>* global) {
  Access<16> to;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to.words[0]), "=r"(to.words[1]), "=r"(to.words[2]), "=r"(to.words[3])
               : "l"(__cvta_generic_to_global(global))
               : "memory");
  return to;
}

template <class T>
FUSER_DEVICE void writeMemory(T* address, const T& value) {
  *address = value;
}

// To global memory, in one instruction. With 64-bit indices, the compiler may store word by word.
template <int Bytes>
FUSER_DEVICE void writeAtOnce(Access<Bytes>* global, const Access<Bytes>& value) {
  const size_t address = __cvta_generic_to_global(global);
  const uint32_t* words = value.words;
  if constexpr (Bytes == 16) {
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(words[0]),
                 "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else if constexpr (Bytes == 8) {
    asm volatile("st.global.v2.u32 [%0], {%1, %2};" ::"l"(address), "r"(words[0]), "r"(words[1])
                 : "memory");
  } else {
    *global = value;
  }
}

template <class T>
FUSER_DEVICE void addToMemory(T* global, T value) {
  atomicAdd(global, value);
}

template <class T>
FUSER_DEVICE void raiseMemory(T* global, T value) {
  atomicMax(global, value);
}

// Replaces the integer by `update` of it, atomically.
template <class Bits, class Update>
FUSER_DEVICE void updateMemory(Bits* global, Update update) {
  Bits seen = *global, assumed;
  do {
    assumed = seen;
    seen = atomicCAS(global, assumed, update(assumed));
  } while (seen != assumed);
}

// Adds Count packed floats of that many Bytes, each atomically. Those of 2 bytes are bfloat16
// unless IsHalf. From sm_90 on, one instruction takes them all.
#define FUSER_RED(suffix, operands, ...)                    \
  asm volatile("red.global.add" suffix " [%0], " operands   \
               ";" ::"l"(__cvta_generic_to_global(global)), \
               __VA_ARGS__                                  \
               : "memory")
#define FUSER_RED_WORDS(rounding, type, kind, word)                                               \
  if constexpr (kWords == 1) FUSER_RED(rounding type, "%1", kind(word(0)));                       \
  if constexpr (kWords == 2)                                                                      \
    FUSER_RED(rounding ".v2" type, "{%1, %2}", kind(word(0)), kind(word(1)));                     \
  if constexpr (kWords == 4)                                                                      \
  FUSER_RED(rounding ".v4" type, "{%1, %2, %3, %4}", kind(word(0)), kind(word(1)), kind(word(2)), \
            kind(word(3)))
template <int Count, int Bytes, bool IsHalf>
FUSER_DEVICE void addFloats(void* global, const uint32_t* words) {
  constexpr int kWords = Count * Bytes / 4;
  const auto bits = [&](int w) { return words[w]; };
  const auto real = [&](int w) { return bitCast<float>(words[w]); };
  if constexpr (kWords == 0) {
    // The GPU adds only pairs, so the neighbour gets -0. Allocations are whole words.
    const uint64_t address = reinterpret_cast<uint64_t>(global);
    const uint32_t pair = address & 2 ? words[0] << 16 | 0x8000 : 0x80000000 | words[0];
    addFloats<2, 2, IsHalf>(reinterpret_cast<void*>(address & ~3ull), &pair);
  } else if constexpr (kWords > 1 && __CUDA_ARCH__ < 900) {
    FUSER_UNROLL for (int w = 0; w < kWords; ++w) {
      addFloats<4 / Bytes, Bytes, IsHalf>(static_cast<uint32_t*>(global) + w, words + w);
    }
  } else if constexpr (Bytes == 4) {
    FUSER_RED_WORDS("", ".f32", "f", real);
  } else if constexpr (IsHalf) {
    FUSER_RED_WORDS(".noftz", ".f16x2", "r", bits);
  } else if constexpr (__CUDA_ARCH__ >= 900) {
    FUSER_RED_WORDS(".noftz", ".bf16x2", "r", bits);
  } else {
    updateMemory(static_cast<uint32_t*>(global), [&](uint32_t old) {
      return packBFloat16s(bitCast<float>(old << 16) + bitCast<float>(words[0] << 16),
                           bitCast<float>(old & ~0xffffu) + bitCast<float>(words[0] & ~0xffffu));
    });
  }
}

FUSER_DEVICE char* dynamicShared() {
  extern __shared__ Access<16> dynamicSharedMemory[];
  return reinterpret_cast<char*>(dynamicSharedMemory);
}

// One array of shared memory for each set of template arguments.
template <class T, int Count, class Owner>
FUSER_DEVICE T* staticShared() {
  __shared__ T array[Count];
  return array;
}

FUSER_DEVICE uint32_t sharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <int Bytes>
FUSER_DEVICE void cpAsync(void* shared, const void* global) {
  if constexpr (Bytes == 16) {  // only this size can pass by the L1 cache
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(sharedAddress(shared)),
                 "l"(__cvta_generic_to_global(global))
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(sharedAddress(shared)),
                 "l"(__cvta_generic_to_global(global)), "n"(Bytes)
                 : "memory");
  }
}

// Asks for the address's line in the L2 cache. Nothing waits for it.
FUSER_DEVICE void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// Waits for the copies that this thread has started.
FUSER_DEVICE void cpAsyncWait() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A template, so that kernels that do not call it carry none of its strings.
template <class Index>
FUSER_DEVICE void failIndexCheck(Index, int64_t) {
  __assertfail("index out of bounds", "torch_fuser", 0, "checkIndex", sizeof(char));
  __builtin_unreachable();
}

// ---- Warps and blocks

FUSER_DEVICE void syncThreads() { __syncthreads(); }

// `lanes` names all the threads that the warp has.
FUSER_DEVICE uint32_t shuffleXor(uint32_t lanes, uint32_t word, int distance) {
  return __shfl_xor_sync(lanes, word, distance);
}

// The word of the lane `source` in this lane's group of `width`.
FUSER_DEVICE uint32_t shuffleFrom(uint32_t lanes, uint32_t word, int source, int width) {
  return __shfl_sync(lanes, word, source, width);
}

FUSER_DEVICE bool anyInWarp(bool value) { return __any_sync(~0u, value); }

// sums += a[16, 16] times b[16, 8], in float16 or bfloat16. With g = lane / 4 and t = lane % 4, a
// lane has two elements along K in each word: a[0] of row g and a[1] of row g + 8 from 2t on, a[2]
// and a[3] likewise from 2t + 8 on, and b[0] and b[1] of column g from 2t and 2t + 8 on. It gets
// the columns 2t and 2t + 1, of row g and then of row g + 8. It is volatile, so that it never sinks
// into a branch that only some lanes take.
#define FUSER_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32" type type                      \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
template <bool IsHalf>
FUSER_DEVICE void mma(float* sums, const uint32_t* a, const uint32_t* b) {
  if constexpr (IsHalf) {
    FUSER_MMA(".f16");
  } else {
    FUSER_MMA(".bf16");
  }
}

// ---- Dependent launch, from sm_90 on

// Lets the next kernel of the stream start, once every block has called it.
FUSER_DEVICE void startNextKernel() {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

// Returns when the kernel before has ended and its stores can be seen. The compiler moves a load
// through a __restrict__ pointer across it, so a kernel that calls it has none.
FUSER_DEVICE void waitForPreviousKernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// ---- Clusters
//
// An mbarrier lies in shared memory. A phase of it ends when it has had its number of arrivals,
// and all the bytes that they expect, in any order. mbarrierExpect is an arrival.

// Tells the peers that this block runs and has initialized its mbarriers.
FUSER_DEVICE void clusterArrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
FUSER_DEVICE void clusterWait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

FUSER_DEVICE void mbarrierInit(uint64_t* mbarrier, uint32_t arrivals = 1) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(sharedAddress(mbarrier)),
               "r"(arrivals)
               : "memory");
}

// Orders this thread's mbarrierInit calls before its clusterArrive, which alone orders nothing.
FUSER_DEVICE void mbarrierInitFence() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

FUSER_DEVICE void mbarrierExpect(uint64_t* mbarrier, uint32_t bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(sharedAddress(mbarrier)),
      "r"(bytes)
      : "memory");
}

FUSER_DEVICE uint32_t peerAddress(const void* pointer, uint32_t clusterRank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(sharedAddress(pointer)), "r"(clusterRank));
  return address;
}

// Writes to the peer's copy of `slot`, and counts 4 bytes in the peer's copy of `mbarrier`.
FUSER_DEVICE void sendToPeer(uint32_t clusterRank, uint32_t* slot, uint32_t word,
                             uint64_t* mbarrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          peerAddress(slot, clusterRank)),
      "r"(word), "r"(peerAddress(mbarrier, clusterRank))
      : "memory");
}

// Waits for the end of the latest even (0) or odd (1) phase.
FUSER_DEVICE void mbarrierWait(uint64_t* mbarrier, uint32_t parity) {
  uint32_t done;
  do {
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(sharedAddress(mbarrier)), "r"(parity)
        : "memory");
  } while (!done);
}
