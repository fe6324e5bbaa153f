#include "program/scanner.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "support/error.h"

namespace fuser {
namespace {

bool isDigit(char c) { return c >= '0' && c <= '9'; }

bool isNameCharacter(char c) {
  return isDigit(c) || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_';
}

bool isPrintable(char c) { return c >= ' ' && c <= '~'; }

template <class T>
bool parseAll(std::string_view text, T& value) {
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, value);
  return error == std::errc() && stop == end;
}

}  // namespace

std::string quote(std::string_view word) {
  constexpr size_t kLongest = 60;
  return str("'", word.substr(0, kLongest), word.size() > kLongest ? "...'" : "'");
}

Scanner::Scanner(std::string_view text) : text_(text) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text_.starts_with(kByteOrderMark)) text_.remove_prefix(kByteOrderMark.size());
  skipBlankLines();
}

size_t Scanner::position() {
  next_ = std::min(text_.find_first_not_of(" \t\r", next_), text_.size());
  if (!atEnd() && text_[next_] == '#') next_ = std::min(text_.find('\n', next_), text_.size());
  return next_;
}

char Scanner::peek() { return position() == text_.size() ? '\n' : text_[next_]; }

bool Scanner::accept(char punctuation) {
  if (peek() != punctuation) return false;
  ++next_;
  return true;
}

bool Scanner::accept(std::string_view word) {
  const size_t start = position();
  if (optionalWord() == word) return true;
  rewind(start);
  return false;
}

void Scanner::expect(char punctuation) {
  if (!accept(punctuation)) failExpecting(str("'", punctuation, "'"));
}

void Scanner::skipBlankLines() {
  while (peek() == '\n' && !atEnd()) ++next_;
}

void Scanner::endLine() {
  if (peek() != '\n') failExpecting("the end of the line");
  skipBlankLines();
}

std::string_view Scanner::optionalWord() {
  const size_t start = position();
  while (!atEnd() && (isNameCharacter(text_[next_]) || text_[next_] == '.')) ++next_;
  return text_.substr(start, next_ - start);
}

std::string_view Scanner::word(std::string_view expected) {
  const std::string_view found = optionalWord();
  if (found.empty()) failExpecting(expected);
  return found;
}

std::string_view Scanner::name() {
  const size_t start = position();
  if (!accept('%')) failExpecting("a name such as %0");
  while (!atEnd() && isNameCharacter(text_[next_])) ++next_;
  if (next_ == start + 1) fail(start, "expected letters, digits or underscores after '%'");
  return text_.substr(start, next_ - start);
}

int Scanner::value(const Names& names) {
  const size_t start = position();
  const std::string_view found = name();
  const auto entry = names.find(found);
  if (entry == names.end()) fail(start, quote(found) + " is not defined");
  return entry->second;
}

int64_t Scanner::integer() {
  const size_t start = position();
  if (!isDigit(peek()) && peek() != '-') failExpecting("an integer");
  const Operand found = number();
  if (!found.as<int64_t>()) fail(start, "expected an integer");
  return *found.as<int64_t>();
}

Operand Scanner::number() {
  const size_t start = position();
  next_ = std::min(text_.find_first_not_of("0123456789+-.eEinfa", start), text_.size());
  const std::string_view digits = text_.substr(start, next_ - start);
  if (digits.find_first_not_of("-0123456789") == std::string_view::npos) {
    int64_t whole = 0;
    if (!parseAll(digits, whole)) fail(start, quote(digits) + " is not a 64-bit integer");
    return {whole};
  }
  double real = 0;
  if (!parseAll(digits, real)) fail(start, quote(digits) + " is not a 64-bit float");
  return {real};
}

Operand Scanner::quoted() {
  const size_t start = next_++;
  while (!atEnd() && isPrintable(text_[next_]) && text_[next_] != '"' && text_[next_] != '\\') {
    ++next_;
  }
  if (atEnd() || text_[next_] != '"') {
    fail(next_, "a string holds printable ASCII without backslashes, and ends with '\"'");
  }
  ++next_;
  return {std::string(text_.substr(start + 1, next_ - start - 2))};
}

Operand Scanner::operand(const Names& names, int depth) {
  const size_t start = position();
  const char first = peek();
  if (first == '%') return {Operand::Value{value(names)}};
  if (first == '"') return quoted();
  if (isDigit(first) || first == '-' || first == '.') return number();
  if (accept('[')) {
    if (depth == kMaxListNesting) fail(start, str("lists nest at most ", kMaxListNesting, " deep"));
    Operand::List items;
    if (accept(']')) return {items};
    do {
      items.push_back(operand(names, depth + 1));
    } while (accept(','));
    expect(']');
    return {std::move(items)};
  }
  const std::string_view found = optionalWord();
  if (found == "None") return {};
  if (found == "True" || found == "False") return {found == "True"};
  if (found == "inf") return {std::numeric_limits<double>::infinity()};
  if (found == "nan") return {std::numeric_limits<double>::quiet_NaN()};
  if (const std::optional<DType> dtype = findDType(found)) return {*dtype};
  rewind(start);
  failExpecting("an operand");
}

void Scanner::fail(size_t position, std::string_view message) const {
  const std::string_view before = text_.substr(0, position);
  const size_t lineStart = before.rfind('\n') + 1;  // 0 on the first line
  throw UserError(str("line ", std::ranges::count(before, '\n') + 1, ", column ",
                      position - lineStart + 1, ": ", message));
}

void Scanner::failExpecting(std::string_view expected) {
  const size_t start = position();
  const char first = peek();
  const std::string_view next = optionalWord();
  std::string found = str("the byte ", static_cast<int>(static_cast<unsigned char>(first)));
  if (isPrintable(first)) found = quote(next.empty() ? text_.substr(start, 1) : next);
  if (first == '\n') found = atEnd() ? "the end of the text" : "the end of the line";
  fail(start, str("expected ", expected, ", but found ", found));
}

}  // namespace fuser
