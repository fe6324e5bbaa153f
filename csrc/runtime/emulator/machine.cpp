#include "runtime/emulator/machine.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <exception>
#include <vector>

#include "runtime/emulator/cluster.h"
#include "runtime/emulator/finding.h"
#include "support/containers.h"

namespace fuser::emulator {
namespace {

// A thread runs until it ends or must wait for others. When none can run and some have not ended,
// they would hang a GPU, or worse.
class Machine {
 public:
  Machine(const KernelSource& kernel, const EmulatedEntry& entry, const Device& device,
          const Launch& launch, WrittenBytes& written)
      : kernel_(kernel),
        entry_(entry),
        launch_(launch),
        global_(launch.regions, written),
        blockThreads_(kernel.threadsX * kernel.threadsY),
        threads_(static_cast<size_t>(blockThreads_) * kernel.clusterBlocks) {
    for (int clusterRank = 0; clusterRank < kernel.clusterBlocks; ++clusterRank) {
      Block& block = blocks_.emplace_back(kernel.sharedBytes, device.sharedBytesPerBlock);
      block.clusterRank = clusterRank;
      const int warps = ceilDiv(blockThreads_, kWarpSize);
      for (int i = 0; i < warps; ++i) block.warps.push_back({.number = clusterRank * warps + i});
    }
    for (int i = 0; i < count(threads_); ++i) {
      Thread& thread = threads_[i];
      thread.block = &blocks_[i / blockThreads_];
      thread.number = i % blockThreads_;
      thread.position =
          position(thread.number % kernel.threadsX, thread.number / kernel.threadsX, 0);
    }
    calls_.threads = position(kernel.threadsX, kernel.threadsY, 1);
    calls_.blocks = position(launch.blocksX, launch.blocksY, 1);
    bind<&Machine::read>(calls_.read);
    bind<&Machine::write>(calls_.write);
    calls_.dynamicShared = SharedMemory::dynamicArray;
    bind<&Machine::staticShared>(calls_.staticShared);
    bind<&Machine::cpAsync>(calls_.cpAsync);
    bind<&Machine::cpAsyncWait>(calls_.cpAsyncWait);
    bind<&Machine::failIndexCheck>(calls_.failIndexCheck);
    bind<&Machine::syncThreads>(calls_.syncThreads);
    bind<&Machine::syncWarp>(calls_.syncWarp);
    bind<&Machine::shuffle>(calls_.shuffle);
    bind<&Machine::shareInWarp>(calls_.shareInWarp);
    bind<&Machine::waitForPreviousKernel>(calls_.waitForPreviousKernel);
    bind<&Machine::clusterArrive>(calls_.clusterArrive);
    bind<&Machine::clusterWait>(calls_.clusterWait);
    bind<&Machine::mbarrierInit>(calls_.mbarrierInit);
    bind<&Machine::mbarrierExpect>(calls_.mbarrierExpect);
    bind<&Machine::sendToPeer>(calls_.sendToPeer);
    bind<&Machine::mbarrierWait>(calls_.mbarrierWait);
    bind<&Machine::mbarrierArrive>(calls_.mbarrierArrive);
    bind<&Machine::loadBox>(calls_.loadBox);
    bind<&Machine::wgmmaFence>(calls_.wgmmaFence);
    bind<&Machine::wgmma>(calls_.wgmma);
    bind<&Machine::wgmmaCommit>(calls_.wgmmaCommit);
    bind<&Machine::wgmmaWait>(calls_.wgmmaWait);
  }

  void run() {
    running = this;
    try {
      for (int64_t y = 0; y < launch_.blocksY; ++y) {
        for (int64_t x = 0; x < launch_.blocksX; x += kernel_.clusterBlocks) runCluster(x, y);
      }
    } catch (const Finding& finding) {
      const auto [blockX, blockY, blockZ] = current_->block->position;
      throw InternalError(str("emulator: in ", kernel_.name, ", thread (", current_->position.x,
                              ", ", current_->position.y, ") of block (", blockX, ", ", blockY,
                              ") ", finding.what()));
    }
  }

 private:
  static inline Machine* running = nullptr;

  static EmulatorCalls::Position position(int64_t x, int64_t y, unsigned z) {
    return {static_cast<unsigned>(x), static_cast<unsigned>(y), z};
  }

  // No exception can pass through a kernel's frames. The thread is left paused for good, and
  // runCluster throws in its place.
  template <auto Method, class Result, class... Arguments>
  static void bind(Result (*&call)(Arguments...)) {
    call = [](Arguments... arguments) -> Result {
      try {
        return (running->*Method)(arguments...);
      } catch (...) {
        running->failure_ = std::current_exception();
      }
      running->current_->fiber.pause();
      std::terminate();
    };
  }

