// From text to a Program.
#include <algorithm>

#include "program/op_table.h"
#include "program/program.h"
#include "program/scanner.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : scanner_(text) {}

  Program parse() {
    header();
    while (!scanner_.atEnd()) {
      lineStart_ = scanner_.position();
      if (scanner_.accept("write")) {
        write();
      } else if (scanner_.accept("return")) {
        output();
      } else {
        definition();
      }
      scanner_.endLine();
    }
    return std::move(program_);
  }

 private:
  enum class Section : uint8_t { Inputs, Statements, Writes, Outputs };
  struct Name {
    std::string_view text;  // empty for "_"
    size_t position = 0;
  };
  struct Facts {
    bool isTensor = true;
    bool writable = false;
  };

  void header() {
    if (!scanner_.accept("fuser")) scanner_.failExpecting(str("'fuser ", kProgramVersion, "'"));
    const size_t start = scanner_.position();
    const int64_t version = scanner_.integer();
    if (version < 1) scanner_.fail(start, "versions start at 1");
    if (version > kProgramVersion) {
      scanner_.fail(start,
                    str("the program has version ", version, ", which is newer than this ",
                        "torch_fuser reads (up to ", kProgramVersion, "): upgrade torch_fuser"));
    }
    scanner_.endLine();
    if (!scanner_.accept("rounding")) return;
    if (!scanner_.accept("eager")) scanner_.failExpecting("'eager'");
    program_.eagerRounding = true;
    scanner_.endLine();
  }

  void enter(Section section) {
    if (section < section_) {
      scanner_.fail(lineStart_, "the order of lines is inputs, statements, writes, returns");
    }
    section_ = section;
  }

  int define(const Name& name, const Facts& facts) {
    if (name.text.empty()) return Program::Statement::kUnused;
    if (!names_.emplace(name.text, program_.valueCount).second) {
      scanner_.fail(name.position, quote(name.text) + " is defined twice");
    }
    facts_.push_back(facts);
    return program_.valueCount++;
  }

  void definition() {
    std::vector<Name> names;
    do {
      const size_t start = scanner_.position();
      if (program_.valueCount + count(names) >= kMaxProgramValues) {
        scanner_.fail(start, str("a program has at most ", kMaxProgramValues, " values"));
      }
      names.push_back({scanner_.accept("_") ? std::string_view() : scanner_.name(), start});
    } while (scanner_.accept(','));
    scanner_.expect('=');

    if (scanner_.accept("written")) {
      if (!scanner_.accept("tensor")) scanner_.failExpecting("'tensor'");
      return input(names, ValueKind::Tensor, /*written=*/true);
    }
    for (ValueKind kind : {ValueKind::Tensor, ValueKind::Int, ValueKind::Float, ValueKind::Bool}) {
      if (scanner_.accept(toString(kind))) return input(names, kind, /*written=*/false);
    }
    statement(names);
  }

  void input(const std::vector<Name>& names, ValueKind kind, bool written) {
    enter(Section::Inputs);
    if (names.size() != 1 || names[0].text.empty()) {
      scanner_.fail(lineStart_, "an input has one name");
    }
    const bool isTensor = kind == ValueKind::Tensor;
    Program::Input input{.value = define(names[0], {isTensor, written}), .kind = kind};
    if (kind == ValueKind::Int) input.dynamic = scanner_.accept("dynamic");
    if (isTensor && scanner_.accept("dynamic")) input.dynamicAxes = axes();
    if (written && program_.writtenCount++ != count(program_.tensors)) {
      scanner_.fail(lineStart_, "written tensors come before the other tensors");
    }
    (isTensor ? program_.tensors : program_.scalars).push_back(std::move(input));
  }

  bool isWritable(const Operand& operand) const {
    const auto* value = operand.as<Operand::Value>();
    return value && facts_[value->number].writable;
  }

  void statement(const std::vector<Name>& names) {
    enter(Section::Statements);
    Program::Statement statement{.rounded = scanner_.accept("rounded")};
    const size_t start = scanner_.position();
    const std::string_view name = scanner_.word("an op or a kind of input");
    const OpDefinition* op = statement.op = OpTable::instance().find(name);
    if (!op) scanner_.fail(start, quote(name) + " is not an op that a program can name");
    statement.operands = operands(*op, start);
    if (op->resultCount != OpDefinition::kList && op->resultCount != count(names)) {
      scanner_.fail(lineStart_, str(name, " has ", op->resultCount, " result",
                                    op->resultCount == 1 ? "" : "s", ", not ", names.size()));
    }

    for (const int position : op->updated(statement.operands)) {
      if (isWritable(statement.operands[position])) continue;
      scanner_.fail(start, str(name, " updates ", op->parameters[position].name,
                               " in place, so that must be a written tensor, or a view of one"));
    }

    const Facts facts{.isTensor = op->role != OpRole::Scalar,
                      .writable = op->role == OpRole::View && isWritable(statement.operands[0])};
    for (const Name& result : names) statement.results.push_back(define(result, facts));
    program_.statements.push_back(std::move(statement));
  }

  std::vector<Operand> operands(const OpDefinition& op, size_t start) {
    std::vector<Operand> positional;
    Keywords keywords;
    scanner_.expect('(');
    while (!scanner_.accept(')')) {
      if (positional.size() + keywords.size() > 0 && !scanner_.accept(',')) {
        scanner_.failExpecting("',' or ')'");
      }
      const size_t operandStart = scanner_.position();
      const std::string_view keyword = scanner_.optionalWord();
      if (!keyword.empty() && scanner_.accept('=')) {
        keywords.emplace_back(keyword, scanner_.operand(names_));
        continue;
      }
      scanner_.rewind(operandStart);
      if (!keywords.empty()) scanner_.failExpecting("a keyword, as the operand before has one");
      positional.push_back(scanner_.operand(names_));
    }
    try {
      return bindOperands(op, std::move(positional), keywords);
    } catch (const UserError& error) {
      scanner_.fail(start, error.what());
    }
  }

  // "(0, 2, 1)"
  std::vector<int> axes() {
    std::vector<int> found;
    scanner_.expect('(');
    if (scanner_.accept(')')) return found;
    do {
      const size_t start = scanner_.position();
      const int64_t axis = scanner_.integer();
      if (axis < 0 || axis >= kMaxRank) {
        scanner_.fail(start, str("an axis is from 0 to ", kMaxRank - 1));
      }
      if (contains(found, axis)) scanner_.fail(start, str("axis ", axis, " is listed twice"));
      found.push_back(static_cast<int>(axis));
    } while (scanner_.accept(','));
    scanner_.expect(')');
    return found;
  }

  int tensor() {
    const size_t start = scanner_.position();
    const int value = scanner_.value(names_);
    if (!facts_[value].isTensor) scanner_.fail(start, "expected a tensor, but found a number");
    return value;
  }

  void write() {
    enter(Section::Writes);
    const size_t start = scanner_.position();
    const int destination = tensor();
    if (!facts_[destination].writable) {
      scanner_.fail(start, "only a written tensor, or a view of one, can be written");
    }
    scanner_.expect('=');
    program_.writes.push_back({destination, tensor()});
  }

  void output() {
    enter(Section::Outputs);
    Program::Output output{.value = tensor()};
    const size_t afterName = scanner_.position();
    output.dtype = findDType(scanner_.optionalWord());
    if (!output.dtype) scanner_.rewind(afterName);
    const size_t start = scanner_.position();
    if (scanner_.accept("order")) {
      const std::vector<int> order = axes();
      if (std::ranges::any_of(order, [&](int axis) { return axis >= count(order); })) {
        scanner_.fail(start, "an order lists every axis once");
      }
      output.order = order;
    }
    program_.outputs.push_back(std::move(output));
  }

  Scanner scanner_;
  Scanner::Names names_;
  std::vector<Facts> facts_;  // by value
  Program program_;
  Section section_ = Section::Inputs;
  size_t lineStart_ = 0;
};

}  // namespace

Program parseProgram(std::string_view text) {
  FUSER_CHECK(text.size() <= kMaxProgramBytes, "the program has ", text.size(),
              " bytes, and the limit is ", kMaxProgramBytes);
  return Parser(text).parse();
}

Program parseInlineProgram(std::string text) {
  std::ranges::replace(text, ';', '\n');
  return parseProgram(text);
}

}  // namespace fuser
