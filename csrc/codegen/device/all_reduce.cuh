// Reductions across threads: by shuffles in a warp, through shared memory in a block, and by
// messages in a cluster. The order of the additions is fixed, so a run repeats bit for bit.

// The threads that reduce together: those of a block of ThreadsX by ThreadsY that differ only along
// the named axes, in all the blocks of a cluster. Team<32, 4, true, false, 1> is four teams a
// block, each a warp.
template <int ThreadsX, int ThreadsY, bool AlongX, bool AlongY, int ClusterBlocks>
struct Team {
  static constexpr int kThreads = ThreadsX * ThreadsY;
  static constexpr int kBlocks = ClusterBlocks;
  static constexpr int kMembers = (AlongX ? ThreadsX : 1) * (AlongY ? ThreadsY : 1);  // a block
  static constexpr int kTeams = kThreads / kMembers;
  // Whether the members are consecutive threads. If not, they are kTeams apart.
  static constexpr bool kAdjacent = AlongX || kTeams == 1 || kMembers == 1;

  static FUSER_DEVICE uint32_t thread() {
    return ThreadsY == 1 ? threadIdx.x : threadIdx.y * ThreadsX + threadIdx.x;
  }
  static FUSER_DEVICE uint32_t team() {
    return kTeams == 1 ? 0 : kAdjacent ? thread() / kMembers : threadIdx.x;
  }
  static FUSER_DEVICE uint32_t member() {
    return kTeams == 1 ? thread() : kAdjacent ? thread() % kMembers : threadIdx.y;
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

// All threads of the block, and all blocks of a cluster team, must make the same calls. Afterwards
// every member of a team holds the same bits. `Site` gives each object its own shared memory.
//
// Static shared memory is at most min(32 bytes a thread, 16 KiB) for the kernel, and for each site
// 2 KiB, plus min(32 bytes a thread, 8 KiB) or 512 bytes if it spans a cluster.
template <class Reducer, class State, class Team, int Site>
class AllReduce {
 public:
  FUSER_DEVICE AllReduce() {
    if constexpr (Team::kBlocks > 1) {
      if (Team::thread() == 0) {
        openMailbox(mailboxes());
        openMailbox(mailboxes() + 1);
        publishMailboxes();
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
    if constexpr (Team::kBlocks > 1) acrossCluster(values);
  }

 private:
  static constexpr int kMembers = Team::kMembers;
  static constexpr int kTeams = Team::kTeams;
  static constexpr int kWarps = Team::kThreads / 32;
  static constexpr bool kWithinWarp = Team::kAdjacent && 32 % kMembers == 0;
  static constexpr bool kWholeWarps = Team::kAdjacent && kMembers % 32 == 0;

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
        words.words[w] = shuffleXor(Team::lanes(), words.words[w], distance);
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
        words.words[w] = shuffleFirst(Team::lanes(), words.words[w], Lanes);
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

  // The same sum, for a whole team. A warp that lies in one team shares the work.
  template <int Count, bool WarpIsInTeam>
  static FUSER_DEVICE State addForTeam(const Slot* slots, int stride) {
    if constexpr (WarpIsInTeam && Count > 4) {
      constexpr int kLanes = kPowerOfTwoAtLeast<Count>;
      const uint32_t k = Team::thread() % kLanes;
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
    constexpr int kTeamWarps = kMembers / 32;
    Slot* slots = staticShared<Slot, 2 * N * kWarps, AllReduce>() + calls_++ % 2 * (N * kWarps);
    FUSER_UNROLL for (int i = 0; i < N; ++i) {
      const State ofWarp = butterfly<1, 32>(values[i]);
      if (Team::thread() % 32 == 0) store(&slots[i * kWarps + Team::thread() / 32].state, ofWarp);
    }
    syncBlock();
    FUSER_UNROLL for (int i = 0; i < N; ++i) {
      values[i] = addForTeam<kTeamWarps, true>(slots + i * kWarps + Team::team() * kTeamWarps, 1);
    }
  }

  // For any shape, a chunk of the array at a time. Scratch is a table with a row for each member
  // and a column for each element of each team. One thread adds up each column, into the first row.
  template <int N>
  static FUSER_DEVICE void throughScratch(State (&values)[N]) {
    // Members that share a warp first add by shuffles, and then share a row.
    constexpr int kNear = Team::kAdjacent ? 1 : kTeams;
    constexpr bool kShuffles =
        kWholeWarps || (!Team::kAdjacent && 32 % kTeams == 0 && Team::kThreads % 32 == 0);
    constexpr int kSharing = kShuffles ? 32 / kNear : 1;
    constexpr int kRows = kMembers / kSharing;
    constexpr int kBytes = kLesser<32 * Team::kThreads, 16384>;
    constexpr int kChunk = kLesser<N, kBytes / (kRows * kTeams * sizeof(Slot))>;
    constexpr int kColumns = kChunk * kTeams;
    Slot* table = reinterpret_cast<Slot*>(staticShared<Access<16>, kBytes / 16, CommonScratch>());

    FUSER_UNROLL for (int first = 0; first < N; first += kChunk) {
      const int count = N - first < kChunk ? N - first : kChunk;
      Slot* row = table + Team::member() / kSharing * kColumns + Team::team();
      FUSER_UNROLL for (int i = 0; i < count; ++i) {
        const State shared = butterfly<kNear, kNear * kSharing>(values[first + i]);
        if (Team::member() % kSharing == 0) store(&row[i * kTeams].state, shared);
      }
      syncBlock();
      FUSER_NO_UNROLL for (int c = Team::thread(); c < count * kTeams; c += Team::kThreads) {
        store(&table[c].state, addInOrder<kRows>(table + c, kColumns));
      }
      syncBlock();
      FUSER_UNROLL for (int i = 0; i < count; ++i) {
        values[first + i] = load(&table[i * kTeams + Team::team()].state);
      }
      syncBlock();
    }
  }

  // Each block sends its results to all, and all add them in the order of the ranks. What does not
  // fit in the slots at once takes several rounds.
  //
  // Rounds alternate between two sets of slots, each with its mailbox. A peer writes to a set again
  // only after it has our message of the round in between, which we send after a barrier, when all
  // our threads have read the set. A block waits for every message meant for it, so it never exits
  // while a peer can still touch its memory.
  template <int N>
  FUSER_DEVICE void acrossCluster(State (&values)[N]) {
    constexpr int kBlocks = Team::kBlocks;
    constexpr int kRoom =
        kGreater<1, kLesser<32 * Team::kThreads, 8192> / (2 * kBlocks * sizeof(Slot))>;
    constexpr int kRoundTeams = kLesser<kTeams, kRoom>;
    constexpr int kChunk = kLesser<N, kRoom / kRoundTeams>;
    constexpr int kColumns = kChunk * kRoundTeams;
    Slot* sets = staticShared<Slot, 2 * kBlocks * kColumns, Slot>();
    const uint32_t rank = blockIdx.x % kBlocks;

    FUSER_UNROLL for (int first = 0; first < N; first += kChunk) {
      const int count = N - first < kChunk ? N - first : kChunk;
      FUSER_NO_UNROLL for (int firstTeam = 0; firstTeam < kTeams; firstTeam += kRoundTeams) {
        // The reduction within the block has just had a barrier, unless it was all shuffles.
        if (kWithinWarp || first > 0 || firstTeam > 0) syncBlock();
        const int teams = kTeams - firstTeam < kRoundTeams ? kTeams - firstTeam : kRoundTeams;
        const uint32_t team = Team::team() - firstTeam;
        const bool takesPart = kRoundTeams == kTeams || team < static_cast<uint32_t>(teams);
        uint64_t* mailbox = mailboxes() + rounds_ % 2;
        Slot* slots = sets + rounds_ % 2 * (kBlocks * kColumns) + (takesPart ? team : 0);

        if (Team::thread() == 0) expectBytes(mailbox, kBlocks * count * teams * sizeof(Slot));
        FUSER_UNROLL for (int firstPeer = 0; firstPeer < kBlocks; firstPeer += kMembers) {
          const uint32_t peer = firstPeer + Team::member();
          if (!takesPart || peer >= kBlocks) continue;
          FUSER_UNROLL for (int i = 0; i < count; ++i) {
            send(peer, slots + rank * kColumns + i * kRoundTeams, values[first + i], mailbox);
          }
        }
        awaitMailbox(mailbox, rounds_ / 2 % 2);
        ++rounds_;
        if (!takesPart) continue;
        FUSER_UNROLL for (int i = 0; i < count; ++i) {
          values[first + i] = addForTeam<kBlocks, kWholeWarps>(slots + i * kRoundTeams, kColumns);
        }
      }
    }
  }

  static FUSER_DEVICE void send(uint32_t peer, Slot* slot, State state, uint64_t* mailbox) {
    Words words;
    words.set(0, state);
    FUSER_UNROLL for (int w = 0; w < kWords; ++w) {
      sendToPeer(peer, reinterpret_cast<uint32_t*>(slot) + w, words.words[w], mailbox);
    }
  }

  static FUSER_DEVICE uint64_t* mailboxes() { return staticShared<uint64_t, 2, AllReduce>(); }

  uint32_t calls_ = 0;
  uint32_t rounds_ = 0;
};
