// Any text is refused with a UserError, or gives a program that prints and parses to itself.
// Seeds are in programs/.
#include <cstdint>
#include <optional>

#include "program/program.h"
#include "support/error.h"

namespace fuser {
namespace {

std::optional<Program> tryToParse(std::string_view text) {
  try {
    return parseProgram(text);
  } catch (const UserError&) {
    return std::nullopt;
  }
}

void check(std::string_view text) {
  if (const std::optional<Program> program = tryToParse(text)) {
    const std::string printed = toString(*program);
    FUSER_ASSERT(toString(parseProgram(printed)) == printed, "it does not parse to itself:\n",
                 printed);
  }
}

}  // namespace
}  // namespace fuser

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  fuser::check({reinterpret_cast<const char*>(data), size});
  return 0;
}
