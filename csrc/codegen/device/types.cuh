// The types that kernels are written in. No header of the system is included: parsing one would
// take longer than compiling a kernel.

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

// The 16-bit floats exist only in memory. In registers they are float.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class S>
constexpr bool kIsNarrowFloat = kSame<S, Half> || kSame<S, BFloat16>;
template <class T>
constexpr bool kIsFloat = kSame<T, float> || kSame<T, double>;

template <bool Condition, class A, class B>
struct Choose {
  using Type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using Type = B;
};

// What an element stored as S is in registers.
template <class S>
using Value = typename Choose<kIsNarrowFloat<S>, float, S>::Type;

// What one instruction moves: 4, 8 or 16 bytes.
template <int Bytes>
struct alignas(Bytes) Access {
  uint32_t words[Bytes / 4];
};
