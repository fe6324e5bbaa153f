// What an emulated kernel asks of the emulator. Both sides compile this file, so it uses only the
// language's own types. It is pasted before each kernel, where `#pragma once` means nothing.
#ifndef FUSER_EMULATOR_CALLS_H
#define FUSER_EMULATOR_CALLS_H

struct EmulatorCalls {
  struct Position {
    unsigned x, y, z;
  };
  // Of the thread that is running.
  Position thread, block, threads, blocks;

  void (*read)(void* value, const void* address, int bytes, int alignment);
  void (*write)(void* address, const void* value, int bytes, int alignment);
  char* (*dynamicShared)();
  char* (*staticShared)(const void* owner, int bytes);
  void (*cpAsync)(void* shared, const void* global, int bytes);
  void (*cpAsyncWait)();
  void (*failIndexCheck)(long long index, long long extent);

  void (*syncThreads)(int line);
  void (*syncWarp)();
  unsigned (*shuffle)(unsigned lanes, unsigned word, int keptBits, int flippedBits);

  void (*waitForPreviousKernel)();
  // Each lane gives that many words, and gets those of all the lanes, 8 words apart.
  const unsigned* (*shareInWarp)(const unsigned* words, int count);

  void (*clusterArrive)();
  void (*clusterWait)();
  void (*mbarrierInit)(void* mbarrier, unsigned arrivals);
  void (*mbarrierExpect)(void* mbarrier, unsigned bytes);
  void (*sendToPeer)(unsigned clusterRank, void* slot, unsigned word, void* mbarrier);
  void (*mbarrierWait)(void* mbarrier, unsigned parity);
  void (*mbarrierArrive)(unsigned clusterRank, void* mbarrier);

  struct Wgmma {
    float* sums;
    unsigned long long descriptors[2];  // NOLINT(modernize-avoid-c-arrays)
    bool isAlongK[2];                   // NOLINT(modernize-avoid-c-arrays)
    bool isHalf, adds;
  };
  void (*loadBox)(void* shared, const void* map, int x, int y, void* mbarrier, bool toBoth);
  void (*wgmmaFence)();
  void (*wgmma)(Wgmma operands);
  void (*wgmmaCommit)();
  void (*wgmmaWait)(int pendingGroups);
};

// All that a kernel's library exports, under the name fuserKernel.
struct EmulatedEntry {
  int parameters;
  int slots;  // of 8 bytes
  int parameterBytes;
  void (*runThread)(const EmulatorCalls* calls, const void* arguments);
};

#endif
