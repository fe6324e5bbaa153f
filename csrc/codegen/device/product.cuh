// A block's tile of a product: weight[rows, K] times x[tokens, K].
//
// All its warps lie along K, and so do `Lanes` neighbouring lanes of each. The other lanes,
// `across`, have other rows. A thread adds one fragment at a time: 4 elements along K, of two rows
// and of one token. Any order along K will do that both operands share, so a plain vector load
// makes fragments.

template <class T>
struct FragmentOf {
  T sums[4];
};

// Two floats as an operand of an mma. For a bfloat16 that was loaded, which is exact, the compiler
// finds that this is the word that it came from.
template <class S, bool IsExact>
FUSER_DEVICE uint32_t pairOf(float low, float high) {
  if constexpr (IsExact && !kIsHalf<S>) {
    return bitCast<uint32_t>(low) >> 16 | (bitCast<uint32_t>(high) & 0xffff0000u);
  } else {
    return packPair<S>(low, high);
  }
}

// Eight 16-bit floats. One instruction computes two of them, which is how weights are dequantized.
template <class S>
struct Pairs {
  static constexpr uint32_t kOnes = kIsHalf<S> ? 0x3c003c00 : 0x3f803f80, kSigns = 0x80008000;
  uint32_t words[4];

  FUSER_DEVICE Pairs add(Pairs other) const { return fma(*this, all(kOnes), other); }
  FUSER_DEVICE Pairs sub(Pairs other) const { return fma(other, all(kOnes | kSigns), *this); }
  FUSER_DEVICE Pairs mul(Pairs other) const { return fma(*this, other, all(kSigns)); }
  FUSER_DEVICE Pairs fma(Pairs factor, Pairs term) const { return fma(*this, factor, term); }

 private:
  static FUSER_DEVICE Pairs all(uint32_t word) { return {{word, word, word, word}}; }
  static FUSER_DEVICE Pairs fma(Pairs a, Pairs b, Pairs c) {
    FUSER_UNROLL for (int i = 0; i < 4; ++i) a.words[i] =
        fmaOfPairs<kIsHalf<S>>(a.words[i], b.words[i], c.words[i]);
    return a;
  }
};

template <class S, bool IsExact = false>
FUSER_DEVICE Pairs<S> pairsOf(const float (&values)[8]) {
  Pairs<S> pairs;
  FUSER_UNROLL for (int i = 0; i < 4; ++i) pairs.words[i] =
      pairOf<S, IsExact>(values[2 * i], values[2 * i + 1]);
  return pairs;
}

// Each code plus 128 in bfloat16, or plus 1,024 in float16: from there on the bits count in ones.
// A code is at most 128.
template <class S, bool ArePairs = false>
FUSER_DEVICE Pairs<S> pairsOf(const int32_t (&codes)[8]) {
  // With the bases in a register, one instruction masks a code and inserts it.
  const uint32_t bases = opaque(kIsHalf<S> ? 0x64006400u : 0x43004300u);
  Pairs<S> pairs;
  FUSER_UNROLL for (int i = 0; i < 4; ++i) pairs.words[i] =
      codes[2 * i] | (ArePairs ? 0 : codes[2 * i + 1] << 16) | bases;
  return pairs;
}

// See OpKind::PairBytes. The compiler does not find this by itself.
template <class S, int N>
FUSER_DEVICE int32_t pairBytes(const Packed<S, N>& bytes, int i) {
  return bytes.words[i >> 2] >> (i & 3) * 8;
}

template <class S, int N>
FUSER_DEVICE int32_t pairBytes(const S (&bytes)[N], int i) {
  return static_cast<uint8_t>(bytes[i]) | static_cast<uint8_t>(bytes[i | 2]) << 16;
}

// Each warp's sums meet in shared memory, from the byte `Offset` on, and are added in a fixed
// order. A barrier lies between `finish` and `collect`. A block of several tiles takes two buffers
// in turn, so that it needs no other.
template <int Lanes, int Warps, int Rows, int Tokens, int Offset>
struct ProductTile {
  static constexpr int kTileRows = 32 / Lanes * Rows;

  using State = FragmentOf<float>;
  static FUSER_DEVICE State identity() { return {}; }

