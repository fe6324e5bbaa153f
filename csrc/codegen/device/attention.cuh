// Attention on the tensor cores, for up to 8 queries. A warp takes 16 positions at a time.
//
// With g = lane / 4 and t = lane % 4, a lane gets the scores of query g at the positions 2t, 2t +
// 1, 2t + 8 and 2t + 9. That is just what it must give of the weights to the second mma, in which
// the values are the larger operand.

// A lane gives 4 elements of query g, and the same 4 of the key at position g of 8.
template <class S, bool QueriesAreExact>
struct MmaScores {
  using State = FragmentOf<float>;
  static FUSER_DEVICE State identity() { return {}; }

  // The mma has 8 rows to spare. They take what rounding leaves of the queries.
  static FUSER_DEVICE void add(State& state, const float (&queries)[4], const float (&keys)[4]) {
    uint32_t a[4] = {}, b[2];
    FUSER_UNROLL for (int i = 0; i < 2; ++i) {
      const float low = queries[2 * i], high = queries[2 * i + 1];
      a[2 * i] = pairOf<S, QueriesAreExact>(low, high);
      if constexpr (!QueriesAreExact) {
        a[2 * i + 1] =
            packPair<S>(low - unpackPair<S>(a[2 * i], false), high - unpackPair<S>(a[2 * i], true));
      }
      b[i] = pairOf<S, true>(keys[2 * i], keys[2 * i + 1]);
    }
    mma<kIsHalf<S>>(state.sums, a, b);
  }

  template <int N>
  static FUSER_DEVICE void finish(State (&states)[N]) {
    FUSER_UNROLL for (int i = 0; i < (QueriesAreExact ? 0 : 2 * N); ++i) {
      states[i / 2].sums[i % 2] += states[i / 2].sums[i % 2 + 2];
    }
  }
};

// A running softmax and the sums that it weights. A lane gives `Each` elements of the values at its
// four positions. At the end, the warps' sums meet at the byte `Offset` of shared memory. Each
// block of a cluster then finishes the elements of its share of the lanes g.
template <class S, int Warps, int Blocks, int Queries, int Each, int Offset>
class MmaSoftmax {
 public:
  struct State {
    float maximum;        // of query g
    float total;          // of this lane's exponentials
    float sums[Each][2];  // of the queries 2t and 2t + 1
  };
  static FUSER_DEVICE State identity() { return {-infinity<float>()}; }

  static FUSER_DEVICE void prepare() {
    if constexpr (Blocks > 1) {
      if (warp() == 0 && lane() == 0) {
        mbarrierInit(mbarrier());
        mbarrierInitFence();
      }
    }
  }

  // Both are [4][Each].
  static FUSER_DEVICE void add(State& state, const float (&logits)[4 * Each],
                               const float (&values)[4 * Each]) {
    float maximum = logits[0], weights[4];
    FUSER_UNROLL for (int i = 1; i < 4; ++i) maximum = maxNan(maximum, logits[i * Each]);
    if (!anyInWarp(maximum != -infinity<float>())) return;
    maximum = maxNan(maximum, state.maximum);
    FUSER_UNROLL for (int distance = 1; distance < 4; distance *= 2) {
      maximum = maxNan(maximum, ofLane(maximum, lane() ^ distance));
    }
    const float shift = shiftFor(maximum), scale = fastExp(state.maximum - shift);
    state.maximum = maximum;
    state.total *= scale;
    FUSER_UNROLL for (int i = 0; i < 4; ++i) {
      weights[i] = fastExp(logits[i * Each] - shift);
      state.total += weights[i];
    }
    FUSER_UNROLL for (int query = 0; query < 2; ++query) {
      const float own = ofLane(scale, (lane() % 4 * 2 + query) * 4);
      FUSER_UNROLL for (int i = 0; i < Each; ++i) state.sums[i][query] *= own;
    }
    const uint32_t b[] = {packPair<S>(weights[0], weights[1]), packPair<S>(weights[2], weights[3])};
    FUSER_UNROLL for (int i = 0; i < Each; i += 2) {
      uint32_t a[4];
      FUSER_UNROLL for (int word = 0; word < 4; ++word) {
        const int first = word / 2 * 2 * Each + i + word % 2;
        a[word] = pairOf<S, true>(values[first], values[first + Each]);
      }
      float sums[] = {state.sums[i][0], state.sums[i][1], state.sums[i + 1][0],
                      state.sums[i + 1][1]};
      mma<kIsHalf<S>>(sums, a, b);
      FUSER_UNROLL for (int j = 0; j < 4; ++j) state.sums[i + j / 2][j % 2] = sums[j];
    }
  }

