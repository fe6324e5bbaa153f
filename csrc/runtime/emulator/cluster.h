// The state of the threads, warps and blocks of the cluster that is running.
#pragma once

#include <array>
#include <map>
#include <vector>

#include "codegen/device/emulator_calls.h"
#include "runtime/emulator/fiber.h"
#include "runtime/emulator/mbarrier.h"
#include "runtime/emulator/shared_memory.h"
#include "runtime/emulator/tensor_cores.h"

namespace fuser::emulator {

enum class Status : uint8_t { Ready, AtBarrier, AtShuffle, AtCluster, AtMbarrier, Ended };

struct Block;

struct Thread {
  Fiber fiber;
  Block* block = nullptr;
  int number = 0;  // within the block
  EmulatorCalls::Position position{};
  Status status = Status::Ready;
  bool arrivedAtCluster = false;
  bool waitedForCluster = false;
  bool mayBeEarly = false;                    // the kernel before may still be running
  std::vector<std::pair<void*, int>> copies;  // in flight
  Knowledge knowledge;
  WgmmaQueue wgmmas;
};

using Waiters = std::vector<Thread*>;

struct Warp {
  static constexpr int kLaneWords = 8;
  int number = 0;  // within the cluster
  // Shuffles alternate between two sets, as a fast lane may begin the next before all have read.
  std::array<std::array<uint32_t, size_t{kWarpSize} * kLaneWords>, 2> words{};
  int current = 0;
  Waiters waiters;
  // A lane that arrives at an mbarrier speaks for the others, up to the epoch in which they last
  // met.
  uint32_t metEpoch = 0;
  uint32_t readers = 0;  // the lanes that have read shared memory since
};

// An mbarrier, with the words that peers send through it.
struct Inbox {
  struct Message {
    void* slot;
    int sender;
    uint32_t senderEpoch;
  };
  Mbarrier mbarrier;
  std::vector<Message> arriving;  // in this phase
  std::vector<Message> arrived;   // in the last, until a thread has waited for them
  Waiters waiters;
};

struct Block {
  Block(int sharedBytes, int sharedLimit) : shared(sharedBytes, sharedLimit) {}

  int clusterRank = 0;
  EmulatorCalls::Position position{};
  SharedMemory shared;
  std::vector<Warp> warps;
  int liveThreads = 0;
  Waiters atBarrier;
  int barrierLine = 0;
  std::map<void*, Inbox> inboxes;
  Deliveries deliveries;
  // For each peer, the epoch of its last barrier when it last sent to us. Earlier accesses are
  // over.
  std::vector<uint32_t> peerEpochs;
};

}  // namespace fuser::emulator
