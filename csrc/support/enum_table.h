// Tables with a row for each enumerator, in the enum's order.
//
//   constexpr ColorInfo kColors[] = {{Color::Red, "red"}, {Color::Blue, "blue"}};
//   static_assert(hasEveryRow<kColors, &ColorInfo::color>());
//
// A new enumerator without its row then fails to build, wherever in the enum it stands.
#pragma once

#include <cstddef>
#include <iterator>
#include <string_view>
#include <type_traits>

namespace fuser {

// GCC and Clang spell an enumerator `Color::Red` in a function's name, and any other value
// `(Color)2`.
template <auto Value>
constexpr bool isEnumerator() {
  return std::string_view(__PRETTY_FUNCTION__).find("Value = (") == std::string_view::npos;
}

template <const auto& Rows, auto Key>
constexpr bool hasEveryRow() {
  using Enum = std::remove_cvref_t<decltype(Rows[0].*Key)>;
  for (size_t i = 0; i < std::size(Rows); ++i) {
    if (Rows[i].*Key != static_cast<Enum>(i)) return false;
  }
  return !isEnumerator<static_cast<Enum>(std::size(Rows))>();
}

}  // namespace fuser