  // Takes the first warp's place in [buffers][Warps][Tokens][kTileRows].
  static FUSER_DEVICE float collect(int element) {
    float sum = load(sharedMemory<float>(Offset) + element);
    FUSER_UNROLL for (int warp = 1; warp < Warps; ++warp) sum +=
        load(sharedMemory<float>(Offset) + warp * Tokens * kTileRows + element);
    return sum;
  }

 protected:
  // `row` counts this thread's own.
  static FUSER_DEVICE void deposit(uint32_t buffer, uint32_t token, uint32_t row, float sum) {
    const uint32_t warp = buffer * Warps + threadIdx.x / 32, across = threadIdx.x % 32 / Lanes;
    if (token < Tokens)
      store(sharedMemory<float>(Offset) + (warp * Tokens + token) * kTileRows + across * Rows + row,
            sum);
  }

  // Adds up N sums over the lanes that are `Distance` down to `Least` apart, and gives each to
  // `keep` with its number. While N is even, each of two partners takes over half of the sums, so
  // all of them cost about one shuffle each. This lane's are the sums from `first` on.
  template <int N, int Distance, int Least, class Keep>
  static FUSER_DEVICE void fold(float* sums, uint32_t first, bool keeps, Keep keep) {
    const bool isHigh = (threadIdx.x & Distance) != 0;
    const auto ofPartner = [](float value) {
      // An mma's sums of like parts lie on a diagonal.
      const int mask = Least == 1 ? Distance : Distance | Distance / 8;
      return bitCast<float>(shuffleXor(~0u, bitCast<uint32_t>(value), mask));
    };
    if constexpr (Distance < Least) {
      FUSER_UNROLL for (int i = 0; i < N; ++i) {
        if (keeps) keep(first + i, sums[i]);
      }
    } else if constexpr (N % 2 == 0) {
      FUSER_UNROLL for (int i = 0; i < N / 2; ++i) {
        const float low = sums[i], high = sums[i + N / 2];
        sums[i] = (isHigh ? high : low) + ofPartner(isHigh ? low : high);
      }
      fold<N / 2, Distance / 2, Least>(sums, first + (isHigh ? N / 2 : 0), keeps, keep);
    } else {
      FUSER_UNROLL for (int i = 0; i < N; ++i) sums[i] += ofPartner(sums[i]);
      fold<N, Distance / 2, Least>(sums, first, keeps && !isHigh, keep);
    }
  }
};

// Every thread has every token.
template <int Lanes, int Warps, int Rows, int Tokens, int Offset>
struct FmaProduct : ProductTile<Lanes, Warps, Rows, Tokens, Offset> {
  static FUSER_DEVICE void add(FragmentOf<float>& state, const float (&weights)[8],
                               const float (&x)[8]) {
    FUSER_UNROLL for (int i = 0; i < 8; ++i) state.sums[i / 4] =
        fmaf(weights[i], x[i % 4], state.sums[i / 4]);
  }

  // The fragments are [Rows / 2][Tokens].
  template <int N>
  static FUSER_DEVICE void finish(FragmentOf<float> (&fragments)[N], uint32_t buffer = 0) {
    float sums[2 * N];
    FUSER_UNROLL for (int i = 0; i < 2 * N; ++i) sums[i] = fragments[i / 2].sums[i % 2];
    FmaProduct::template fold<2 * N, Lanes / 2, 1>(sums, 0, true, [=](uint32_t i, float sum) {
      FmaProduct::deposit(buffer, i / 2 % Tokens, i / 2 / Tokens * 2 + i % 2, sum);
    });
  }
};

// A thread has the tokens `across`, `across + 32 / Lanes`, and so on. An mma has only 4 lanes along
// K, so it takes each further 4 for other rows and other tokens. Only the sums of like parts count.
// `S` is the operands' type, and each flag says that an operand needs no rounding to it.
template <int Lanes, int Warps, int Rows, int Tokens, int Offset, class S, bool WeightsAreExact,
          bool TokensAreExact>
struct MmaProduct : ProductTile<Lanes, Warps, Rows, Tokens, Offset> {
  static FUSER_DEVICE void add(FragmentOf<float>& state, const float (&weights)[8],
                               const float (&x)[8]) {
    add(state, pairsOf<S, WeightsAreExact>(weights), x);
  }