  // ---- Scheduling

  void runCluster(int64_t x, int64_t y) {
    for (Block& block : blocks_) {
      block.position = position(x + block.clusterRank, y, 0);
      block.shared.startBlock();
      block.liveThreads = blockThreads_;
      block.inboxes.clear();
      block.deliveries.clear();
      block.peerEpochs.assign(blocks_.size(), 0);
    }
    arrivedThreads_ = 0;
    for (Thread& thread : threads_) {
      thread.arrivedAtCluster = thread.waitedForCluster = false;
      thread.mayBeEarly = kernel_.isDependent;
      thread.knowledge = {};
      step(thread);
      // Woken threads go first, so that few stacks are in use at once.
      while (!ready_.empty()) {
        Thread& next = *ready_.front();
        ready_.pop_front();
        step(next);
      }
    }
    for (Thread& thread : threads_) {
      current_ = &thread;
      FUSER_EXPECT(thread.status == Status::Ended, describeHang(thread));
    }
  }

  void step(Thread& thread) {
    current_ = &thread;
    calls_.thread = thread.position;
    calls_.block = thread.block->position;
    const bool ended = thread.fiber.resume(
        [] { running->entry_.runThread(&running->calls_, running->launch_.arguments.data()); });
    if (failure_) std::rethrow_exception(failure_);
    if (!ended) return;
    thread.status = Status::Ended;
    FUSER_EXPECT(!thread.mayBeEarly, "ends without waiting for the kernel before");
    FUSER_EXPECT(thread.copies.empty(), "ends without waiting for its asynchronous copies");
    FUSER_EXPECT(thread.wgmmas.isIdle(), "ends without waiting for its wgmmas");
    if (--thread.block->liveThreads > 0) return;
    for (const auto& [address, inbox] : thread.block->inboxes) {
      FUSER_EXPECT(inbox.arriving.empty() && inbox.arrived.empty(),
                   "ends its block while a peer can still write to its shared memory");
    }
  }

  void wait(Waiters& waiters, Status status) {
    waiters.push_back(current_);
    current_->status = status;
    current_->fiber.pause();
  }

  void wake(Waiters& waiters) {
    for (Thread* thread : waiters) {
      thread->status = Status::Ready;
      ready_.push_back(thread);
    }
    waiters.clear();
  }

  static std::string describeHang(const Thread& thread) {
    switch (thread.status) {
      case Status::AtBarrier:
        return str("waits at a divergent barrier on line ", thread.block->barrierLine, ": only ",
                   thread.block->atBarrier.size(), " threads of the block reach it");
      case Status::AtShuffle:
        return "waits at a divergent shuffle: not all the lanes of its warp reach it";
      case Status::AtCluster:
        return "waits at a divergent barrier: not all the threads of the cluster call "
               "clusterArrive";
      default:
        return "waits at an mbarrier for a message that no peer sends, or an arrival that never "
               "comes";
    }
  }

  // ---- Memory

  SharedMemory& shared() const { return current_->block->shared; }
  Deliveries& deliveries() const { return current_->block->deliveries; }
  Warp& warp() const { return current_->block->warps[current_->number / kWarpSize]; }
  uint32_t laneBit() const { return 1U << current_->number % kWarpSize; }

  void read(void* value, const void* address, int bytes, int alignment) {
    if (SharedMemory::owns(address)) {
      shared().read(current_->number, value, address, bytes, alignment);
      if (deliveries().empty()) return;
      deliveries().noteRead(address, warp().number, shared().epoch());
      warp().readers |= laneBit();
    } else {
      global_.checkRead(address, bytes, alignment, current_->mayBeEarly);
      std::memcpy(value, address, bytes);
    }
  }

  void write(void* address, const void* value, int bytes, int alignment) {
    if (SharedMemory::owns(address)) {
      shared().write(current_->number, address, value, bytes, alignment);
    } else {
      global_.checkWrite(address, bytes, alignment, current_->mayBeEarly);
      std::memcpy(address, value, bytes);
    }
  }

  char* staticShared(const void* owner, int bytes) {
    if (!contains(staticOwners_, owner)) {
      staticOwners_.push_back(owner);
      for (Block& block : blocks_) block.shared.addStaticArray(bytes);
    }
    return SharedMemory::staticArray(indexOf(staticOwners_, owner));
  }

  void cpAsync(void* to, const void* from, int bytes) {
    global_.checkRead(from, bytes, bytes, current_->mayBeEarly);
    shared().cpAsync(current_->number, to, from, bytes);
    current_->copies.emplace_back(to, bytes);
  }

