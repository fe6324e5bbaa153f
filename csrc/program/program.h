// A program: a short text of ATen calls, and its parsed form. docs/programs.md has the grammar.
//
//   fuser 1
//   %0 = tensor
//   %1 = tensor
//   %2 = aten.add.Tensor(%0, %1, alpha=2)
//   return %2
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "ir/type.h"

namespace fuser {

struct OpDefinition;

constexpr int kProgramVersion = 1;
constexpr size_t kMaxProgramBytes = size_t{64} << 20;
constexpr int kMaxProgramValues = 1'000'000;
constexpr int kMaxListNesting = 4;
constexpr int kMaxRank = 64;

// What an op is given for one of its parameters.
struct Operand {
  using None = std::monostate;
  struct Value {
    int number = 0;
    bool operator==(const Value&) const = default;
  };
  using List = std::vector<Operand>;

  // Devices, layouts and memory formats are strings: "cuda:0", "strided", "channels_last".
  std::variant<None, Value, bool, int64_t, double, DType, std::string, List> content;

  template <class T>
  const T* as() const {
    return std::get_if<T>(&content);
  }
  bool isNone() const { return as<None>() != nullptr; }
  bool operator==(const Operand&) const = default;
};

// Calls `visitor` with the number of each value in the operand.
template <class Visitor>
void forEachValue(const Operand& operand, const Visitor& visitor) {
  if (const auto* value = operand.as<Operand::Value>()) visitor(value->number);
  if (const auto* list = operand.as<Operand::List>()) {
    for (const Operand& item : *list) forEachValue(item, visitor);
  }
}

enum class ValueKind : uint8_t { Tensor, Int, Float, Bool };

struct Program {
  struct Input {
    int value = 0;
    ValueKind kind = ValueKind::Tensor;
    bool dynamic = false;          // of an integer
    std::vector<int> dynamicAxes;  // of a tensor
  };
  struct Statement {
    static constexpr int kUnused = -1;
    const OpDefinition* op = nullptr;
    std::vector<Operand> operands;  // one for each of the op's parameters, defaults filled in
    std::vector<int> results;       // values, or kUnused
    bool rounded = false;
  };
  struct Write {
    int destination = 0;  // a written input, or a view of one
    int source = 0;
  };
  struct Output {
    int value = 0;
    std::optional<DType> dtype;
    std::optional<std::vector<int>> order;  // its axes, from the outermost in memory
  };

  DType defaultDType = DType::Float;  // not in the text: the caller's torch.get_default_dtype()
  bool eagerRounding = false;
  int valueCount = 0;
  int writtenCount = 0;
  std::vector<Input> tensors;  // the written ones come first
  std::vector<Input> scalars;
  std::vector<Statement> statements;
  std::vector<Write> writes;
  std::vector<Output> outputs;
};

// Throws a UserError with the line and column of the first fault.
Program parseProgram(std::string_view text);
// The same for a program inside a string of another, whose lines end in semicolons.
Program parseInlineProgram(std::string text);
// Text that parses to the same program.
std::string toString(const Program& program);
std::string toString(const Operand& operand);
std::string toString(ValueKind kind);

}  // namespace fuser