  static FUSER_DEVICE void add(FragmentOf<float>& state, const Pairs<S>& weights,
                               const float (&x)[8]) {
    const uint32_t a[] = {weights.words[0], weights.words[2], weights.words[1], weights.words[3]};
    mma<kIsHalf<S>>(state.sums, a, pairsOf<S, TokensAreExact>(x).words);
  }

  // The fragments are [Rows / 2][slots]. Each has two rows, in `column` and the next.
  template <int N>
  static FUSER_DEVICE void finish(FragmentOf<float> (&fragments)[N], uint32_t buffer = 0) {
    constexpr int kParts = Lanes / 4, kSlots = 2 * N / Rows;
    const uint32_t part = threadIdx.x / 4 % kParts, column = threadIdx.x % 4 * 2;
    FUSER_UNROLL for (uint32_t next = 0; next < (kParts == 1 ? 2 : 1); ++next) {
      float sums[2 * N];
      FUSER_UNROLL for (int i = 0; i < 2 * N; ++i) {
        const float* row = fragments[i / 2].sums + i % 2 * 2;
        sums[i] = (part + next) % 2 == 0 ? row[0] : row[1];
      }
      const bool hasPart = column % kParts == part / 2 * 2;
      MmaProduct::template fold<2 * N, Lanes / 2, 4>(sums, 0, hasPart, [=](uint32_t i, float sum) {
        const uint32_t token = i / 2 % kSlots * (32 / Lanes) + column / kParts + next;
        MmaProduct::deposit(buffer, token, i / 2 / kSlots * 2 + i % 2, sum);
      });
    }
  }
};

// For weights whose last step is a scale that holds for a whole run, in all 4 lanes of an mma. It
// takes fewer instructions to scale the run's sums.
template <class Product>
struct ScaledSums : Product {
  struct State {
    FragmentOf<float> run, scaled;
  };
  static FUSER_DEVICE State identity() { return {}; }

  template <class S>
  static FUSER_DEVICE void add(State& state, const Pairs<S>& weights, const float (&x)[8],
                               const float (&scales)[8], const bool (&endsRun)[8]) {
    Product::add(state.run, weights, x);
    if (!endsRun[0]) return;
    FUSER_UNROLL for (int i = 0; i < 4; ++i) state.scaled.sums[i] =
        fmaf(state.run.sums[i], scales[i / 2 * 4], state.scaled.sums[i]);
    state.run = {};
  }

  template <int N>
  static FUSER_DEVICE void finish(State (&states)[N], uint32_t buffer = 0) {
    FragmentOf<float> fragments[N];
    FUSER_UNROLL for (int i = 0; i < N; ++i) fragments[i] = states[i].scaled;
    Product::finish(fragments, buffer);
  }
};

// A reduction of an operand along K, such as a norm's. All the threads that have its row get it.
template <class Reducer, int Lanes, int Warps, int Site, class State, int N>
FUSER_DEVICE void reduceAlongK(State (&values)[N]) {
  using Block = ThreadGroup<32 * Warps, 1, true, false, 1>;
  constexpr int kAcross = 32 / Lanes;
  Slot<State>* slots = staticShared<Slot<State>, N * kAcross * Warps, char[Site + 1]>() +
                       threadIdx.x % 32 / Lanes * Warps;
  FUSER_UNROLL for (int i = 0; i < N; ++i) {
    FUSER_UNROLL for (int distance = Lanes / 2; distance > 0; distance /= 2)
        Reducer::add(values[i], stateOfPartner<Block>(values[i], distance));
    if (threadIdx.x % Lanes == 0)
      store(&slots[i * kAcross * Warps + threadIdx.x / 32].state, values[i]);
  }
  syncThreads();
  FUSER_UNROLL for (int i = 0; i < N; ++i) {
    values[i] = load(&slots[i * kAcross * Warps].state);
    FUSER_UNROLL for (int warp = 1; warp < Warps; ++warp)
        Reducer::add(values[i], load(&slots[i * kAcross * Warps + warp].state));
  }
}
