// An mbarrier, and the order that it puts among warps that share no barrier.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace fuser::emulator {

// For each warp of the cluster, an epoch of its block. A warp that it is too short for has 0.
using Clock = std::vector<uint32_t>;
void advance(Clock& clock, int warp, uint32_t epoch);

class Mbarrier;

// What a thread has learned by waiting for mbarriers.
struct Knowledge {
  Clock clock;                                // each warp's reads before that epoch are over
  std::map<const Mbarrier*, int64_t> phases;  // that have ended
};

class Mbarrier {
 public:
  explicit Mbarrier(int arrivals = 1) : arrivals_(arrivals), missingArrivals_(arrivals) {}

  int64_t phase() const { return phase_; }
  // Both say whether they have ended the phase.
  bool arrive(const Clock& known, int64_t expectedBytes);
  bool receive(int64_t bytes);
  // Tells a thread what those knew who arrived in the phases that have ended.
  void inform(Knowledge& waiter) const;

 private:
  int arrivals_;
  int missingArrivals_;
  int64_t missingBytes_ = 0;
  int64_t phase_ = 0;
  Clock arriving_;
  Clock arrived_;
};

// The pieces of a block's shared memory that peers and TMA write, each with the warps that read it.
class Deliveries {
 public:
  static constexpr uint32_t kStillReading = UINT32_MAX;

  bool empty() const { return pieces_.empty(); }
  void clear() { pieces_.clear(); }

  // Whether the piece has been read since it was delivered, and whether all such reads are over.
  bool wasRead(const void* piece) const;
  bool isFree(const void* piece, const Clock& known) const;
  // It is complete when the mbarrier's present phase ends.
  void start(const void* piece, const Mbarrier& mbarrier);
  bool isComplete(const void* piece, const Knowledge& reader) const;
  // Does nothing for any other address.
  void noteRead(const void* piece, int warp, uint32_t epoch);

 private:
  struct Piece {
    const Mbarrier* mbarrier = nullptr;
    int64_t phase = 0;
    std::map<int, uint32_t> lastReads;  // by warp
  };
  std::map<const void*, Piece> pieces_;
};

}  // namespace fuser::emulator
