// The emulator's twin of hopper_intrinsics.cuh, which says what each function does.

struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

inline char* alignedShared() { return dynamicShared(); }

inline uint32_t sharedAddress(const void* pointer) {
  return static_cast<const char*>(pointer) - dynamicShared();
}

inline uint32_t increment(uint32_t* global) {
  const uint32_t old = readMemory(global);
  writeMemory(global, old + 1);
  return old;
}

// ---- Warps and warpgroups

inline void syncWarp() { emulator->syncWarp(); }
inline bool electOne() { return shuffleFrom(~0u, threadIdx.x, 0, 32) == threadIdx.x; }

template <int Registers>
inline void giveRegisters() {}
template <int Registers>
inline void takeRegisters() {}

inline void storeMatrices(void* row, const uint32_t* words) {
  const uint32_t lane = threadIdx.x % 32, *all = emulator->shareInWarp(words, 4);
  Access<16> elements;
  for (int i = 0; i < 4; ++i) elements.words[i] = all[(lane % 8 * 4 + i) * 8 + lane / 8];
  writeMemory(static_cast<Access<16>*>(row), elements);
}

// ---- TMA

inline void mbarrierArrive(uint32_t clusterRank, uint64_t* mbarrier) {
  emulator->mbarrierArrive(clusterRank, mbarrier);
}

template <bool ToBoth>
inline void loadBox(void* shared, const TensorMap& map, uint32_t x, uint32_t y,
                    uint64_t* mbarrier) {
  emulator->loadBox(shared, &map, x, y, mbarrier, ToBoth);
}

// ---- wgmma

inline void wgmmaFence() { emulator->wgmmaFence(); }

template <bool IsHalf, bool AIsAlongK, bool BIsAlongK>
inline void wgmma(float (&sums)[128], uint64_t a, uint64_t b, bool adds) {
  emulator->wgmma({sums, {a, b}, {AIsAlongK, BIsAlongK}, IsHalf, adds});
}

inline void wgmmaCommit() { emulator->wgmmaCommit(), emulator->wgmmaWait(1); }
inline void wgmmaWait(float (&)[128]) { emulator->wgmmaWait(0); }
