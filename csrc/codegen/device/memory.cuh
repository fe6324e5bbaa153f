// Loads and stores, of global and shared memory alike. Each converts between an element as it is
// stored (S) and as it is computed with (Value<S>).

template <class S>
FUSER_DEVICE S* sharedMemory(int byteOffset) {
  return reinterpret_cast<S*>(dynamicShared() + byteOffset);
}

template <class S>
FUSER_DEVICE Value<S> load(const S* address) {
  if constexpr (kIsNarrowFloat<S>) {
    return decode<S>(readMemory(&address->bits));
  } else if constexpr (kSame<S, bool>) {  // any byte but 0 is true
    return readMemory(reinterpret_cast<const uint8_t*>(address)) != 0;
  } else {
    return readMemory(address);
  }
}

template <class S>
FUSER_DEVICE void store(S* address, Value<S> value) {
  if constexpr (kIsNarrowFloat<S>) {
    writeMemory(&address->bits, encode<S>(value));
  } else {
    writeMemory(address, value);
  }
}

// N elements in registers, as they lie in memory: a row of bfloat16 takes half the registers that
// it would as floats. Positions must be constants once loops are unrolled.
template <class S, int N>
struct Packed {
  static constexpr int kBytes = sizeof(S);
  static constexpr int kWords = (N * kBytes + 3) / 4;
  struct ElementWords {
    uint32_t words[(kBytes + 3) / 4];
  };

  uint32_t words[kWords] = {};

  FUSER_DEVICE Value<S> operator[](int i) const {
    if constexpr (kIsFloat8<S>) {
      return unpackFloat8<S>(words[i >> 2], i & 3);
    } else if constexpr (kIsNarrowFloat<S>) {
      return unpackPair<S>(words[i >> 1], i & 1);
    } else if constexpr (kSame<S, bool>) {
      return bitsAt<1>(i) != 0;
    } else if constexpr (kBytes < 4) {
      return static_cast<S>(bitsAt<kBytes>(i * kBytes));
    } else {
      ElementWords element;
      FUSER_UNROLL for (int w = 0; w < kBytes / 4; ++w) {
        element.words[w] = words[i * (kBytes / 4) + w];
      }
      return bitCast<S>(element);
    }
  }

  FUSER_DEVICE void set(int i, Value<S> value) {
    if constexpr (kIsNarrowFloat<S>) {
      setBitsAt<kBytes>(i * kBytes, encode<S>(value));
    } else if constexpr (kBytes < 4) {
      setBitsAt<kBytes>(i * kBytes, static_cast<uint32_t>(value));
    } else {
      const auto element = bitCast<ElementWords>(value);
      FUSER_UNROLL for (int w = 0; w < kBytes / 4; ++w) {
        words[i * (kBytes / 4) + w] = element.words[w];
      }
    }
  }

  // One or two bytes, by their byte offset.
  template <int Bytes>
  FUSER_DEVICE uint32_t bitsAt(int offset) const {
    return words[offset >> 2] >> (offset & 3) * 8 & ((1u << Bytes * 8) - 1);
  }

  template <int Bytes>
  FUSER_DEVICE void setBitsAt(int offset, uint32_t bits) {
    const int shift = (offset & 3) * 8;
    const uint32_t mask = ((1u << Bytes * 8) - 1) << shift;
    words[offset >> 2] = (words[offset >> 2] & ~mask) | (bits << shift & mask);
  }
};

// Left alone, the compiler keeps the floats that one loop unpacked for the next, and spills.
template <class S, int N>
FUSER_DEVICE void keepPacked(Packed<S, N>& packed) {
  FUSER_UNROLL for (int w = 0; w < Packed<S, N>::kWords; ++w) makeOpaque(packed.words[w]);
}

// Width elements move in kCount accesses of kAccessBytes, to which the address is aligned.
template <class S, int Width>
struct Vector {
  static_assert((Width & (Width - 1)) == 0);
  static constexpr int kBytes = Width * sizeof(S);
  static constexpr int kAccessBytes = Width == 1 ? alignof(S) : kBytes < 16 ? kBytes : 16;
  static constexpr int kCount = kBytes / kAccessBytes;
  static constexpr int kAccessWords = kAccessBytes / 4;
  using Narrow = typename Choose<kBytes == 1, uint8_t, uint16_t>::Type;  // less than a word
};

