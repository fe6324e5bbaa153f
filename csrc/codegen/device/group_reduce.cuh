// Reductions across threads: by shuffles in a warp, through shared memory in a block, and by
// messages in a cluster. The order of the additions is fixed, so a run repeats bit for bit.

// All threads of the block, and all blocks of a cluster group, must make the same calls. Afterwards
// every member of a group holds the same bits. `Site` gives each object its own shared memory.
//
// Static shared memory is at most min(32 bytes a thread, 16 KiB) for the kernel, and for each site
// 2 KiB, plus min(32 bytes a thread, 8 KiB) or 512 bytes if it spans a cluster.
template <class Reducer, class State, class Group, int Site>
class GroupReduce {
 public:
  template <int N>
  FUSER_DEVICE void operator()(State (&values)[N]) {
    if constexpr (kWithinWarp) {
      FUSER_UNROLL for (int i = 0; i < N; ++i) values[i] = agreeInLanes<kMembers>(values[i]);
    } else if constexpr (kWholeWarps && 2 * N * kWarps * sizeof(State) <= 2048) {
      acrossWarps(values);
    } else {
      throughScratch(values);
    }
    if constexpr (Group::kBlocks > 1) {  // all add in the order of the cluster ranks
      cluster_(values, !kWithinWarp, [&](int i, const Slot* slots, int stride) {
        values[i] = addForGroup<Group::kBlocks, kWholeWarps>(slots, stride);
      });
    }
  }

 private:
  static constexpr int kMembers = Group::kMembers;
  static constexpr int kGroups = Group::kGroups;
  static constexpr int kWarps = Group::kThreads / 32;
  static constexpr bool kWithinWarp = Group::kAdjacent && 32 % kMembers == 0;
  static constexpr bool kWholeWarps = Group::kAdjacent && kMembers % 32 == 0;

  using Slot = ::Slot<State>;

  // Afterwards the lanes that differ only in the bits from Near up to Far have all their states.
  template <int Near, int Far>
  static FUSER_DEVICE State butterfly(State state) {
    FUSER_UNROLL for (int distance = Far / 2; distance >= Near; distance /= 2) {
      Reducer::add(state, stateOfPartner<Group>(state, distance));
    }
    return state;
  }

  template <int Lanes>
  static FUSER_DEVICE State agreeInLanes(State state) {
    state = butterfly<1, Lanes>(state);
    // Partners in a butterfly add in opposite orders. Only for one-word states is that the same.
    if constexpr (sizeof(State) > 4 && Lanes > 1) state = stateOfLane<Group>(state, 0, Lanes);
    return state;
  }

  template <int Count>
  static FUSER_DEVICE State addInOrder(const Slot* slots, int stride) {
    State state = load(&slots->state);
    FUSER_UNROLL_BY(8) for (int k = 1; k < Count; ++k) {
      Reducer::add(state, load(&slots[k * stride].state));
    }
    return state;
  }

  // The same sum, for a whole group. A warp that lies in one group shares the work.
  template <int Count, bool WarpIsInGroup>
  static FUSER_DEVICE State addForGroup(const Slot* slots, int stride) {
    if constexpr (WarpIsInGroup && Count > 4) {
      constexpr int kLanes = kPowerOfTwoAtLeast<Count>;
      const uint32_t k = Group::thread() % kLanes;
      return agreeInLanes<kLanes>(k < Count ? load(&slots[k * stride].state)
                                            : Reducer::template identity<State>());
    } else {
      return addInOrder<Count>(slots, stride);
    }
  }

  // One barrier is enough, because calls alternate between two sets of slots: a thread that writes
  // a set again has passed the barrier of the call in between, so everyone has read it.
  template <int N>
  FUSER_DEVICE void acrossWarps(State (&values)[N]) {
    constexpr int kGroupWarps = kMembers / 32;
    Slot* slots = staticShared<Slot, 2 * N * kWarps, GroupReduce>() + calls_++ % 2 * (N * kWarps);
    FUSER_UNROLL for (int i = 0; i < N; ++i) {
      const State ofWarp = butterfly<1, 32>(values[i]);
      if (Group::thread() % 32 == 0) store(&slots[i * kWarps + Group::thread() / 32].state, ofWarp);
    }
    syncThreads();
    FUSER_UNROLL for (int i = 0; i < N; ++i) {
      values[i] =
          addForGroup<kGroupWarps, true>(slots + i * kWarps + Group::group() * kGroupWarps, 1);
    }
  }

  // For any shape, a chunk of the array at a time. Scratch is a table with a row for each member
  // and a column for each element of each group. One thread adds up each column, into the first
  // row.
  template <int N>
  static FUSER_DEVICE void throughScratch(State (&values)[N]) {
    // Members that share a warp first add by shuffles, and then share a row.
    constexpr int kNear = Group::kAdjacent ? 1 : kGroups;
    constexpr bool kShuffles =
        kWholeWarps || (!Group::kAdjacent && 32 % kGroups == 0 && Group::kThreads % 32 == 0);
    constexpr int kSharing = kShuffles ? 32 / kNear : 1;
    constexpr int kRows = kMembers / kSharing;
    constexpr int kBytes = kScratchBytes<Group>;
    constexpr int kChunk = kLesser<N, kBytes / (kRows * kGroups * sizeof(Slot))>;
    constexpr int kColumns = kChunk * kGroups;
    Slot* table = reinterpret_cast<Slot*>(staticShared<Access<16>, kBytes / 16, CommonScratch>());

    FUSER_UNROLL for (int first = 0; first < N; first += kChunk) {
      const int count = N - first < kChunk ? N - first : kChunk;
      Slot* row = table + Group::member() / kSharing * kColumns + Group::group();
      FUSER_UNROLL for (int i = 0; i < count; ++i) {
        const State shared = butterfly<kNear, kNear * kSharing>(values[first + i]);
        if (Group::member() % kSharing == 0) store(&row[i * kGroups].state, shared);
      }
      syncThreads();
      FUSER_NO_UNROLL for (int c = Group::thread(); c < count * kGroups; c += Group::kThreads) {
        store(&table[c].state, addInOrder<kRows>(table + c, kColumns));
      }
      syncThreads();
      FUSER_UNROLL for (int i = 0; i < count; ++i) {
        values[first + i] = load(&table[i * kGroups + Group::group()].state);
      }
      syncThreads();
    }
  }

  ClusterExchange<State, Group, GroupReduce> cluster_;
  uint32_t calls_ = 0;
};
