// What a reduction computes. A reducer has identity<State>(), and add(state, other) to merge two
// states. Those over tuples also add one element, or an array of them for less work an element.

// As a parameter's type, T is not deduced from that argument, which is converted instead.
template <class T>
using Given = typename Choose<true, T, T>::Type;

struct Sum {
  template <class T>
  static FUSER_DEVICE T identity() {
    return 0;
  }
  template <class T>
  static FUSER_DEVICE void add(T& state, Given<T> other) {
    state = ::add(state, other);
  }
  // Of a product.
  static FUSER_DEVICE void add(float& state, float a, float b) { state = fmaf(a, b, state); }
};

struct Prod {
  template <class T>
  static FUSER_DEVICE T identity() {
    return 1;
  }
  template <class T>
  static FUSER_DEVICE void add(T& state, Given<T> other) {
    state = mul(state, other);
  }
};

// NaN wins.
template <bool Greatest>
struct Extreme {
  template <class T>
  static FUSER_DEVICE T identity() {
    return Greatest ? least<T>() : greatest<T>();
  }
  template <class T>
  static FUSER_DEVICE void add(T& state, Given<T> other) {
    state = Greatest ? maximum(state, other) : minimum(state, other);
    if constexpr (!kIsFloat<T> && !kSame<T, bool>) state = opaque(state);
  }
};
using Max = Extreme<true>;
using Min = Extreme<false>;

template <class T>
FUSER_DEVICE T multiplyAdd(T a, T b, T c) {
  if constexpr (kSame<T, float>) {
    return fmaf(a, b, c);
  } else {
    return fma(a, b, c);
  }
}

template <class T>
struct MomentsOf {
  T field0;  // the mean
  T field1;  // the sum of squared deviations from it
  T field2;  // the count
};

// Mean and variance without cancellation. Equal elements give their value and exactly 0.
struct Welford {
  template <class State>
  static FUSER_DEVICE State identity() {
    return {0, 0, 0};
  }

  template <class T>
  static FUSER_DEVICE void add(MomentsOf<T>& state, Given<T> element) {
    const T deviation = element - state.field0;
    state.field2 += 1;
    state.field0 = multiplyAdd(deviation, inverse(state.field2), state.field0);
    state.field1 = multiplyAdd(deviation, element - state.field0, state.field1);
  }

  template <class T>
  static FUSER_DEVICE void add(MomentsOf<T>& state, MomentsOf<T> other) {
    const T count = state.field2 + other.field2;
    const T gap = other.field0 - state.field0;
    // An empty side must change nothing, though the inverse is approximate and the gap may be huge.
    const T share = state.field2 == 0 ? 1 : other.field2 * inverse(count);
    state.field1 = multiplyAdd(gap * (state.field2 * share), gap, state.field1 + other.field1);
    state.field0 = multiplyAdd(gap, share, state.field0);
    state.field2 = count;
  }

  template <class T, int N>
  static FUSER_DEVICE void add(MomentsOf<T>& state, const T (&elements)[N]) {
    // Measured from the first element, so that a large mean costs no digits.
    T offset = 0, squares = 0;
    FUSER_UNROLL for (int i = 1; i < N; ++i) offset += elements[i] - elements[0];
    offset *= static_cast<T>(1) / N;
    FUSER_UNROLL for (int i = 0; i < N; ++i) {
      const T deviation = elements[i] - elements[0] - offset;
      squares = multiplyAdd(deviation, deviation, squares);
    }
    add(state, MomentsOf<T>{elements[0] + offset, squares, N});
  }

 private:
  static FUSER_DEVICE float inverse(float count) { return rcpApprox(count); }
  static FUSER_DEVICE double inverse(double count) { return 1 / count; }
};

template <class T>
struct alignas(2 * sizeof(T)) MaxSumOf {
  T field0;  // the maximum
  T field1;  // the sum of exp(x - maximum)
};

// Both fields are what the two separate reductions give: the sum is NaN after a NaN or +inf. The
// exception is a row of nothing but -inf, which gives the lowest finite value and 0. Starting from
// that value keeps -inf - -inf from arising.
struct LogSumExp {
  template <class State>
  static FUSER_DEVICE State identity() {
    if constexpr (kSame<State, MaxSumOf<float>>) {
      return {-0x1.fffffep127f, 0};
    } else {
      return {-0x1.fffffffffffffp1023, 0};
    }
  }

