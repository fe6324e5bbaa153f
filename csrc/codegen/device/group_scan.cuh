// Scans across threads. Each thread scans its own runs, and then puts before each the total of all
// that precedes it. States are never added out of order, so the reducer need not be commutative.

// A thread holds [chunks][Run][Width] states. Along the axis come the first run of each member,
// then the second run of each, and so on. The Width states side by side are different columns. Each
// call goes on from where the last one ended.
//
// All threads of the block, and all blocks of a cluster group, must make the same calls.
template <class Reducer, class State, class Group, int Site, int Run, int Width, bool Reverse,
          bool Exclusive>
class GroupScan {
 public:
  FUSER_DEVICE GroupScan() { FUSER_UNROLL for (int w = 0; w < Width; ++w) carried_[w] = nothing(); }

  template <int N>
  FUSER_DEVICE void operator()(State (&values)[N]) {
    constexpr int kRuns = N / Run;
    // The element that comes at position r of a run. Runs too are numbered in the scan's order.
    const auto at = [&](int run, int r) -> State& {
      const int position = run / Width * Run + r;
      return values[(Reverse ? N / Width - 1 - position : position) * Width + run % Width];
    };
    State before[kRuns], totals[kRuns];
    FUSER_UNROLL for (int run = 0; run < kRuns; ++run) {
      FUSER_UNROLL for (int r = 1; r < Run; ++r) at(run, r) = joined(at(run, r - 1), at(run, r));
      before[run] = nothing();
      totals[run] = at(run, Run - 1);
      if constexpr (kSharing > 1) acrossLanes(before[run], totals[run]);
    }
    if constexpr (kParts > 1) acrossParts(before, totals);
    if constexpr (Group::kBlocks > 1) {
      cluster_(totals, kParts > 1, [&](int run, const Slot* slots, int stride) {
        fold<Group::kBlocks>(slots, stride, blockIdx.x % Group::kBlocks, before[run], totals[run]);
      });
    }
    FUSER_UNROLL for (int run = 0; run < kRuns; ++run) {
      State& carried = carried_[run % Width];
      const State prefix = joined(carried, before[run]);
      FUSER_UNROLL for (int r = Run - 1; r >= Exclusive; --r) {
        at(run, r) = joined(prefix, at(run, r - Exclusive));
      }
      if constexpr (Exclusive) at(run, 0) = prefix;
      carried = joined(carried, totals[run]);
    }
  }

 private:
  using Slot = ::Slot<State>;
  static constexpr int kMembers = Group::kMembers;
  static constexpr int kGroups = Group::kGroups;
  // A part is the members that share a warp, kNear lanes apart, if shuffles can reach them all.
  static constexpr int kNear = Group::kAdjacent ? 1 : kGroups;
  static constexpr bool kShuffles = Group::kAdjacent
                                        ? 32 % kMembers == 0 || kMembers % 32 == 0
                                        : 32 % kGroups == 0 && Group::kThreads % 32 == 0;
  static constexpr int kSharing = kShuffles ? kLesser<32 / kNear, kMembers> : 1;
  static constexpr int kParts = kMembers / kSharing;

  static FUSER_DEVICE State nothing() { return Reducer::template identity<State>(); }

  static FUSER_DEVICE State joined(State earlier, State later) {
    Reducer::add(earlier, later);
    return earlier;
  }

  // From this member's `total` to that of its part. `before` is that of the members that precede
  // it.
  static FUSER_DEVICE void acrossLanes(State& before, State& total) {
    constexpr int kLanes = kNear * kSharing;
    constexpr int kStep = Reverse ? -kNear : kNear;
    const int lane = Group::thread() % kLanes;
    const int preceding = Reverse ? kSharing - 1 - lane / kNear : lane / kNear;
    const auto ofEarlier = [&](int members) {
      return stateOfLane<Group>(total, (lane - members * kStep) & (kLanes - 1), kLanes);
    };
    FUSER_UNROLL for (int distance = 1; distance < kSharing; distance *= 2) {
      const State earlier = ofEarlier(distance);
      if (preceding >= distance) total = joined(earlier, total);
    }
    const State earlier = ofEarlier(1);
    if (preceding > 0) before = earlier;
    total = ofEarlier(preceding - (kSharing - 1));
  }

  // The same for the totals of Count parts in shared memory, of which this thread's is `own`.
  template <int Count>
  static FUSER_DEVICE void fold(const Slot* slots, int stride, int own, State& before,
                                State& total) {
    State preceding = nothing();
    total = nothing();
    FUSER_UNROLL_BY(8) for (int k = 0; k < Count; ++k) {
      const int part = Reverse ? Count - 1 - k : k;
      if (part == own) preceding = total;
      total = joined(total, load(&slots[part * stride].state));
    }
    before = joined(preceding, before);
  }

  // Through a table with a row for each part, and a column for each group and some of its runs.
  template <int Runs>
  static FUSER_DEVICE void acrossParts(State (&before)[Runs], State (&totals)[Runs]) {
    constexpr int kLeast = kParts * kGroups * sizeof(Slot);
    constexpr int kBytes = kGreater<kScratchBytes<Group>, (kLeast + 15) / 16 * 16>;
    constexpr int kChunk = kLesser<Runs, kBytes / kLeast>;
    Slot* table = reinterpret_cast<Slot*>(staticShared<Access<16>, kBytes / 16, CommonScratch>()) +
                  Group::group();
    const int part = Group::member() / kSharing;
    FUSER_UNROLL for (int first = 0; first < Runs; first += kChunk) {
      const int count = Runs - first < kChunk ? Runs - first : kChunk;
      FUSER_UNROLL for (int i = 0; i < count; ++i) {
        if (Group::member() % kSharing == 0)
          store(&table[(part * kChunk + i) * kGroups].state, totals[first + i]);
      }
      syncThreads();
      FUSER_UNROLL for (int i = 0; i < count; ++i) {
        fold<kParts>(table + i * kGroups, kChunk * kGroups, part, before[first + i],
                     totals[first + i]);
      }
      syncThreads();
    }
  }

  ClusterExchange<State, Group, GroupScan> cluster_;
  State carried_[Width];
};