// `position` is a multiple of Width.
template <int Width, bool IsReadOnce = false, class S, int N>
FUSER_DEVICE void loadVector(Packed<S, N>& to, int position, const S* address) {
  using V = Vector<S, Width>;
  const int offset = position * static_cast<int>(sizeof(S));
  if constexpr (V::kBytes < 4) {
    to.template setBitsAt<V::kBytes>(
        offset, readMemory(reinterpret_cast<const typename V::Narrow*>(address)));
  } else {
    FUSER_UNROLL for (int a = 0; a < V::kCount; ++a) {
      const auto* from = reinterpret_cast<const Access<V::kAccessBytes>*>(address) + a;
      Access<V::kAccessBytes> access;
      if constexpr (IsReadOnce && V::kAccessBytes == 16 && V::kCount == 1) {
        access = readOnce(from);
      } else {
        access = readMemory(from);
      }
      FUSER_UNROLL for (int w = 0; w < V::kAccessWords; ++w) {
        to.words[(offset >> 2) + a * V::kAccessWords + w] = access.words[w];
      }
    }
  }
}

// Stores packed elements unchanged.
template <int Width, bool IsAtOnce = false, class S, int N>
FUSER_DEVICE void copyVector(S* address, const Packed<S, N>& from, int position) {
  using V = Vector<S, Width>;
  const int offset = position * static_cast<int>(sizeof(S));
  if constexpr (V::kBytes < 4) {
    writeMemory(reinterpret_cast<typename V::Narrow*>(address),
                static_cast<typename V::Narrow>(from.template bitsAt<V::kBytes>(offset)));
  } else {
    FUSER_UNROLL for (int a = 0; a < V::kCount; ++a) {
      Access<V::kAccessBytes> access;
      FUSER_UNROLL for (int w = 0; w < V::kAccessWords; ++w) {
        access.words[w] = from.words[(offset >> 2) + a * V::kAccessWords + w];
      }
      auto* to = reinterpret_cast<Access<V::kAccessBytes>*>(address) + a;
      if constexpr (IsAtOnce) {
        writeAtOnce(to, access);
      } else {
        writeMemory(to, access);
      }
    }
  }
}

template <int Width, class S>
FUSER_DEVICE Packed<S, Width> pack(const Value<S>* values) {
  Packed<S, Width> packed;
  if constexpr (kIsFloat8<S>) {
    FUSER_UNROLL for (int w = 0; w < Packed<S, Width>::kWords; ++w) {
      packed.words[w] = packFloat8s<S, (Width < 4 ? Width : 4)>(values + 4 * w);
    }
  } else if constexpr (kIsNarrowFloat<S> && Width > 1) {
    FUSER_UNROLL for (int w = 0; w < Width / 2; ++w) {
      packed.words[w] = packPair<S>(values[2 * w], values[2 * w + 1]);
    }
  } else {
    FUSER_UNROLL for (int i = 0; i < Width; ++i) packed.set(i, values[i]);
  }
  return packed;
}

template <int Width, bool IsAtOnce = false, class S>
FUSER_DEVICE void storeVector(S* address, const Value<S>* values) {
  copyVector<Width, IsAtOnce>(address, pack<Width, S>(values), 0);
}

// From global to shared memory, without registers. It has arrived after cpAsyncWait().
template <int Width, class S>
FUSER_DEVICE void copyAsync(S* shared, const S* global) {
  using V = Vector<S, Width>;
  static_assert(V::kAccessBytes >= 4);
  FUSER_UNROLL for (int a = 0; a < V::kCount; ++a) {
    cpAsync<V::kAccessBytes>(reinterpret_cast<char*>(shared) + a * V::kAccessBytes,
                             reinterpret_cast<const char*>(global) + a * V::kAccessBytes);
  }
}
