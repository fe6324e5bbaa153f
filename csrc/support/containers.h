// Small helpers for vectors and integers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <vector>

namespace fuser {

template <class Items, class Item>
bool contains(const Items& items, const Item& item) {
  return std::find(std::begin(items), std::end(items), item) != std::end(items);
}

template <class Items>
bool overlap(const Items& a, const Items& b) {
  return std::ranges::find_first_of(a, b) != std::end(a);
}

// The item's position, or -1.
template <class Items, class Item>
int indexOf(const Items& items, const Item& item) {
  const auto found = std::find(std::begin(items), std::end(items), item);
  return found == std::end(items) ? -1 : static_cast<int>(found - std::begin(items));
}

template <class Item, class Value>
void appendUnique(std::vector<Item>& items, const Value& item) {
  if (!contains(items, item)) items.push_back(item);
}

template <class Item, class Items>
void appendAll(std::vector<Item>& items, const Items& more) {
  items.insert(items.end(), std::begin(more), std::end(more));
}

template <class Items>
int count(const Items& items) {
  return static_cast<int>(std::size(items));
}

constexpr int64_t ceilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t roundUp(int64_t a, int64_t multiple) { return ceilDiv(a, multiple) * multiple; }

constexpr int64_t powerOfTwoAtLeast(int64_t a) {
  int64_t power = 1;
  while (power < a) power *= 2;
  return power;
}

constexpr int64_t powerOfTwoAtMost(int64_t a) { return powerOfTwoAtLeast(a / 2 + 1); }

}  // namespace fuser