  void cpAsyncWait() {
    for (const auto& [address, bytes] : current_->copies) {
      shared().finishCopy(current_->number, address, bytes);
    }
    current_->copies.clear();
  }

  void failIndexCheck(long long index, long long extent) const {
    throw std::out_of_range(str("index ", index, " is out of bounds for a dimension with size ",
                                extent, " in ", kernel_.name));
  }

  // ---- Warps and blocks

  void syncThreads(int line) {
    Block& block = *current_->block;
    FUSER_EXPECT(block.atBarrier.empty() || block.barrierLine == line,
                 "reaches a divergent barrier on line ", line, " while others wait on line ",
                 block.barrierLine);
    block.barrierLine = line;
    if (count(block.atBarrier) + 1 < blockThreads_) {
      wait(block.atBarrier, Status::AtBarrier);
    } else {
      block.shared.passBarrier();
      wake(block.atBarrier);
    }
  }

  unsigned shuffle(unsigned lanes, unsigned word, int keptBits, int flippedBits) {
    const int lane = current_->number % kWarpSize;
    const int width = std::min(kWarpSize, blockThreads_ - (current_->number - lane));
    const int source = (lane & keptBits) ^ flippedBits;
    FUSER_EXPECT(lanes == ~0U >> (kWarpSize - width) && source < width, "shuffles from lane ",
                 source, " with the mask ", lanes, " in a warp of ", width, " lanes");
    return shareInWarp(&word, 1)[ptrdiff_t{source} * Warp::kLaneWords];
  }

  // Returns whether this lane is the last to come. It then goes on before the others.
  bool waitForWarp() {
    const int first = current_->number / kWarpSize * kWarpSize;
    if (count(warp().waiters) + 1 < std::min(kWarpSize, blockThreads_ - first)) {
      wait(warp().waiters, Status::AtShuffle);
      return false;
    }
    wake(warp().waiters);
    noteMeeting();
    return true;
  }

  void noteMeeting() const {
    warp().metEpoch = shared().startEpoch();
    warp().readers = 0;
  }

  void syncWarp() {
    if (waitForWarp()) shared().passWarpBarrier(current_->number / kWarpSize);
  }

  const unsigned* shareInWarp(const unsigned* own, int ownCount) {
    auto& words = warp().words[warp().current];
    const ptrdiff_t lane = current_->number % kWarpSize;
    std::copy_n(own, ownCount, words.begin() + lane * Warp::kLaneWords);
    if (waitForWarp()) warp().current ^= 1;
    return words.data();
  }

  void waitForPreviousKernel() { current_->mayBeEarly = false; }

  // ---- Clusters

  void clusterArrive() {
    FUSER_EXPECT(!current_->arrivedAtCluster, "calls clusterArrive twice");
    current_->arrivedAtCluster = true;
    if (++arrivedThreads_ == count(threads_)) wake(atCluster_);
  }

  void clusterWait() {
    FUSER_EXPECT(current_->arrivedAtCluster && !current_->waitedForCluster,
                 "calls clusterWait twice, or before clusterArrive");
    current_->waitedForCluster = true;
    if (arrivedThreads_ < count(threads_)) wait(atCluster_, Status::AtCluster);
  }

  void mbarrierInit(void* address, unsigned arrivals) {
    FUSER_EXPECT(!current_->arrivedAtCluster, "initializes an mbarrier after clusterArrive");
    current_->block->inboxes[address] = {Mbarrier(static_cast<int>(arrivals))};
  }

  static Inbox& findInbox(Block& block, void* address) {
    const auto found = block.inboxes.find(address);
    FUSER_EXPECT(found != block.inboxes.end(), "uses an mbarrier that was not initialized");
    return found->second;
  }

  Block& findPeer(unsigned clusterRank) {
    FUSER_EXPECT(current_->waitedForCluster, "sends to a peer before clusterWait");
    FUSER_EXPECT(clusterRank < blocks_.size(), "sends to cluster rank ", clusterRank,
                 " in a cluster of ", blocks_.size());
    FUSER_EXPECT(blocks_[clusterRank].liveThreads > 0, "sends to a block that has ended");
    return blocks_[clusterRank];
  }

  // The reads that this thread knows to be over, those of its own warp too.
  const Clock& knownReads() {
    if ((warp().readers & ~laneBit()) == 0) noteMeeting();
    advance(current_->knowledge.clock, warp().number, warp().metEpoch);
    return current_->knowledge.clock;
  }

  void endPhase(Inbox& inbox) {
    FUSER_EXPECT(inbox.arrived.empty(), "ends an mbarrier's phase in a race with the phase before");
    inbox.arrived.swap(inbox.arriving);
    wake(inbox.waiters);
  }

