#include "ir/type.h"

#include <array>
#include <charconv>
#include <string_view>

#include "support/text.h"

namespace fuser {

int byteSize(Type type) {
  constexpr std::array kBytes = {1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
  const int element = kBytes.at(static_cast<size_t>(type.dtype));
  const std::array byTuple = {element, 3 * element, 2 * element, 16};
  return byTuple.at(static_cast<size_t>(type.tuple));
}

std::string toString(Type type) {
  constexpr std::array<std::string_view, 10> kNames = {"bool",    "uint8",  "int8",    "int16",
                                                       "int32",   "int64",  "float16", "bfloat16",
                                                       "float32", "float64"};
  constexpr std::array<std::string_view, 4> kTuples = {"", "moments of ", "max and sum of ",
                                                       "indexed "};
  return str(kTuples.at(static_cast<size_t>(type.tuple)),
             kNames.at(static_cast<size_t>(type.dtype)));
}

std::string toString(const Number& number) {
  if (const auto* flag = std::get_if<bool>(&number)) return *flag ? "true" : "false";
  if (const auto* whole = std::get_if<int64_t>(&number)) return std::to_string(*whole);
  std::array<char, 32> digits{};
  return {digits.begin(), std::to_chars(digits.begin(), digits.end(), toDouble(number)).ptr};
}

double toDouble(const Number& number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

}  // namespace fuser
