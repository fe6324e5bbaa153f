// The instructions of matmul.cuh, which need sm_90a. host_hopper_intrinsics.cuh is the emulator's
// twin of this file.

// A CUtensorMap: a matrix of 16-bit elements, from which TMA loads boxes of 64 x 64.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// The dynamic shared memory of a kernel that has no static. A swizzle repeats after 1,024 bytes.
FUSER_DEVICE char* alignedShared() {
  extern __shared__ Access<1024> alignedSharedMemory[];
  return reinterpret_cast<char*>(alignedSharedMemory);
}

// Returns what the counter held before.
FUSER_DEVICE uint32_t increment(uint32_t* global) { return atomicAdd(global, 1u); }

// ---- Warps and warpgroups

FUSER_DEVICE void syncWarp() { __syncwarp(); }

// True in one lane. Unlike a test of the lane's number, it tells ptxas that it is only one.
FUSER_DEVICE bool electOne() {
  uint32_t isElected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(isElected));
  return isElected;
}

// Each thread of the warpgroup has that many from here on. Taking waits until others have given.
template <int Registers>
FUSER_DEVICE void giveRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers) : "memory");
}

template <int Registers>
FUSER_DEVICE void takeRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers) : "memory");
}

// Stores four matrices of 8 x 8. Of matrix i, a lane has in words[i] two elements of row lane / 4,
// from column lane % 4 * 2 on. It gives the address of row lane % 8 of matrix lane / 8.
FUSER_DEVICE void storeMatrices(void* row, const uint32_t* words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(sharedAddress(row)),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

// ---- TMA

// Counts as one arrival at that block's copy of the mbarrier.
FUSER_DEVICE void mbarrierArrive(uint32_t clusterRank, uint64_t* mbarrier) {
  asm volatile(
      "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peerAddress(mbarrier, clusterRank))
      : "memory");
}

// Starts to copy the box whose first element is `x` along line `y`, with zeros outside the matrix,
// and counts its bytes in the mbarrier. In each line of 128 bytes, the piece of 16 at position p
// goes to p ^ line % 8. With `ToBoth`, all that happens in both blocks of the cluster.
#define FUSER_LOAD_BOX(suffix, mask)                                                       \
  asm volatile(                                                                            \
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes" suffix \
      " [%0], [%1, {%2, %3}], [%4]" mask ";" ::"r"(sharedAddress(shared)),                 \
      "l"(&map), "r"(x), "r"(y), "r"(sharedAddress(mbarrier)), "h"(uint16_t{0b11})         \
      : "memory")
template <bool ToBoth>
FUSER_DEVICE void loadBox(void* shared, const TensorMap& map, uint32_t x, uint32_t y,
                          uint64_t* mbarrier) {
  if constexpr (ToBoth) {
    FUSER_LOAD_BOX(".multicast::cluster", ", %5");
  } else {
    FUSER_LOAD_BOX("", "");
  }
}

// ---- wgmma

// It must stand between other uses of the sums and a wgmma.
FUSER_DEVICE void wgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

#define FUSER_SUMS_2(i) "+f"(sums[i]), "+f"(sums[i + 1])
#define FUSER_SUMS_8(i) \
  FUSER_SUMS_2(i), FUSER_SUMS_2(i + 2), FUSER_SUMS_2(i + 4), FUSER_SUMS_2(i + 6)
#define FUSER_SUMS_32(i) \
  FUSER_SUMS_8(i), FUSER_SUMS_8(i + 8), FUSER_SUMS_8(i + 16), FUSER_SUMS_8(i + 24)
#define FUSER_SUMS FUSER_SUMS_32(0), FUSER_SUMS_32(32), FUSER_SUMS_32(64), FUSER_SUMS_32(96)
// "%30, %31, %32, %33, %34, %35, %36, %37" for "3", and the same up to %39.
#define FUSER_EIGHT(tens) \
  "%" tens "0, %" tens "1, %" tens "2, %" tens "3, %" tens "4, %" tens "5, %" tens "6, %" tens "7"
#define FUSER_TEN(tens) FUSER_EIGHT(tens) ", %" tens "8, %" tens "9, "
// clang-format off
#define FUSER_WGMMA(type)                                                                  \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %130, 0;"                             \
               "wgmma.mma_async.sync.aligned.m64n256k16.f32" type type " {"                \
               FUSER_TEN("") FUSER_TEN("1") FUSER_TEN("2") FUSER_TEN("3") FUSER_TEN("4")   \
               FUSER_TEN("5") FUSER_TEN("6") FUSER_TEN("7") FUSER_TEN("8") FUSER_TEN("9")  \
               FUSER_TEN("10") FUSER_TEN("11") FUSER_EIGHT("12")                           \
               "}, %128, %129, adds, 1, 1, %131, %132; }"                                  \
               : FUSER_SUMS                                                                \
               : "l"(a), "l"(b), "r"(uint32_t{adds}), "n"(int{!AIsAlongK}), "n"(int{!BIsAlongK}))
// clang-format on

// A warpgroup starts a[64, 16] times b[256, 16], which descriptors place in shared memory. Each
// warp gets 16 rows. In sums[4 * j] on, a lane has what an mma would give it of the columns from
// 8 * j on.
template <bool IsHalf, bool AIsAlongK, bool BIsAlongK>
FUSER_DEVICE void wgmma(float (&sums)[128], uint64_t a, uint64_t b, bool adds) {
  if constexpr (IsHalf) {
    FUSER_WGMMA(".f16");
  } else {
    FUSER_WGMMA(".bf16");
  }
}

// Makes a group of the wgmmas since the last, and waits for all the groups before it.
FUSER_DEVICE void wgmmaCommit() {
  asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

// Waits for every group. Only then may the sums be read.
FUSER_DEVICE void wgmmaWait(float (&sums)[128]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : FUSER_SUMS::"memory");
}
