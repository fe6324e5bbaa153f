// The special functions that CUDA lacks, for float and double. Poles and overflow are as in eager.

constexpr double kPi = 3.14159265358979323846;

// ---- Modified Bessel functions of the first kind

// From here on an asymptotic series has converged before its terms grow again.
constexpr int kLargeForBessel = 50;

// I(x) * sqrt(x) / exp(x), for large x. Term k is the one before times
// ((2k - 1)^2 - 4 Order^2) / (8 k x).
template <int Order, class T>
FUSER_DEVICE T besselSeries(T x) {
  const T reciprocal = 1 / x;
  T sum = 1;
  FUSER_UNROLL for (int k = kSame<T, float> ? 4 : 13; k > 0; --k) {
    const T ratio = T((2 * k - 1) * (2 * k - 1) - 4 * Order * Order) / T(8 * k);
    sum = fma(sum, ratio * reciprocal, T(1));
  }
  return sum * T(0.39894228040143267794);  // 1 / sqrt(2 pi)
}

// If Scaled, times exp(-|x|).
template <int Order, bool Scaled, class T>
FUSER_DEVICE T bessel(T x) {
  const T size = fabs(x);
  if (size < kLargeForBessel) {
    const T value = Order == 0 ? cyl_bessel_i0(x) : cyl_bessel_i1(x);
    return Scaled ? value * exp(-size) : value;
  }
  const T value = (Scaled ? T(1) : exp(size)) * besselSeries<Order>(size) / sqrt(size);
  return Order == 0 ? value : copysign(value, x);
}

#define FUSER_BESSEL(name, order, scaled) \
  template <class T>                      \
  FUSER_DEVICE T name(T x) {              \
    return bessel<order, scaled>(x);      \
  }
FUSER_BESSEL(besselI0, 0, false)
FUSER_BESSEL(besselI1, 1, false)
FUSER_BESSEL(scaledBesselI0, 0, true)
FUSER_BESSEL(scaledBesselI1, 1, true)

// ---- Derivatives of the logarithm of the gamma function
//
// Each reflects a small argument, steps up by its recurrence, and ends with Stirling's series.

template <class T>
FUSER_DEVICE T digamma(T x) {
  if (x == 0) return copysign(infinity<T>(), -x);
  T sum = 0;
  if (x < 0) {
    const T fraction = x - rint(x);  // exact, where pi * x would not be
    if (fraction == 0) return nan<T>();
    sum = -T(kPi) / tan(T(kPi) * fraction);
    x = 1 - x;
  }
  FUSER_NO_UNROLL for (; x < 10; x += 1) sum -= 1 / x;
  // The Bernoulli numbers B(2k) / 2k, from the last.
  const T coefficients[] = {T(1.0 / 12),  T(-691.0 / 32760), T(1.0 / 132), T(-1.0 / 240),
                            T(1.0 / 252), T(-1.0 / 120),     T(1.0 / 12)};
  const T reciprocal = 1 / x, square = reciprocal * reciprocal;
  T series = 0;
  FUSER_UNROLL for (int k = 0; k < 7; ++k) series = (series + coefficients[k]) * square;
  return sum + log(x) - reciprocal / 2 - series;
}

// The series stops where eager's does, so that the two agree in float64 too.
template <class T>
FUSER_DEVICE T trigamma(T x) {
  const bool reflects = x < T(0.5);
  const T from = reflects ? 1 - x : x;
  const T r = 1 / (from + 6), square = r * r;
  T sum = r + square * (T(0.5) + r * (T(1.0 / 6) + square * (T(-1.0 / 30) + square * T(1.0 / 42))));
  FUSER_UNROLL for (int i = 5; i >= 0; --i) sum += 1 / ((from + i) * (from + i));
  if (!reflects) return sum;
  const T sine = sin(T(kPi) * x);
  return T(kPi * kPi) / (sine * sine) - sum;
}

// The sum of (q + k)^-s over k from 0 on. The Euler-Maclaurin formula gives all but its first
// terms.
template <class T>
FUSER_DEVICE T zeta(T s, T q) {
  if (s == 1) return infinity<T>();
  if (s < 1) return nan<T>();
  if (q <= 0 && q == floor(q)) return infinity<T>();
  if (q <= 0 && s != floor(s)) return nan<T>();
  T sum = 0;
  FUSER_NO_UNROLL for (int k = 0; k < 10 || q < 10; ++k, q += 1) sum += pow(q, -s);
  // B(2k) / (2k)!, each over the one before
  const T ratios[] = {T(1.0 / 12),     T(-1.0 / 60),        T(-1.0 / 42),
                      T(-1.0 / 40),    T(-5.0 / 198),       T(-691.0 / 27300),
                      T(-35.0 / 1382), T(-3617.0 / 142800), T(-219335.0 / 8659098)};
  const T first = pow(q, -s);
  T term = first * s / q;
  sum += first * q / (s - 1) + first / 2;
  FUSER_UNROLL for (int k = 0; k < 9; ++k) {
    sum += term *= ratios[k];
    term *= (s + (2 * k + 1)) / q * ((s + (2 * k + 2)) / q);
  }
  return sum;
}
