// Limits and the arithmetic of indices.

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
