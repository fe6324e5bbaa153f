#include "torch/autograd/generalizer.h"

#include <bit>

#include "support/containers.h"
#include "support/text.h"

namespace fuser {
namespace {

constexpr size_t kMostHistories = 256;

void collectLiterals(Operand& operand, std::vector<Operand*>& literals) {
  if (operand.as<int64_t>() || operand.as<double>()) literals.push_back(&operand);
  if (auto* list = std::get_if<Operand::List>(&operand.content)) {
    for (Operand& item : *list) collectLiterals(item, literals);
  }
}

std::vector<Operand*> literalsOf(Program& program) {
  std::vector<Operand*> literals;
  for (Program::Statement& statement : program.statements) {
    for (Operand& operand : statement.operands) collectLiterals(operand, literals);
  }
  return literals;
}

std::string withoutLiterals(Program program, const std::vector<SizedType>& types) {
  for (Operand* literal : literalsOf(program))
    *literal = {literal->as<double>() ? "real" : "whole"};
  return toString(program) + join(types, " ", [](const SizedType& type) {
           return str(static_cast<int>(type.dtype), ':', type.sizes.size());
         });
}

}  // namespace

std::vector<bool> Generalizer::findChanged(const std::string& form,
                                           const std::vector<int64_t>& numbers) {
  const std::lock_guard lock(mutex_);
  if (histories_.size() >= kMostHistories && !histories_.contains(form)) histories_.clear();
  History& history =
      histories_.try_emplace(form, History{numbers, std::vector<bool>(numbers.size())})
          .first->second;
  for (int i = 0; i < count(numbers); ++i) {
    if (numbers[i] != history.first[i]) history.hasChanged[i] = true;
  }
  return history.hasChanged;
}

std::vector<Number> Generalizer::generalize(Program& program, const std::vector<SizedType>& types) {
  const std::vector<Operand*> literals = literalsOf(program);
  std::vector<int64_t> numbers;
  for (const SizedType& type : types) appendAll(numbers, type.sizes);
  for (const Operand* literal : literals) {
    const auto* real = literal->as<double>();
    numbers.push_back(real ? std::bit_cast<int64_t>(*real) : *literal->as<int64_t>());
  }
  const std::vector<bool> changed = findChanged(withoutLiterals(program, types), numbers);

  auto hasChanged = changed.begin();
  for (int i = 0; i < count(types); ++i) {
    for (int axis = 0; axis < count(types[i].sizes); ++axis) {
      if (*hasChanged++) program.tensors[i].dynamicAxes.push_back(axis);
    }
  }
  std::vector<Number> scalars;
  for (Operand* literal : literals) {
    if (!*hasChanged++) continue;
    const auto* whole = literal->as<int64_t>();
    scalars.push_back(whole ? Number(*whole) : Number(*literal->as<double>()));
    program.scalars.push_back({.value = program.valueCount,
                               .kind = whole ? ValueKind::Int : ValueKind::Float,
                               .dynamic = whole != nullptr});
    *literal = {Operand::Value{program.valueCount++}};
  }
  return scalars;
}

}  // namespace fuser
