// A bitonic sorting network across threads, which also finds the least few keys.
//
// A list of Length keys lies in Length / Run consecutive members, Run in each. To sort a row, all
// of it is one list. To find its least keys, it is cut into lists that are just long enough, and
// each is sorted. The lesser half of two lists then takes their place, until one is left.

template <class Group, class Key, int Run, int Length>
struct SortedLists {
  static constexpr int kSpan = Length / Run;  // members

  static FUSER_DEVICE void sort(Key* keys) {
    FUSER_UNROLL for (int size = 2; size <= Length; size *= 2) {
      compare(keys, size - 1, size / 2);
      finishMerge(keys, size / 4);
    }
  }

  // Keeps the lesser half of this list and `other`, which belongs to the members `distance` away.
  static FUSER_DEVICE void keepLeast(Key* keys, const Key* other, int distance) {
    Key opposite[Run];
    fetch(opposite, other, Run - 1, distance + kSpan - 1);
    FUSER_UNROLL for (int r = 0; r < Run; ++r) {
      keys[r] = opposite[r] < keys[r] ? opposite[r] : keys[r];
    }
    finishMerge(keys, Length / 2);
  }

 private:
  static FUSER_DEVICE Key pick(bool lesser, Key a, Key b) {
    if constexpr (sizeof(Key) == 8) return (b < a) == lesser ? b : a;
    return lesser ? (b < a ? b : a) : (b < a ? a : b);
  }

  static FUSER_DEVICE void finishMerge(Key* keys, int longest) {
    FUSER_UNROLL for (int distance = Length / 2; distance > 0; distance /= 2) {
      if (distance <= longest) compare(keys, distance, distance);
    }
  }

  // Orders each pair of positions that differ in the bits of `mask`, of which `top` is the highest.
  static FUSER_DEVICE void compare(Key* keys, int mask, int top) {
    Key other[Run];
    fetch(other, keys, mask % Run, mask / Run);
    FUSER_UNROLL for (int r = 0; r < Run; ++r) {
      if (top >= Run) {
        const bool takesLesser = (Group::member() & top / Run) == 0;
        keys[r] = pick(takesLesser, keys[r], other[r]);
      } else if ((r & top) == 0) {
        const Key own = keys[r];
        keys[r] = other[r] < own ? other[r] : own;
        // For 64 bits, the compiler would compare a second time.
        keys[r ^ mask] = sizeof(Key) == 8 ? own ^ other[r] ^ keys[r] : pick(false, own, other[r]);
      }
    }
  }

  // to[r] becomes from[r ^ registers] of the member whose number differs in the bits of `members`.
  static FUSER_DEVICE void fetch(Key* to, const Key* from, int registers, int members) {
    if constexpr (Group::kMembers > 32) {
      if (members >= 32) return fetchFromOtherWarp(to, from, registers, members);
    }
    FUSER_UNROLL for (int r = 0; r < Run; ++r) {
      const Key key = from[r ^ registers];
      to[r] = members == 0 ? key : stateOfPartner<Group>(key, members);
    }
  }

  static FUSER_DEVICE void fetchFromOtherWarp(Key* to, const Key* from, int registers,
                                              int members) {
    constexpr int kBytes = 64;  // for each thread
    constexpr int kChunk = kLesser<Run, kBytes / sizeof(Key)>;
    Key* table = reinterpret_cast<Key*>(
        staticShared<Access<16>, kBytes / 16 * Group::kThreads, CommonScratch>());
    FUSER_UNROLL for (int first = 0; first < Run; first += kChunk) {
      FUSER_UNROLL for (int r = 0; r < kChunk; ++r) {
        store(table + r * Group::kThreads + Group::thread(), from[(first + r) ^ registers]);
      }
      syncThreads();
      FUSER_UNROLL for (int r = 0; r < kChunk; ++r) {
        to[first + r] = load(table + r * Group::kThreads + (Group::thread() ^ members));
      }
      syncThreads();
    }
  }
};

// Member m holds the positions from m * N on. Afterwards the first `Wanted` of the row are right,
// or all if that is 0. N and the number of members are powers of two.
template <class Group, int Wanted, class Key, int N>
FUSER_DEVICE void groupSort(Key (&keys)[N]) {
  constexpr int kMembers = Group::kMembers;
  constexpr int kLength = Wanted == 0 ? N * kMembers : kPowerOfTwoAtLeast < Wanted ? Wanted : 1 > ;
  // All members take part in each merge between members, so short runs waste less work there.
  constexpr int kRun = kLesser<kLesser<N, kLength>, kGreater<8, kLength / kLesser<kMembers, 32>>>;
  using Lists = SortedLists<Group, Key, kRun, kLength>;

  FUSER_UNROLL for (int first = 0; first < N; first += kRun) {
    Lists::sort(keys + first);
    if (first > 0) Lists::keepLeast(keys, keys + first, 0);
  }
  FUSER_UNROLL for (int distance = Lists::kSpan; distance < kMembers; distance *= 2) {
    Lists::keepLeast(keys, keys, distance);
  }
  // Each set of kSpan members now has the whole list. A member collects the runs that are its own.
  if constexpr (kRun < N && kRun < kLength) {
    FUSER_UNROLL for (int i = kLesser<N, kLength> - 1; i >= 0; --i) {
      const int source = (Group::member() * (N / kRun) + i / kRun) % Lists::kSpan;
      keys[i] = stateOfLane<Group>(keys[i % kRun], source, Lists::kSpan);
    }
  }
}
