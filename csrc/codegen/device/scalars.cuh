// Limits, rounding and the arithmetic of indices.

template <class T>
FUSER_DEVICE T infinity() {
  return bitCast<float>(0x7f800000);
}

template <class T>
FUSER_DEVICE T nan() {
  return bitCast<float>(0x7fc00000);
}

// The greatest value of the type, which for a float is infinity.
template <class T>
FUSER_DEVICE T greatest() {
  if constexpr (kIsFloat<T>) {
    return infinity<T>();
  } else if constexpr (static_cast<T>(-1) > static_cast<T>(0)) {
    return static_cast<T>(-1);
  } else {
    return static_cast<T>(~0ull >> (65 - 8 * sizeof(T)));
  }
}

template <class T>
FUSER_DEVICE T least() {
  if constexpr (kIsFloat<T>) {
    return -infinity<T>();
  } else if constexpr (kSame<T, bool>) {
    return false;
  } else {
    return static_cast<T>(~greatest<T>());
  }
}

// Two floats as one word of Half or BFloat16.
template <class S>
FUSER_DEVICE uint32_t packPair(float low, float high) {
  if constexpr (kSame<S, Half>) {
    return packHalves(low, high);
  } else {
    return packBFloat16s(low, high);
  }
}

template <class S>
FUSER_DEVICE float unpackPair(uint32_t word, bool high) {
  if constexpr (kSame<S, Half>) {
    return unpackHalf(static_cast<uint16_t>(high ? word >> 16 : word));
  } else {
    return bitCast<float>(high ? word & 0xffff0000u : word << 16);
  }
}

// The value after a trip through memory as an S.
template <class S>
FUSER_DEVICE Value<S> roundTo(Value<S> value) {
  if constexpr (kSame<S, BFloat16>) {
    return bitCast<float>(packBFloat16s(0, value));  // the high half is the float already
  } else if constexpr (kSame<S, Half>) {
    return unpackPair<S>(packHalves(value, 0), false);
  } else {
    return value;
  }
}

// For b > 0. The types may differ, as one operand is often a literal.
template <class A, class B>
FUSER_DEVICE auto floorDiv(A a, B b) {
  return a / b - (a % b < 0);
}

template <class A, class B>
FUSER_DEVICE auto floorMod(A a, B b) {
  return a % b + (a % b < 0 ? b : 0);
}

template <class A, class B>
FUSER_DEVICE auto indexMax(A a, B b) {
  return opaque(a > b ? a : b);
}

// Returns an index that is safe to use. One outside [0, extent) stops the kernel, as in eager,
// unless the element is one that a predicate discards.
template <class Index>
FUSER_DEVICE int64_t checkIndex(Index index, int64_t extent, bool enabled) {
  const bool inside = static_cast<uint64_t>(index) < static_cast<uint64_t>(extent);
  if (enabled && !inside) failIndexCheck(index, extent);
  return inside ? index : 0;
}
