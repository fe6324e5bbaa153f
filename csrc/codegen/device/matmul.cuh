// The mainloop of a large matmul, a[m, k] times b[n, k]. docs/large_matmuls.md has its reasons.
//
// A cluster of two blocks takes one tile of 256 x 256 after another, 128 rows in each block. In a
// block, one thread has TMA fill a ring of stages, and two warpgroups multiply them, 64 rows each.
// Each warp then rounds its 16 rows, and shows them to the epilogue in shared memory, half at a
// time.
//
// Two products of one `a` share a tile, 64 columns of each in turn.

template <class S>
struct MatmulOperands {
  const TensorMap* a;
  const TensorMap* b[2];  // for a single product, the same twice
  const S* bias[2];       // likewise, and null for none
  int64_t biasStride[2];
  uint32_t* tilesTaken;  // 0 at the launch
  uint32_t m, n, k;
};

// With `Defers`, a tile's epilogue runs beside the tensor cores: it starts the next tile's steps
// along K itself, between its pieces. A half is 16 rows of 128 columns or, with `WholeRows`, 8 rows
// of 256.
template <class S, int Products, bool AIsAlongK, bool BIsAlongK, bool HasBias, bool Defers,
          bool WholeRows>
class Matmul {
 public:
  // `epilogue(block, half, next)` gets a half as [kHalfRows][kHalfStride], with the products side
  // by side. Blocks count the halves along n, then along m.
  template <class Epilogue>
  static FUSER_DEVICE void run(const MatmulOperands<S>& operands, Epilogue epilogue) {
    if (threadIdx.x < kAnnounced) {
      if (threadIdx.x < kStages) {
        mbarrierInit(shared().full + threadIdx.x);
        mbarrierInit(shared().empty + threadIdx.x, 2 * kWarps);
      }
      mbarrierInit(shared().announced + threadIdx.x);
      mbarrierInitFence();
    }
    syncThreads();
    clusterArrive();
    clusterWait();
    waitForPreviousKernel();  // no load can move above it, since each address depends on a tile
    const uint32_t warp = uniform(threadIdx.x / 32);
    if (warp < 4) {
      giveRegisters<40>();
      if (warp == 0 && electOne()) produce(operands);
    } else {
      takeRegisters<232>();
      consume(operands, warp - 4, epilogue);
    }
  }

 private:
  static constexpr uint32_t kStages = 4, kWarps = 8, kBoxBytes = 64 * 64 * 2;
  static constexpr uint32_t kTileColumns = 256 / Products;
  static constexpr uint32_t kHalfRows = WholeRows ? 8 : 16;
  static constexpr uint32_t kHalfStride = 2048 / kHalfRows + 8;  // 8 rows have different banks
  // The producer is never more than kStages + 1 tiles ahead of any warp of the cluster.
  static constexpr uint32_t kAnnounced = 8;
  static constexpr uint32_t kNoTile = ~0u;  // a tile is its row times 2^16, plus its column

  struct Stage {
    char a[2][kBoxBytes];
    char b[4][kBoxBytes];
  };
  struct Shared {
    Stage stages[kStages];
    S halves[kWarps][16 * (128 + 8)];  // which fits either shape
    uint64_t full[kStages], empty[kStages], announced[kAnnounced];
    uint32_t tiles[kAnnounced];
  };