  void mbarrierExpect(void* address, unsigned bytes) {
    Inbox& inbox = findInbox(*current_->block, address);
    if (inbox.mbarrier.arrive(knownReads(), bytes)) endPhase(inbox);
  }

  void mbarrierArrive(unsigned clusterRank, void* address) {
    Inbox& inbox = findInbox(findPeer(clusterRank), address);
    if (inbox.mbarrier.arrive(knownReads(), 0)) endPhase(inbox);
  }

  void sendToPeer(unsigned clusterRank, void* slot, unsigned word, void* address) {
    const Block& own = *current_->block;
    Block& peer = findPeer(clusterRank);
    Inbox& inbox = findInbox(peer, address);
    uint32_t settled = &peer == &own ? own.shared.barrierEpoch() : own.peerEpochs[clusterRank];
    if (peer.deliveries.wasRead(slot) && peer.deliveries.isFree(slot, knownReads()))
      settled = UINT32_MAX;
    peer.shared.startDelivery(settled, slot, &word, sizeof(word));
    peer.deliveries.start(slot, inbox.mbarrier);
    inbox.arriving.push_back({slot, own.clusterRank, own.shared.barrierEpoch()});
    if (inbox.mbarrier.receive(sizeof(word))) endPhase(inbox);
  }

  void mbarrierWait(void* address, unsigned parity) {
    Block& block = *current_->block;
    Inbox& inbox = findInbox(block, address);
    if (inbox.mbarrier.phase() % 2 == parity) wait(inbox.waiters, Status::AtMbarrier);
    FUSER_EXPECT(inbox.mbarrier.phase() % 2 != parity,
                 "waits for a phase of an mbarrier in a race with the phase after");
    inbox.mbarrier.inform(current_->knowledge);
    for (const Inbox::Message& message : inbox.arrived) {
      block.shared.finishDelivery(message.slot, sizeof(unsigned));
      block.peerEpochs[message.sender] =
          std::max(block.peerEpochs[message.sender], message.senderEpoch);
    }
    inbox.arrived.clear();
  }

  // ---- TMA and wgmma

  void loadBox(void* to, const void* map, int x, int y, void* address, bool toBoth) {
    const auto box = fetchBox(*static_cast<const Matrix*>(map), x, y, global_);
    for (const int rank : toBoth ? std::vector{0, 1} : std::vector{current_->block->clusterRank}) {
      Block& block = toBoth ? findPeer(rank) : *current_->block;
      Inbox& inbox = findInbox(block, address);
      block.shared.writeBox(to, box);
      for (int offset = 0; offset < kBoxBytes; offset += kSwizzleBytes) {
        const char* piece = static_cast<char*>(to) + offset;
        FUSER_EXPECT(block.deliveries.isFree(piece, knownReads()),
                     "loads a box in a race with a wgmma that reads the one before");
        block.deliveries.start(piece, inbox.mbarrier);
      }
      if (inbox.mbarrier.receive(kBoxBytes)) endPhase(inbox);
    }
  }

  void wgmmaFence() { current_->wgmmas.fence(); }
  void wgmmaCommit() { current_->wgmmas.commit(); }

  void wgmma(EmulatorCalls::Wgmma operands) {
    const int inWarpgroup = current_->number % (4 * kWarpSize);
    for (const void* piece : current_->wgmmas.start(operands, inWarpgroup, shared())) {
      FUSER_EXPECT(deliveries().isComplete(piece, current_->knowledge),
                   "multiplies a box before waiting for its mbarrier");
      deliveries().noteRead(piece, warp().number, Deliveries::kStillReading);
    }
  }

  void wgmmaWait(int pendingGroups) {
    for (const void* piece : current_->wgmmas.wait(pendingGroups))
      deliveries().noteRead(piece, warp().number, shared().epoch());
    waitForWarp();
  }

  const KernelSource& kernel_;
  const EmulatedEntry& entry_;
  const Launch& launch_;
  EmulatorCalls calls_{};
  GlobalMemory global_;
  std::vector<const void*> staticOwners_;

  int blockThreads_;
  std::deque<Block> blocks_;  // of one cluster
  std::vector<Thread> threads_;
  std::deque<Thread*> ready_;
  Thread* current_ = nullptr;
  std::exception_ptr failure_;
  int arrivedThreads_ = 0;
  Waiters atCluster_;
};

}  // namespace

void runGrid(const KernelSource& kernel, const EmulatedEntry& entry, const Device& device,
             const Launch& launch, WrittenBytes& written) {
  Machine(kernel, entry, device, launch, written).run();
}

}  // namespace fuser::emulator
