// The pointwise functions of ir/math.h that CUDA does not have under the same name. Each gives what
// eager gives. They are also called for elements that a predicate discards, so none may trap on any
// operand.

template <class T>
constexpr bool kIsSigned = static_cast<T>(-1) < static_cast<T>(0);

// The type in which T's arithmetic wraps, where a signed one's would be undefined.
template <class T>
using Wrapping = typename Choose<kIsFloat<T>, T,
                                 typename Choose<sizeof(T) == 8, uint64_t, uint32_t>::Type>::Type;

template <class To, class From>
FUSER_DEVICE To convert(From x) {
  if constexpr (kSame<To, uint8_t> && kIsFloat<From>) {
    return static_cast<To>(static_cast<int64_t>(x));  // -1.0 gives 255
  } else {
    return static_cast<To>(x);
  }
}

// ---- Arithmetic

#define FUSER_WRAPPING(name, sign)                                                       \
  template <class T>                                                                     \
  FUSER_DEVICE T name(T a, T b) {                                                        \
    return static_cast<T>(static_cast<Wrapping<T>>(a) sign static_cast<Wrapping<T>>(b)); \
  }
FUSER_WRAPPING(add, +)
FUSER_WRAPPING(sub, -)
FUSER_WRAPPING(mul, *)
FUSER_WRAPPING(bitAnd, &)
FUSER_WRAPPING(bitOr, |)
FUSER_WRAPPING(bitXor, ^)

template <class T>
FUSER_DEVICE T neg(T x) {
  return static_cast<T>(-static_cast<Wrapping<T>>(x));
}

template <class T>
FUSER_DEVICE T mulAdd(T a, T b, T c) {
  if constexpr (kIsFloat<T>) {
    return fma(a, b, c);
  } else {
    return add(mul(a, b), c);
  }
}

template <class T>
FUSER_DEVICE T absolute(T x) {
  if constexpr (kIsFloat<T>) {
    return fabs(x);
  } else {
    return x < T(0) ? neg(x) : x;
  }
}

// An integer over 0 gives 0. The least integer over -1 wraps.
template <class T>
FUSER_DEVICE T divide(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return a / b;
  } else {
    if (b == 0) return 0;
    return kIsSigned<T> && b == T(-1) ? neg(a) : static_cast<T>(a / b);
  }
}

// The compiler finds the reciprocal once for each b. One correction by the exact remainder then
// gives the correctly rounded quotient (Markstein), without the branch that a division has. Below
// 2^-100 it may be two units off, and the greatest float may come out as infinity.
FUSER_DEVICE float divideByShared(float a, float b) {
  // A power of two that takes b to [1/2, 1), or as near as it can.
  const uint32_t bits = bitCast<uint32_t>(b), exponent = bits & 0x7f800000u;
  const uint32_t power = exponent < 252u << 23 ? (253u << 23) - exponent : 1u << 23;
  const float scale = bitCast<float>((bits & 0x80000000u) | power);
  const float dividend = a * scale, divisor = b * scale, reciprocal = 1 / divisor;
  const float estimate = dividend * reciprocal;
  const float quotient = fmaf(fmaf(divisor, estimate, -dividend), -reciprocal, estimate);
  return quotient == quotient ? quotient : estimate;  // which is right where something is infinite
}

template <class T>
FUSER_DEVICE T truncRemainder(T a, T b) {
  if constexpr (kIsFloat<T>) {
    return fmod(a, b);
  } else {
    return sub(a, mul(divide(a, b), b));
  }
}

// Whether a division that left this remainder was rounded up.
template <class T>
FUSER_DEVICE bool roundedUp(T remainder, T divisor) {
  return remainder != T(0) && (remainder < T(0)) != (divisor < T(0));
}

template <class T>
FUSER_DEVICE T floorRemainder(T a, T b) {
  const T remainder = truncRemainder(a, b);
  return roundedUp(remainder, b) ? add(remainder, b) : remainder;
}

// Floats start from the exact remainder, since floor(a / b) is off by one where a / b rounds up.
template <class T>
FUSER_DEVICE T floorDivide(T a, T b) {
  const T remainder = truncRemainder(a, b);
  if constexpr (kIsFloat<T>) {
    if (b == 0) return a / b;
    const T quotient = (a - remainder) / b - T(roundedUp(remainder, b));
    if (quotient == 0) return copysign(T(0), a / b);
    const T whole = floor(quotient);
    return quotient - whole > T(0.5) ? whole + 1 : whole;
  } else {
    return sub(divide(a, b), T(roundedUp(remainder, b)));
  }
}

template <class T>
FUSER_DEVICE T power(T base, T exponent) {
  if constexpr (kIsFloat<T>) {
    return pow(base, exponent);
  } else {
    if (exponent < T(0)) return absolute(base) == T(1) ? (exponent & 1 ? base : T(1)) : T(0);
    T result = 1;
    for (; exponent != 0; exponent >>= 1) {
      if (exponent & 1) result = mul(result, base);
      base = mul(base, base);
    }
    return result;
  }
}

// ---- Approximations

FUSER_DEVICE float fastExp2(float x) { return ex2Approx(x); }
FUSER_DEVICE float fastExp(float x) { return ex2Approx(x * 1.442695041f); }
FUSER_DEVICE float fastReciprocal(float x) { return rcpApprox(x); }
FUSER_DEVICE float fastDivide(float a, float b) { return divApprox(a, b); }
FUSER_DEVICE float fastSqrt(float x) { return sqrtApprox(x); }
FUSER_DEVICE float fastTanh(float x) { return tanhApprox(x); }

// ---- Comparisons

template <class T>
FUSER_DEVICE T maximum(T a, T b) {
  if constexpr (kSame<T, float>) {
    return maxNan(a, b);
  } else {
    return a > b || a != a ? a : b;
  }
}

template <class T>
FUSER_DEVICE T minimum(T a, T b) {
  if constexpr (kSame<T, float>) {
    return minNan(a, b);
  } else {
    return a < b || a != a ? a : b;
  }
}

#define FUSER_COMPARISON(name, sign) \
  template <class T>                 \
  FUSER_DEVICE bool name(T a, T b) { \
    return a sign b;                 \
  }
FUSER_COMPARISON(less, <)
FUSER_COMPARISON(lessEqual, <=)
FUSER_COMPARISON(equal, ==)
FUSER_COMPARISON(notEqual, !=)

template <class T>
FUSER_DEVICE bool hasSignBit(T x) {
  if constexpr (kIsFloat<T>) {
    return signbit(x);
  } else {
    return x < T(0);
  }
}

template <class T>
FUSER_DEVICE T where(bool condition, T a, T b) {
  return condition ? a : b;
}

// ---- Bits

template <class T>
FUSER_DEVICE T bitNot(T x) {
  if constexpr (kSame<T, bool>) {
    return !x;
  } else {
    return static_cast<T>(~x);
  }
}

// A distance that is negative, or as large as the type, shifts every bit out.
template <class T>
FUSER_DEVICE bool shiftsAllOut(T distance) {
  return static_cast<uint64_t>(distance) >= 8 * sizeof(T);
}

template <class T>
FUSER_DEVICE T shiftLeft(T x, T distance) {
  return shiftsAllOut(distance) ? T(0) : static_cast<T>(static_cast<Wrapping<T>>(x) << distance);
}

template <class T>
FUSER_DEVICE T shiftRight(T x, T distance) {
  return static_cast<T>(shiftsAllOut(distance) ? -(x < T(0)) : x >> distance);
}
