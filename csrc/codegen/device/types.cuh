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

// The narrow floats exist only in memory. In registers they are float.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};
// One of those two, whose NaNs come back from registers with the bits that they had.
template <class S>
struct WithNanBits : S {};

struct Float8E4M3 {
  static constexpr int kFractionBits = 3, kBias = 7;
  static constexpr float kLargest = 448;
  static constexpr float kLastInRange = 464;       // the greatest float that rounds to kLargest
  static constexpr uint32_t kOverflowCode = 0x7f;  // NaN, as there is no infinity
  uint8_t bits;
};
struct SaturatingFloat8E4M3 : Float8E4M3 {
  static constexpr uint32_t kOverflowCode = 0x7e;
};
struct Float8E5M2 {
  static constexpr int kFractionBits = 2, kBias = 15;
  static constexpr float kLargest = 57344;
  static constexpr float kLastInRange = 0x1.dffffep15f;
  static constexpr uint32_t kOverflowCode = 0x7c;
  uint8_t bits;
};
struct Float8E8M0 {
  static constexpr uint32_t kLastOfLeastCode = 0x400000;  // the bits of 2^-127, a subnormal float
  uint8_t bits;
};
struct NearestFloat8E8M0 : Float8E8M0 {
  static constexpr uint32_t kLastOfLeastCode = 0x5fffff;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class S>
constexpr bool kKeepsNanBits = kSame<S, WithNanBits<Half>> || kSame<S, WithNanBits<BFloat16>>;
template <class S>
constexpr bool kIsE8M0 = kSame<S, Float8E8M0> || kSame<S, NearestFloat8E8M0>;
template <class S>
constexpr bool kIsFloat8 =
    kSame<S, Float8E4M3> || kSame<S, SaturatingFloat8E4M3> || kSame<S, Float8E5M2> || kIsE8M0<S>;
template <class S>
constexpr bool kIsNarrowFloat =
    kSame<S, Half> || kSame<S, BFloat16> || kKeepsNanBits<S> || kIsFloat8<S>;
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
