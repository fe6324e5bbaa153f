// Reductions across threads: by shuffles in a warp, through shared memory in a block, and by
// messages in a cluster. The order of the additions is fixed, so a run repeats bit for bit.

// The threads that reduce together: those of a block of ThreadsX by ThreadsY that differ only along
// the named axes, in all the blocks of a cluster. ThreadGroup<32, 4, true, false, 1> is four groups
// a block, each a warp.
template <int ThreadsX, int ThreadsY, bool AlongX, bool AlongY, int ClusterBlocks>
struct ThreadGroup {
  static constexpr int kThreads = ThreadsX * ThreadsY;
  static constexpr int kBlocks = ClusterBlocks;
  static constexpr int kMembers = (AlongX ? ThreadsX : 1) * (AlongY ? ThreadsY : 1);  // a block
  static constexpr int kGroups = kThreads / kMembers;
  // Whether the members are consecutive threads. If not, they are kGroups apart.
  static constexpr bool kAdjacent = AlongX || kGroups == 1 || kMembers == 1;

  static FUSER_DEVICE uint32_t thread() {
    return ThreadsY == 1 ? threadIdx.x : threadIdx.y * ThreadsX + threadIdx.x;
  }
  static FUSER_DEVICE uint32_t group() {
    return kGroups == 1 ? 0 : kAdjacent ? thread() / kMembers : threadIdx.x;
  }
  static FUSER_DEVICE uint32_t member() {
    return kGroups == 1 ? thread() : kAdjacent ? thread() % kMembers : threadIdx.y;
  }
  // The lanes that this warp has: a block's last warp may be short.
  static FUSER_DEVICE uint32_t lanes() {
    return kThreads % 32 == 0 || thread() < kThreads / 32 * 32 ? ~0u : (1u << kThreads % 32) - 1;
  }
};

template <int N>
constexpr int kPowerOfTwoAtLeast = 2 * kPowerOfTwoAtLeast<(N + 1) / 2>;
template <>
constexpr int kPowerOfTwoAtLeast<1> = 1;
template <int A, int B>
constexpr int kLesser = A < B ? A : B;
template <int A, int B>
constexpr int kGreater = A < B ? B : A;

// The owner of the shared memory that all reductions through scratch use in turn.
struct CommonScratch;

// All threads of the block, and all blocks of a cluster group, must make the same calls. Afterwards
// every member of a group holds the same bits. `Site` gives each object its own shared memory.
//
// Static shared memory is at most min(32 bytes a thread, 16 KiB) for the kernel, and for each site
// 2 KiB, plus min(32 bytes a thread, 8 KiB) or 512 bytes if it spans a cluster.
template <class Reducer, class State, class Group, int Site>
class GroupReduce {
 public:
  FUSER_DEVICE GroupReduce() {
    if constexpr (Group::kBlocks > 1) {
      if (Group::thread() == 0) {
        mbarrierInit(mbarriers());
        mbarrierInit(mbarriers() + 1);
        mbarrierInitFence();
      }
    }
  }

  template <int N>
  FUSER_DEVICE void operator()(State (&values)[N]) {
    if constexpr (kWithinWarp) {
      FUSER_UNROLL for (int i = 0; i < N; ++i) values[i] = agreeInLanes<kMembers>(values[i]);
    } else if constexpr (kWholeWarps && 2 * N * kWarps * sizeof(State) <= 2048) {
      acrossWarps(values);
    } else {
      throughScratch(values);
    }
    if constexpr (Group::kBlocks > 1) acrossCluster(values);
  }

 private:
  static constexpr int kMembers = Group::kMembers;
  static constexpr int kGroups = Group::kGroups;
  static constexpr int kWarps = Group::kThreads / 32;
  static constexpr bool kWithinWarp = Group::kAdjacent && 32 % kMembers == 0;
  static constexpr bool kWholeWarps = Group::kAdjacent && kMembers % 32 == 0;

  // A state as the 32-bit words that shuffles and messages carry.
  static constexpr int kWords = (sizeof(State) + 3) / 4;
  using Words = Packed<State, 1>;
  struct alignas(alignof(State) < 4 ? 4 : alignof(State)) Slot {
    State state;
  };

