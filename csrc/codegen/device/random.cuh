// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3". It has no
// state, so any thread of any kernel can draw the same number again.

struct RandomBits {
  uint32_t a, b, c, d;
};

FUSER_DEVICE RandomBits philox(int64_t seed, int64_t stream, int64_t counter) {
  constexpr uint32_t kFirstFactor = 0xd2511f53, kSecondFactor = 0xcd9e8d57;
  uint32_t firstKey = static_cast<uint32_t>(seed), secondKey = static_cast<uint32_t>(seed >> 32);
  RandomBits x = {static_cast<uint32_t>(counter), static_cast<uint32_t>(counter >> 32),
                  static_cast<uint32_t>(stream), static_cast<uint32_t>(stream >> 32)};
  FUSER_UNROLL for (int round = 0; round < 10; ++round) {
    x = {mulHigh(kSecondFactor, x.c) ^ x.b ^ firstKey, kSecondFactor * x.c,
         mulHigh(kFirstFactor, x.a) ^ x.d ^ secondKey, kFirstFactor * x.a};
    firstKey += 0x9e3779b9;
    secondKey += 0xbb67ae85;
  }
  return x;
}

// In [0, 1), from the word that `which` (0 to 3) names.
FUSER_DEVICE float uniform(RandomBits bits, int which) {
  const uint32_t word = which == 0 ? bits.a : which == 1 ? bits.b : which == 2 ? bits.c : bits.d;
  return static_cast<float>(word >> 8) * 0x1p-24f;
}

// Math::Uniform.
FUSER_DEVICE float randomBelow(int64_t seed, int64_t stream, int64_t counter, int64_t which,
                               float high) {
  return uniform(philox(seed, stream, counter), static_cast<int>(which)) * high;
}
