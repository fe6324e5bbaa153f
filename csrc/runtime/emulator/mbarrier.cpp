#include "runtime/emulator/mbarrier.h"

#include <algorithm>

#include "runtime/emulator/finding.h"
#include "support/containers.h"

namespace fuser::emulator {
namespace {

void merge(Clock& clock, const Clock& other) {
  for (int warp = count(other) - 1; warp >= 0; --warp) advance(clock, warp, other[warp]);
}

}  // namespace

void advance(Clock& clock, int warp, uint32_t epoch) {
  if (warp >= count(clock)) clock.resize(warp + 1);
  clock[warp] = std::max(clock[warp], epoch);
}

bool Mbarrier::arrive(const Clock& known, int64_t expectedBytes) {
  FUSER_EXPECT(--missingArrivals_ >= 0, "arrives at an mbarrier that has had all its ", arrivals_,
               " arrivals of this phase");
  merge(arriving_, known);
  return receive(-expectedBytes);
}

bool Mbarrier::receive(int64_t bytes) {
  missingBytes_ -= bytes;
  if (missingArrivals_ > 0 || missingBytes_ != 0) return false;
  missingArrivals_ = arrivals_;
  arrived_ = arriving_;
  ++phase_;
  return true;
}

void Mbarrier::inform(Knowledge& waiter) const {
  merge(waiter.clock, arrived_);
  waiter.phases[this] = phase_;
}

bool Deliveries::wasRead(const void* piece) const {
  return pieces_.contains(piece) && !pieces_.at(piece).lastReads.empty();
}

bool Deliveries::isFree(const void* piece, const Clock& known) const {
  return !pieces_.contains(piece) ||
         std::ranges::all_of(pieces_.at(piece).lastReads, [&](const auto& read) {
           return read.first < count(known) && read.second < known[read.first];
         });
}

void Deliveries::start(const void* piece, const Mbarrier& mbarrier) {
  pieces_[piece] = {&mbarrier, mbarrier.phase()};
}

bool Deliveries::isComplete(const void* piece, const Knowledge& reader) const {
  const auto found = pieces_.find(piece);
  if (found == pieces_.end()) return false;
  const auto waited = reader.phases.find(found->second.mbarrier);
  return waited != reader.phases.end() && waited->second > found->second.phase;
}

void Deliveries::noteRead(const void* piece, int warp, uint32_t epoch) {
  if (const auto found = pieces_.find(piece); found != pieces_.end())
    found->second.lastReads[warp] = epoch;
}

}  // namespace fuser::emulator
