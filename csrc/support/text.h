// Building strings for messages and printed IR.
#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace fuser {

// str("axis ", 3) is "axis 3".
template <class... Parts>
std::string str(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  (out << ... << parts);
  return out.str();
}

template <class Items, class Show>
std::string join(const Items& items, std::string_view separator, Show show) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += show(item);
    first = false;
  }
  return text;
}

template <class Items>
std::string join(const Items& items, std::string_view separator = ", ") {
  return join(items, separator, [](const auto& item) { return str(item); });
}

}  // namespace fuser