  static FUSER_DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(alignedShared()); }
  static FUSER_DEVICE uint32_t rank() { return blockIdx.x % 2; }
  static FUSER_DEVICE uint32_t lane() { return threadIdx.x % 32; }
  // Tells ptxas that all lanes have the same value.
  static FUSER_DEVICE uint32_t uniform(uint32_t value) { return shuffleFrom(~0u, value, 0, 32); }

  static FUSER_DEVICE uint32_t firstRow(uint32_t tile) { return (tile >> 16) * 256 + rank() * 128; }
  static FUSER_DEVICE uint32_t firstColumn(uint32_t tile, uint32_t box) {
    return (tile & 0xffff) * kTileColumns + box / Products * 64;
  }

  // ---- Tiles

  // Those that are taken together lie in a band of rows, and so share operands in L2.
  static FUSER_DEVICE uint32_t takeTile(const MatmulOperands<S>& operands) {
    const uint32_t rows = (operands.m + 255) / 256;
    const uint32_t columns = (operands.n + kTileColumns - 1) / kTileColumns;
    const uint32_t number = increment(operands.tilesTaken);
    if (number >= rows * columns) return kNoTile;
    const uint32_t bandRows = columns > 12 ? 8 : 1;
    const uint32_t band = number / (bandRows * columns), within = number % (bandRows * columns);
    const uint32_t above = band * bandRows;
    const uint32_t height = rows - above < bandRows ? rows - above : bandRows;
    const uint32_t column = within / height;
    return (above + within % height) << 16 | (band % 2 == 0 ? column : columns - 1 - column);
  }

  static FUSER_DEVICE void announceTile(const MatmulOperands<S>& operands, uint32_t count) {
    uint64_t* announced = shared().announced + count % kAnnounced;
    mbarrierExpect(announced, sizeof(uint32_t));
    if (rank() != 0) return;
    const uint32_t tile = takeTile(operands);
    FUSER_UNROLL for (uint32_t peer = 0; peer < 2; ++peer)
        sendToPeer(peer, shared().tiles + count % kAnnounced, tile, announced);
  }

  static FUSER_DEVICE uint32_t receiveTile(uint32_t count) {
    mbarrierWait(shared().announced + count % kAnnounced, count / kAnnounced % 2);
    return readMemory(shared().tiles + count % kAnnounced);
  }

  // ---- The producer. Steps along K are counted over all tiles.

  static FUSER_DEVICE void waitUntilEmpty(uint32_t step) {
    mbarrierWait(shared().empty + step % kStages, step / kStages % 2 ^ 1);
  }

  template <bool IsAlongK, bool ToBoth>
  static FUSER_DEVICE void loadOperand(char* box, const TensorMap* map, uint32_t first, uint32_t k,
                                       uint64_t* full) {
    loadBox<ToBoth>(box, *map, IsAlongK ? k : first, IsAlongK ? first : k, full);
  }

  static FUSER_DEVICE void produce(const MatmulOperands<S>& operands) {
    uint32_t step = 0;
    FUSER_NO_UNROLL for (uint32_t count = 0;; ++count) {
      announceTile(operands, count);
      const uint32_t tile = receiveTile(count);
      if (tile == kNoTile) break;
      FUSER_NO_UNROLL for (uint32_t k = 0; k < operands.k; k += 64, ++step) {
        Stage& stage = shared().stages[step % kStages];
        uint64_t* full = shared().full + step % kStages;
        waitUntilEmpty(step);
        mbarrierExpect(full, sizeof(Stage));
        FUSER_UNROLL for (uint32_t i = 0; i < 2; ++i) {
          const uint32_t box = 2 * rank() + i;  // each block loads half of b for both
          loadOperand<AIsAlongK, false>(stage.a[i], operands.a, firstRow(tile) + 64 * i, k, full);
          loadOperand<BIsAlongK, true>(stage.b[box], operands.b[i], firstColumn(tile, box), k,
                                       full);
        }
      }
    }
    // The block must outlast the peer's arrivals.
    FUSER_NO_UNROLL for (uint32_t i = 0; i < kStages; ++i) waitUntilEmpty(step + i);
  }

  // ---- The consumers

  // For 16 positions along K of swizzled boxes, in which 8 lines take 1,024 bytes.
  template <bool IsAlongK>
  static FUSER_DEVICE uint64_t describe(const char* boxes, int part) {
    constexpr uint64_t kSwizzle128 = 1;
    constexpr uint64_t kLayout =
        kSwizzle128 << 62 | uint64_t{1024 / 16} << 32 | kBoxBytes / 16 << 16;
    // In a cluster, the higher bits of an address name the block.
    return kLayout + sharedAddress(boxes) % (1 << 18) / 16 + part * (IsAlongK ? 32 : 2048) / 16;
  }

  static FUSER_DEVICE void release(uint32_t step) {
    if (lane() < 2) mbarrierArrive(lane(), shared().empty + step % kStages);
  }

  // A lane holds two columns of each box.
  struct Bias {
    uint32_t pairs[4] = {};

    FUSER_DEVICE Bias(const MatmulOperands<S>& operands, uint32_t tile) {
      FUSER_UNROLL for (uint32_t i = 0; i < (HasBias ? 8 : 0); ++i) {
        const uint32_t box = i / 2, column = firstColumn(tile, box) + 2 * lane() + i % 2;
        const S* bias = operands.bias[box % 2];
        if (bias != nullptr && column < operands.n) {
          const uint32_t bits = readMemory(&bias[column * operands.biasStride[box % 2]].bits);
          pairs[box] |= bits << i % 2 * 16;
        }
      }
    }
  };

 public:
  // A warp's rows of the tile that the tensor cores are at.
  struct Sums {
    uint32_t warp, step = 0, k = 0, end = 0;
    float values[128] = {};

    // Starts the next step along K, if there is one, and waits for the one before.
    FUSER_DEVICE void multiply() {
      if (k >= end) return;
      const Stage& stage = shared().stages[step % kStages];
      mbarrierWait(shared().full + step % kStages, step / kStages % 2);
      wgmmaFence();
      FUSER_UNROLL for (int part = 0; part < 4; ++part) {
        wgmma<kIsHalf<S>, AIsAlongK, BIsAlongK>(
            values, describe<AIsAlongK>(stage.a[warp / 4], part),
            describe<BIsAlongK>(stage.b[0], part), k > 0 || part > 0);
      }
      wgmmaCommit();
      if (k > 0) release(step - 1);
      ++step;
      k += 64;
    }
  };

 private:
  // A warp's rows of a finished tile: one half in shared memory, and the other in registers.
  class Finished {
   public:
    FUSER_DEVICE explicit Finished(uint32_t warp) : warp_(warp) {}

    // As in cuBLAS, the bias comes before the rounding: it may cancel most of the product.
    FUSER_DEVICE void take(const float (&sums)[128], const Bias& bias,
                           const MatmulOperands<S>& operands, uint32_t tile) {
      uint32_t first[32];
      FUSER_UNROLL for (int j = 0; j < 32; ++j) {
        float values[] = {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
        if constexpr (HasBias) {
          const uint32_t pair = shuffleFrom(~0u, bias.pairs[j / 8], j % 8 * 4 + lane() % 4, 32);
          FUSER_UNROLL for (int i = 0; i < 4; ++i) values[i] += unpackPair<S>(pair, i % 2);
        }
        FUSER_UNROLL for (int lower = 0; lower < 2; ++lower) {
          const int place = WholeRows ? 32 * lower + j : 2 * j + lower;
          (place < 32 ? first : held_)[place % 32] =
              packPair<S>(values[2 * lower], values[2 * lower + 1]);
        }
        if (j == (WholeRows ? 31 : 15)) show(first);
      }
      constexpr uint32_t kAcross = WholeRows ? 1 : 2;  // halves in a tile's width
      const uint32_t halves = (kAcross * operands.n + kTileColumns - 1) / kTileColumns;
      const uint32_t row = firstRow(tile) + 16 * warp_, half = (tile & 0xffff) * kAcross;
      const bool hasSecond = WholeRows ? row + 8 < operands.m : half + 1 < halves;
      firstBlock_ = row / kHalfRows * halves + half;
      toSecond_ = WholeRows ? halves : 1;
      halves_ = row >= operands.m ? 0 : hasSecond ? 2 : 1;
      isWhole_ = (row | (64 - kHalfRows)) < operands.m;
    }

    // Whether the warpgroup's last half has rows, so that its warps take the same way to a wgmma.
    FUSER_DEVICE bool isWhole() const { return isWhole_; }

    template <class Epilogue>
    FUSER_DEVICE void run(Epilogue epilogue, Sums& next) {
      FUSER_NO_UNROLL for (uint32_t half = 0; half < halves_; ++half) {
        if (half == 1) show(held_);
        epilogue(firstBlock_ + half * toSecond_, shared().halves[warp_], next);
      }
    }

   private:
    FUSER_DEVICE void show(const uint32_t (&half)[32]) {
      syncWarp();
      S* row = shared().halves[warp_] + lane() % kHalfRows * kHalfStride + lane() / kHalfRows * 8;
      FUSER_UNROLL for (int i = 0; i < 8; ++i) {
        const int box = i / 2;
        const int inWhole = box % Products * kTileColumns + box / Products * 64 + i % 2 * 32;
        storeMatrices(row + (WholeRows ? inWhole : 16 * i), half + 4 * i);
      }
      syncWarp();
    }

    const uint32_t warp_;
    uint32_t held_[32] = {};
    uint32_t firstBlock_ = 0, toSecond_ = 1, halves_ = 0;
    bool isWhole_ = false;
  };

  template <class Epilogue>
  static FUSER_DEVICE void consume(const MatmulOperands<S>& operands, uint32_t warp,
                                   Epilogue epilogue) {
    Sums sums{warp};
    Finished finished(warp);
    FUSER_NO_UNROLL for (uint32_t count = 0;; ++count) {
      const uint32_t tile = uniform(receiveTile(count));
      const uint32_t end = tile == kNoTile ? 0 : operands.k;
      const Bias bias(operands, tile);
      sums.k = 0;
      if constexpr (Defers) {
        sums.end = finished.isWhole() ? end : 0;
        finished.run(epilogue, sums);
      }
      sums.end = end;
      FUSER_NO_UNROLL while (sums.k < end) sums.multiply();
      wgmmaWait(sums.values);
      if (tile == kNoTile) return;
      release(sums.step - 1);
      finished.take(sums.values, bias, operands, tile);
      if constexpr (!Defers) {
        finished.run(epilogue, sums);
        // Or the compiler would keep the old sums, and the epilogue could not use their registers.
        FUSER_UNROLL for (float& sum : sums.values) sum = 0;
      }
    }
  }

 public:
  static constexpr int kSharedBytes = sizeof(Shared);
};