  static FUSER_DEVICE void finish(State (&states)[1]) {
    State& state = states[0];
    FUSER_UNROLL for (int distance = 1; distance < 4; distance *= 2) {
      state.total += ofLane(state.total, lane() ^ distance);
    }
    const uint32_t g = lane() / 4, t = lane() % 4;
    OfWarp& own = shared().warps[warp()];
    if (t == 0 && g < Queries) {
      store(own.maxima + g, state.maximum);
      store(own.totals + g, state.total);
    }
    FUSER_UNROLL for (uint32_t query = 0; query < 2; ++query) {
      if (2 * t + query >= Queries) continue;
      float* sums = own.sums + g / kLanesEach * kShare + g % kLanesEach * Queries + 2 * t + query;
      FUSER_UNROLL for (int i = 0; i < Each; ++i)
          store(sums + i * kLanesEach * Queries, state.sums[i][query]);
    }
    syncThreads();
    if constexpr (Blocks > 1) exchange();
  }

  // The maximum, the total and the sum, for this block's element of [Each][8 / Blocks][Queries].
  static FUSER_DEVICE FragmentOf<float> collect(uint32_t element) {
    if constexpr (Blocks > 1) return combine<Blocks>(shared().blocks, element);
    return combine<Warps>(shared().warps, element);
  }

 private:
  static constexpr int kLanesEach = 8 / Blocks, kShare = Each * kLanesEach * Queries;
  template <int Elements>
  struct Sums {
    float maxima[Queries], totals[Queries], sums[Elements];
  };
  using OfWarp = Sums<Blocks * kShare>;
  struct Shared {
    OfWarp warps[Warps];
    Sums<kShare> blocks[Blocks];
  };

  template <int Count, class Part>
  static FUSER_DEVICE FragmentOf<float> combine(const Part* parts, uint32_t element) {
    const uint32_t query = element % Queries;
    float maximum = -infinity<float>(), total = 0, sum = 0;
    FUSER_UNROLL for (int i = 0; i < Count; ++i) maximum =
        maxNan(maximum, load(parts[i].maxima + query));
    FUSER_UNROLL for (int i = 0; i < Count; ++i) {
      const float weight = fastExp(load(parts[i].maxima + query) - shiftFor(maximum));
      total += weight * load(parts[i].totals + query);
      sum += weight * load(parts[i].sums + element);
    }
    return {{maximum, total, sum}};
  }

  // A block adds up its warps first: every message takes a turn at the peer's mbarrier.
  static FUSER_DEVICE void exchange() {
    const uint32_t thread = warp() * 32 + lane();
    if (thread == 0) mbarrierExpect(mbarrier(), sizeof(shared().blocks));
    Sums<kShare>& own = shared().blocks[blockIdx.x % Blocks];
    FUSER_UNROLL_BY(2) for (uint32_t i = thread; i < Blocks * kShare; i += 32 * Warps) {
      const auto [maximum, total, sum, unused] = combine<Warps>(shared().warps, i).sums;
      send(i / kShare, own.sums + i % kShare, sum);
      if (i % kShare >= Queries) continue;
      send(i / kShare, own.maxima + i % kShare, maximum);
      send(i / kShare, own.totals + i % kShare, total);
    }
    mbarrierWait(mbarrier(), 0);
  }

  // A block has 4 threads along x.
  static FUSER_DEVICE uint32_t lane() { return threadIdx.y % 8 * 4 + threadIdx.x; }
  static FUSER_DEVICE uint32_t warp() { return threadIdx.y / 8; }
  static FUSER_DEVICE Shared& shared() { return *sharedMemory<Shared>(Offset); }
  static FUSER_DEVICE uint64_t* mbarrier() { return staticShared<uint64_t, 1, MmaSoftmax>(); }

  static FUSER_DEVICE float shiftFor(float maximum) {
    return maximum == -infinity<float>() ? 0 : maximum;
  }
  static FUSER_DEVICE float ofLane(float value, uint32_t source) {
    return bitCast<float>(shuffleFrom(~0u, bitCast<uint32_t>(value), source, 32));
  }
  static FUSER_DEVICE void send(uint32_t clusterRank, float* slot, float value) {
    sendToPeer(clusterRank, reinterpret_cast<uint32_t*>(slot), bitCast<uint32_t>(value),
               mbarrier());
  }
};
