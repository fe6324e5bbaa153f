// Between a float and the bits of the narrower floats.

// ---- 16 bits

template <class S>
constexpr bool kIsHalf = kSame<S, Half> || kSame<S, WithNanBits<Half>>;

// The 16 bits of a NaN that unpackPair made. Any other NaN stays one.
template <class S>
FUSER_DEVICE uint32_t nanBits(float value) {
  const uint32_t bits = bitCast<uint32_t>(value);
  const uint32_t fraction = kIsHalf<S> ? bits >> 13 & 0x3ff : bits >> 16 & 0x7f;
  if (fraction == 0) return 0x7fff;
  return (bits >> 16 & 0x8000) | (kIsHalf<S> ? 0x7c00 : 0x7f80) | fraction;
}

// Two floats as one word of a 16-bit float.
template <class S>
FUSER_DEVICE uint32_t packPair(float low, float high) {
  uint32_t word = kIsHalf<S> ? packHalves(low, high) : packBFloat16s(low, high);
  if constexpr (kKeepsNanBits<S>) {
    if (low != low) word = (word & 0xffff0000u) | nanBits<S>(low);
    if (high != high) word = (word & 0xffffu) | nanBits<S>(high) << 16;
  }
  return word;
}

template <class S>
FUSER_DEVICE float unpackPair(uint32_t word, bool high) {
  if constexpr (kIsHalf<S>) {
    const uint16_t bits = static_cast<uint16_t>(high ? word >> 16 : word);
    const float value = unpackHalf(bits);
    if (!kKeepsNanBits<S> || value == value) return value;
    return bitCast<float>((bits & 0x8000u) << 16 | 0x7f800000u | (bits & 0x3ffu) << 13);
  } else {
    return bitCast<float>(high ? word & 0xffff0000u : word << 16);
  }
}

// ---- 8 bits

