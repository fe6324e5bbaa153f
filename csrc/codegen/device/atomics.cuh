// The stores of a scatter that reduces. They go to global memory.

// Adds Width floats of 16 or 32 bits. The address is aligned to all of them.
template <int Width, class S>
FUSER_DEVICE void storeAddVector(S* address, const float* values) {
  using Element = typename Choose<kSame<S, WithNanBits<Half>>, Half, S>::Type;
  const Packed<S, Width> packed = pack<Width, S>(values);
  // Adding -0 changes nothing, so a formula can give that for the elements that it leaves out.
  constexpr uint32_t kNothing = sizeof(S) == 4 ? 0x80000000 : Width == 1 ? 0x8000 : 0x80008000;
  uint32_t differs = 0;
  FUSER_UNROLL for (int w = 0; w < packed.kWords; ++w) differs |= packed.words[w] ^ kNothing;
  if (differs != 0) addFloats<Width, sizeof(S), kSame<Element, Half>>(address, packed.words);
}

template <class S>
FUSER_DEVICE void storeAdd(S* address, Value<S> value) {
  if constexpr (kSame<Value<S>, float>) {
    storeAddVector<1>(address, &value);
  } else if constexpr (kSame<S, int64_t>) {  // CUDA has only the unsigned form, whose bits are the
                                             // same
    addToMemory(reinterpret_cast<uint64_t*>(address), static_cast<uint64_t>(value));
  } else {
    addToMemory(address, value);
  }
}

// For types of 4 and 8 bytes.
template <class S>
FUSER_DEVICE void storeMul(S* address, S value) {
  using Bits = typename Choose<sizeof(S) == 4, uint32_t, uint64_t>::Type;
  updateMemory(reinterpret_cast<Bits*>(address),
               [&](Bits old) { return bitCast<Bits>(mul(bitCast<S>(old), value)); });
}

// For int32 and int64.
template <class S>
FUSER_DEVICE void storeMax(S* address, S value) {
  raiseMemory(address, value);
}
