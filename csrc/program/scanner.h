// Reads the words, punctuation and operands of program text, a line at a time.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>

#include "program/program.h"

namespace fuser {

// Every method first passes over spaces and comments, and none but endLine leaves the line. Those
// that find something else than they expect throw a UserError with the line and column.
class Scanner {
 public:
  using Names = std::unordered_map<std::string_view, int>;

  explicit Scanner(std::string_view text);

  bool atEnd() const { return next_ == text_.size(); }
  // The next character, or '\n' at the end of the line.
  char peek();
  // Where the next token starts.
  size_t position();
  void rewind(size_t position) { next_ = position; }

  bool accept(char punctuation);
  bool accept(std::string_view word);
  void expect(char punctuation);
  // Moves to the next line that holds something.
  void endLine();

  // Letters, digits, underscores and dots. Empty if there are none.
  std::string_view optionalWord();
  std::string_view word(std::string_view expected);
  // "%name", with its sign.
  std::string_view name();
  int value(const Names& names);
  int64_t integer();
  Operand operand(const Names& names, int depth = 0);

  [[noreturn]] void fail(size_t position, std::string_view message) const;
  [[noreturn]] void failExpecting(std::string_view expected);

 private:
  void skipBlankLines();
  Operand number();
  Operand quoted();

  std::string_view text_;
  size_t next_ = 0;
};

// A word of the user's, cut to a length that suits a message, in quotes.
std::string quote(std::string_view word);

}  // namespace fuser