// What sm_89's conversion gives: the nearest code, or of two the even one. Beyond the largest
// finite number it gives that, and for any NaN 0x7f.
template <class S>
FUSER_DEVICE uint32_t saturatedCode(float value) {
  constexpr int kDropped = 23 - S::kFractionBits;
  constexpr uint32_t kLeastNormal = (128u - S::kBias) << 23;
  if (value != value) return 0x7f;
  const float size = fminf(fabsf(value), S::kLargest);
  const uint32_t bits = bitCast<uint32_t>(size);
  // The last place of this float is the least subnormal, so adding to it rounds to those.
  constexpr uint32_t kCoarse = kLeastNormal + (kDropped << 23);
  const uint32_t subnormal = bitCast<uint32_t>(size + bitCast<float>(kCoarse)) - kCoarse;
  const uint32_t rebiased = bits - kLeastNormal + (1u << 23);
  const uint32_t normal =
      (rebiased + (1u << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  return (bitCast<uint32_t>(value) >> 24 & 0x80) | (bits < kLeastNormal ? subnormal : normal);
}

template <class S>
FUSER_DEVICE uint32_t saturatedPair(float low, float high) {
  if constexpr (kConvertsFloat8) {
    return packFloat8Pair<S::kFractionBits>(low, high);
  } else {
    return saturatedCode<S>(low) | saturatedCode<S>(high) << 8;
  }
}

// A Float8E5M2 has three NaNs of each sign. A cast makes only the last, but a copy keeps each. In
// registers they are this float plus their fraction, which no arithmetic or wider NaN gives.
constexpr uint32_t kNanOfE5M2 = 0x7fc00a50;

// Eager's code for a NaN, or for a number that rounds beyond the largest.
template <class S>
FUSER_DEVICE uint32_t overflowedCode(float value) {
  const uint32_t bits = bitCast<uint32_t>(value), sign = bits >> 24 & 0x80;
  if (value == value) return sign | S::kOverflowCode;
  const bool isCopy = kSame<S, Float8E5M2> && (bits & 0x7fffffffu) - kNanOfE5M2 - 1 < 3;
  return sign | (isCopy ? 0x7c | (bits & 3) : 0x7f);
}

// The nearest power of two, or of two the greater. The sign is dropped, and overflow gives NaN.
template <class S>
FUSER_DEVICE uint32_t exponentCode(float value) {
  const uint32_t bits = bitCast<uint32_t>(value) & 0x7fffffffu;
  if (bits >= 0x7f800000u) return 0xff;
  return bits <= S::kLastOfLeastCode ? 0 : (bits + 0x400000) >> 23;
}

// Up to four floats as the low bytes of a word.
template <class S, int Count>
FUSER_DEVICE uint32_t packFloat8s(const float* values) {
  uint32_t word = 0;
  if constexpr (kIsE8M0<S>) {
    FUSER_UNROLL for (int i = 0; i < Count; ++i) word |= exponentCode<S>(values[i]) << 8 * i;
  } else {
    FUSER_UNROLL for (int i = 0; i < Count; i += 2) {
      word |= saturatedPair<S>(values[i], Count > 1 ? values[i + 1] : 0) << 8 * i;
    }
    // Overflow is rare, so one test serves all.
    float largest = fabsf(values[0]);
    FUSER_UNROLL for (int i = 1; i < Count; ++i) largest = maxNan(largest, fabsf(values[i]));
    if (__builtin_expect(largest <= S::kLastInRange, true)) return word;
    FUSER_UNROLL for (int i = 0; i < Count; ++i) {
      if (!(fabsf(values[i]) <= S::kLastInRange))
        word = (word & ~(0xffu << 8 * i)) | overflowedCode<S>(values[i]) << 8 * i;
    }
  }
  return word;
}

// One byte of a word. A NaN keeps its sign.
template <class S>
FUSER_DEVICE float unpackFloat8(uint32_t word, int byte) {
  const uint32_t code = word >> 8 * byte & 0xff, sign = word << (24 - 8 * byte) & 0x80000000u;
  if constexpr (kIsE8M0<S>) {
    return bitCast<float>(code << 23 | (code == 0 || code == 0xff ? 0x400000 : 0));
  } else if constexpr (kSame<S, Float8E5M2>) {
    const float value = unpackHalf(static_cast<uint16_t>(code << 8));
    return value == value ? value : bitCast<float>(sign | kNanOfE5M2 | (code & 3));
  } else if constexpr (kConvertsFloat8) {
    const uint32_t halves = halvesOfE4M3Pair<S>(static_cast<uint16_t>(word >> 16 * (byte >> 1)));
    return bitCast<float>(bitCast<uint32_t>(unpackPair<Half>(halves, byte & 1)) | sign);
  } else {
    if ((code & 0x7f) == 0x7f) return bitCast<float>(sign | 0x7fc00000u);
    return bitCast<float>(sign | (code & 0x7f) << 20) * 0x1p120f;  // the biases differ by 120
  }
}

// ---- One element of either width

template <class S>
FUSER_DEVICE auto encode(float value) {
  if constexpr (kIsFloat8<S>) {
    return static_cast<uint8_t>(packFloat8s<S, 1>(&value));
  } else {
    return static_cast<uint16_t>(packPair<S>(value, 0));
  }
}

template <class S>
FUSER_DEVICE float decode(uint32_t bits) {
  if constexpr (kIsFloat8<S>) {
    return unpackFloat8<S>(bits, 0);
  } else {
    return unpackPair<S>(bits, false);
  }
}

// The value after a trip through memory as an S.
template <class S>
FUSER_DEVICE Value<S> roundTo(Value<S> value) {
  if constexpr (kSame<S, BFloat16>) {
    return bitCast<float>(packBFloat16s(0, value));  // the high half is the float already
  } else if constexpr (kIsNarrowFloat<S>) {
    return decode<S>(encode<S>(value));
  } else {
    return value;
  }
}

// The value after it is stored as a From, and loaded as a To.
template <class To, class From>
FUSER_DEVICE Value<To> reinterpret(Value<From> value) {
  if constexpr (kIsNarrowFloat<From>) {
    return reinterpret<To, decltype(From::bits)>(encode<From>(value));
  } else if constexpr (kIsNarrowFloat<To>) {
    return decode<To>(bitCast<decltype(To::bits)>(value));
  } else {
    return bitCast<To>(value);
  }
}