  template <class T>
  static FUSER_DEVICE void add(MaxSumOf<T>& state, MaxSumOf<T> other) {
    const T scale = decay(state.field0 - other.field0);
    const bool grows = other.field0 > state.field0;
    state.field1 = multiplyAdd(grows ? state.field1 : other.field1, scale,
                               grows ? other.field1 : state.field1);
    Max::add(state.field0, other.field0);
  }

  template <class T>
  static FUSER_DEVICE void add(MaxSumOf<T>& state, Given<T> element) {
    const T scale = decay(state.field0 - element);
    const T one = multiplyAdd<T>(element, 0, 1);  // exp(x - x), which is NaN for +inf
    state.field1 =
        element > state.field0 ? multiplyAdd(state.field1, scale, one) : state.field1 + scale;
    Max::add(state.field0, element);
  }

  template <class T, int N>
  static FUSER_DEVICE void add(MaxSumOf<T>& state, const T (&elements)[N]) {
    T maximum = state.field0, sum = 0;
    FUSER_UNROLL for (int i = 0; i < N; ++i) Max::add(maximum, elements[i]);
    FUSER_UNROLL for (int i = 0; i < N; ++i) sum += decay(elements[i] - maximum);
    state = {maximum, multiplyAdd(state.field1, decay(state.field0 - maximum), sum)};
  }

 private:
  // exp(-|gap|)
  static FUSER_DEVICE float decay(float gap) { return ex2Approx(fabsf(gap) * -1.44269504f); }
  static FUSER_DEVICE double decay(double gap) { return exp(-fabs(gap)); }
};

template <class T>
struct IndexedOf {
  T field0;        // the value
  int64_t field1;  // its position
};

// NaN wins, and of equal values the first.
template <bool Greatest>
struct ArgExtreme {
  template <class State>
  static FUSER_DEVICE State identity() {
    return {Extreme<Greatest>::template identity<decltype(State::field0)>(), greatest<int64_t>()};
  }

  template <class T>
  static FUSER_DEVICE void add(IndexedOf<T>& state, Given<T> element, int64_t position) {
    const bool wins =
        position < state.field1 ? !beats(state.field0, element) : beats(element, state.field0);
    state.field0 = wins ? element : state.field0;
    state.field1 = wins ? position : state.field1;
  }

  template <class T>
  static FUSER_DEVICE void add(IndexedOf<T>& state, IndexedOf<T> other) {
    add(state, other.field0, other.field1);
  }

  // The elements lie at consecutive positions.
  template <class T, int N>
  static FUSER_DEVICE void add(IndexedOf<T>& state, const T (&elements)[N], int64_t firstPosition) {
    T best = elements[0];
    int bestAt = 0;
    FUSER_UNROLL for (int i = 1; i < N; ++i) {
      if (beats(elements[i], best)) best = elements[i], bestAt = i;
    }
    add(state, best, firstPosition + bestAt);
  }

 private:
  template <class T>
  static FUSER_DEVICE bool beats(T a, T b) {
    return !(Greatest ? a <= b : a >= b) && b == b;
  }
};
using ArgMax = ArgExtreme<true>;
using ArgMin = ArgExtreme<false>;

// The states of the user's own reducers. `isSet` is 0 in one that stands for no element.
template <class T>
struct SingleOf {
  T field0, isSet;
};
template <class T>
struct PairOf {
  T field0, field1, isSet;
};
template <class T>
struct TripleOf {
  T field0, field1, field2, isSet;
};
template <class T>
struct QuadrupleOf {
  T field0, field1, field2, field3, isSet;
};

// A reducer made of User::combine(earlier, later), which need have no identity.
template <class User>
struct Combining {
  template <class State>
  static FUSER_DEVICE State identity() {
    return {};
  }
  template <class State>
  static FUSER_DEVICE void add(State& state, State other) {
    const State both = User::combine(state, other);
    state = other.isSet == 0 ? state : state.isSet == 0 ? other : both;
  }
  template <class State, class... Fields>
  static FUSER_DEVICE void add(State& state, decltype(State::isSet) first, Fields... rest) {
    add(state, State{first, rest..., 1});
  }
};
