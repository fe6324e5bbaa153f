// The threads that reduce, scan or sort together, and how states pass between them.

// The threads of one group: those of a block of ThreadsX by ThreadsY that differ only along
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

// The shared memory that reductions and scans use in turn, each between two barriers.
struct CommonScratch;
template <class Group>
constexpr int kScratchBytes = kLesser<32 * Group::kThreads, 16384>;

// A state in shared memory, as whole words.
template <class State>
struct alignas(alignof(State) < 4 ? 4 : alignof(State)) Slot {
  State state;
};

// The state of the lane whose number differs from this one's in the bits of `distance`.
template <class Group, class State>
FUSER_DEVICE State stateOfPartner(State state, int distance) {
  Packed<State, 1> packed;
  packed.set(0, state);
  FUSER_UNROLL for (int w = 0; w < packed.kWords; ++w) {
    packed.words[w] = shuffleXor(Group::lanes(), packed.words[w], distance);
  }
  return packed[0];
}

// The state of the lane `source` in this lane's set of `width`.
template <class Group, class State>
FUSER_DEVICE State stateOfLane(State state, int source, int width) {
  Packed<State, 1> packed;
  packed.set(0, state);
  FUSER_UNROLL for (int w = 0; w < packed.kWords; ++w) {
    packed.words[w] = shuffleFrom(Group::lanes(), packed.words[w], source, width);
  }
  return packed[0];
}

// Each block of a cluster sends its states to all. What does not fit in the slots at once takes
// several phases. `Owner` gives each object its own shared memory.
//
// Phases alternate between two sets of slots, each with its mbarrier. A peer writes to a set
// again only after it has our message of the phase in between, which we send after a barrier,
// when all our threads have read the set. A block waits for every message meant for it, so it
// never exits while a peer can still touch its memory.
template <class State, class Group, class Owner>
class ClusterExchange {
 public:
  FUSER_DEVICE ClusterExchange() {
    if constexpr (Group::kBlocks > 1) {
      if (Group::thread() == 0) {
        mbarrierInit(mbarriers());
        mbarrierInit(mbarriers() + 1);
        mbarrierInitFence();
      }
    }
  }

  // The members of a group all hold the same `values`. For each, this calls take(i, slots, stride),
  // where slots[k * stride] has that of the block of cluster rank k.
  template <int N, class Take>
  FUSER_DEVICE void operator()(State (&values)[N], bool followsBarrier, Take take) {
    constexpr int kBlocks = Group::kBlocks;
    constexpr int kRoom =
        kGreater<1, kLesser<32 * Group::kThreads, 8192> / (2 * kBlocks * sizeof(Slot))>;
    constexpr int kPhaseGroups = kLesser<kGroups, kRoom>;
    constexpr int kChunk = kLesser<N, kRoom / kPhaseGroups>;
    constexpr int kColumns = kChunk * kPhaseGroups;
    Slot* sets = staticShared<Slot, 2 * kBlocks * kColumns, ClusterExchange>();
    const uint32_t clusterRank = blockIdx.x % kBlocks;

    FUSER_UNROLL for (int first = 0; first < N; first += kChunk) {
      const int count = N - first < kChunk ? N - first : kChunk;
      FUSER_NO_UNROLL for (int firstGroup = 0; firstGroup < kGroups; firstGroup += kPhaseGroups) {
        if (!followsBarrier || first > 0 || firstGroup > 0) syncThreads();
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
        FUSER_UNROLL for (int i = 0; i < count; ++i)
            take(first + i, slots + i * kPhaseGroups, kColumns);
      }
    }
  }

 private:
  using Slot = ::Slot<State>;
  static constexpr int kMembers = Group::kMembers;
  static constexpr int kGroups = Group::kGroups;

  static FUSER_DEVICE void send(uint32_t peer, Slot* slot, State state, uint64_t* mbarrier) {
    Packed<State, 1> packed;
    packed.set(0, state);
    FUSER_UNROLL for (int w = 0; w < packed.kWords; ++w) {
      sendToPeer(peer, reinterpret_cast<uint32_t*>(slot) + w, packed.words[w], mbarrier);
    }
  }

  static FUSER_DEVICE uint64_t* mbarriers() { return staticShared<uint64_t, 2, ClusterExchange>(); }

  uint32_t phases_ = 0;
};
