// From a Program to text.
#include <charconv>
#include <cmath>
#include <iterator>

#include "program/op_table.h"
#include "program/program.h"
#include "support/containers.h"
#include "support/text.h"

namespace fuser {
namespace {

std::string valueName(int value) {
  return value == Program::Statement::kUnused ? "_" : "%" + std::to_string(value);
}

struct OperandPrinter {
  std::string operator()(Operand::None /*none*/) const { return "None"; }
  std::string operator()(Operand::Value value) const { return valueName(value.number); }
  std::string operator()(bool flag) const { return flag ? "True" : "False"; }
  std::string operator()(int64_t whole) const { return std::to_string(whole); }
  std::string operator()(DType dtype) const { return toString(Type(dtype)); }
  std::string operator()(const std::string& text) const { return '"' + text + '"'; }

  // The fewest digits that read back exactly, and never those of an integer.
  std::string operator()(double real) const {
    if (std::isnan(real)) return "nan";
    char buffer[32];
    const std::string digits(buffer, std::to_chars(buffer, std::end(buffer), real).ptr);
    return digits.find_first_of(".en") == std::string::npos ? digits + ".0" : digits;
  }

  std::string operator()(const Operand::List& items) const {
    return "[" + join(items, ", ", [](const Operand& item) { return toString(item); }) + "]";
  }
};

std::string inputLine(const Program::Input& input, bool written) {
  std::string line = valueName(input.value) + (written ? " = written " : " = ");
  line += toString(input.kind);
  if (input.dynamic) line += " dynamic";
  if (!input.dynamicAxes.empty()) line += " dynamic(" + join(input.dynamicAxes) + ")";
  return line + "\n";
}

// Operands that have defaults go by keyword, unless they are the defaults.
std::string statementLine(const Program::Statement& statement) {
  std::string operands;
  bool byKeyword = false;
  for (int i = 0; i < count(statement.operands); ++i) {
    const Parameter& parameter = statement.op->parameters[i];
    const std::string operand = toString(statement.operands[i]);
    byKeyword = byKeyword || parameter.fallback;
    // As text, because 0.0 == -0.0.
    if (parameter.fallback && toString(*parameter.fallback) == operand) continue;
    if (!operands.empty()) operands += ", ";
    operands += byKeyword ? parameter.name + "=" + operand : operand;
  }
  return join(statement.results, ", ", valueName) + (statement.rounded ? " = rounded " : " = ") +
         statement.op->name + "(" + operands + ")\n";
}

std::string outputLine(const Program::Output& output) {
  std::string line = "return " + valueName(output.value);
  if (output.dtype) line += " " + toString(Type(*output.dtype));
  if (output.order) line += " order(" + join(*output.order) + ")";
  return line + "\n";
}

}  // namespace

std::string toString(ValueKind kind) {
  constexpr const char* kNames[] = {"tensor", "int", "float", "bool"};
  return kNames[static_cast<int>(kind)];
}

std::string toString(const Operand& operand) {
  return std::visit(OperandPrinter(), operand.content);
}

std::string toString(const Program& program) {
  std::string text = str("fuser ", kProgramVersion, "\n");
  if (program.eagerRounding) text += "rounding eager\n";
  for (int i = 0; i < count(program.tensors); ++i) {
    text += inputLine(program.tensors[i], i < program.writtenCount);
  }
  for (const Program::Input& input : program.scalars) text += inputLine(input, /*written=*/false);
  for (const Program::Statement& statement : program.statements) text += statementLine(statement);
  for (const Program::Write& write : program.writes) {
    text += "write " + valueName(write.destination) + " = " + valueName(write.source) + "\n";
  }
  for (const Program::Output& output : program.outputs) text += outputLine(output);
  return text;
}

}  // namespace fuser