  // Afterwards the lanes that differ only in the bits from Near up to Far have all their states.
  template <int Near, int Far>
  static FUSER_DEVICE State butterfly(State state) {
    FUSER_UNROLL for (int distance = Far / 2; distance >= Near; distance /= 2) {
      Words words;
      words.set(0, state);
      FUSER_UNROLL for (int w = 0; w < kWords; ++w) {
        words.words[w] = shuffleXor(Group::lanes(), words.words[w], distance);
      }
      Reducer::add(state, words[0]);
    }
    return state;
  }

  template <int Lanes>
  static FUSER_DEVICE State agreeInLanes(State state) {
    state = butterfly<1, Lanes>(state);
    // Partners in a butterfly add in opposite orders. Only for one-word states is that the same.
    if constexpr (kWords > 1 && Lanes > 1) {
      Words words;
      words.set(0, state);
      FUSER_UNROLL for (int w = 0; w < kWords; ++w) {
        words.words[w] = shuffleFirst(Group::lanes(), words.words[w], Lanes);
      }
      state = words[0];
    }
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
    constexpr int kBytes = kLesser<32 * Group::kThreads, 16384>;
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

  // Each block sends its results to all, and all add them in the order of the cluster ranks. What
  // does not fit in the slots at once takes several phases.
  //
  // Phases alternate between two sets of slots, each with its mbarrier. A peer writes to a set
  // again only after it has our message of the phase in between, which we send after a barrier,
  // when all our threads have read the set. A block waits for every message meant for it, so it
  // never exits while a peer can still touch its memory.
  template <int N>
  FUSER_DEVICE void acrossCluster(State (&values)[N]) {
    constexpr int kBlocks = Group::kBlocks;
    constexpr int kRoom =
        kGreater<1, kLesser<32 * Group::kThreads, 8192> / (2 * kBlocks * sizeof(Slot))>;
    constexpr int kPhaseGroups = kLesser<kGroups, kRoom>;
    constexpr int kChunk = kLesser<N, kRoom / kPhaseGroups>;
    constexpr int kColumns = kChunk * kPhaseGroups;
    Slot* sets = staticShared<Slot, 2 * kBlocks * kColumns, Slot>();
    const uint32_t clusterRank = blockIdx.x % kBlocks;

    FUSER_UNROLL for (int first = 0; first < N; first += kChunk) {
      const int count = N - first < kChunk ? N - first : kChunk;
      FUSER_NO_UNROLL for (int firstGroup = 0; firstGroup < kGroups; firstGroup += kPhaseGroups) {
        // The reduction within the block has just had a barrier, unless it was all shuffles.
        if (kWithinWarp || first > 0 || firstGroup > 0) syncThreads();
        const int groups =
            kGroups - firstGroup < kPhaseGroups ? kGroups - firstGroup : kPhaseGroups;
        const uint32_t group = Group::group() - firstGroup;
        const bool takesPart = kPhaseGroups == kGroups || group < static_cast<uint32_t>(groups);
        uint64_t* mbarrier = mbarriers() + phases_ % 2;
        Slot* slots = sets + phases_ % 2 * (kBlocks * kColumns) + (takesPart ? group : 0);

        if (Group::thread() == 0) mbarrierExpect(mbarrier, kBlocks * count * groups * sizeof(Slot));
        FUSER_UNROLL for (int firstPeer = 0; firstPeer < kBlocks; firstPeer += kMembers) {
          const uint32_t peer = firstPeer + Group::member();
          if (!takesPart || peer >= kBlocks) continue;
          FUSER_UNROLL for (int i = 0; i < count; ++i) {
            send(peer, slots + clusterRank * kColumns + i * kPhaseGroups, values[first + i],
                 mbarrier);
          }
        }
        mbarrierWait(mbarrier, phases_ / 2 % 2);
        ++phases_;
        if (!takesPart) continue;
        FUSER_UNROLL for (int i = 0; i < count; ++i) {
          values[first + i] = addForGroup<kBlocks, kWholeWarps>(slots + i * kPhaseGroups, kColumns);
        }
      }
    }
  }

  static FUSER_DEVICE void send(uint32_t peer, Slot* slot, State state, uint64_t* mbarrier) {
    Words words;
    words.set(0, state);
    FUSER_UNROLL for (int w = 0; w < kWords; ++w) {
      sendToPeer(peer, reinterpret_cast<uint32_t*>(slot) + w, words.words[w], mbarrier);
    }
  }

  static FUSER_DEVICE uint64_t* mbarriers() { return staticShared<uint64_t, 2, GroupReduce>(); }

  uint32_t calls_ = 0;
  uint32_t phases_ = 0;
};
