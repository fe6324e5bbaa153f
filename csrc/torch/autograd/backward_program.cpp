#include "torch/autograd/backward_program.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <ranges>

#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

constexpr int kNone = Joint::kNone;
static_assert(kNone == Program::Statement::kUnused);

using Flags = std::vector<bool>;  // by value

// The value at each position.
std::vector<int> valuesOf(const Joint& joint) {
  std::vector<int> values = joint.inputs;
  appendAll(values, joint.results);
  appendAll(values, joint.resultGradients);
  return values;
}

Flags flagged(const Joint& joint, const std::vector<int>& values) {
  Flags flags(joint.program.valueCount);
  for (const int value : values) {
    if (value != kNone) flags[value] = true;
  }
  return flags;
}

void flagOperands(const Program::Statement& statement, Flags& flags) {
  for (const Operand& operand : statement.operands) {
    forEachValue(operand, [&](int value) { flags[value] = true; });
  }
}

bool mustRun(const Program::Statement& statement, const Flags& needed, const Flags& given) {
  return std::ranges::any_of(statement.results, [&](int value) {
    return value != kNone && needed[value] && !given[value];
  });
}

// The roots, and all that it takes to compute them from the given values.
Flags neededFor(const Joint& joint, const std::vector<int>& roots, const std::vector<int>& given) {
  Flags needed = flagged(joint, roots);
  const Flags isGiven = flagged(joint, given);
  for (const Program::Statement& statement : joint.program.statements | std::views::reverse) {
    if (mustRun(statement, needed, isGiven)) flagOperands(statement, needed);
  }
  return needed;
}

// The results that eager saves too, so that editing one before backward is an error there as well.
std::vector<int> resultsThatBackwardReads(const Joint& joint) {
  const Flags needed = neededFor(joint, joint.inputGradients, {});
  const Flags none(needed.size());
  Flags isRead(needed.size());
  for (const auto& statement :
       joint.program.statements | std::views::drop(joint.forwardStatements)) {
    if (mustRun(statement, needed, none)) flagOperands(statement, isRead);
  }
  std::vector<int> results;
  for (const int value : joint.results) {
    if (isRead[value] && !contains(joint.inputs, value)) appendUnique(results, value);
  }
  return results;
}

// Backward may compare a maximum with its operand. If the one is saved and the other is computed
// again, in another order of summing, nothing may match.
bool recomputesASourceOf(const Joint& joint, const std::vector<int>& results) {
  const Flags needed = neededFor(joint, joint.inputGradients, results);
  const Flags isSource = neededFor(joint, results, {});
  for (int value = 0; value < joint.program.valueCount; ++value) {
    if (needed[value] && isSource[value] && !contains(joint.inputs, value) &&
        !contains(results, value)) {
      return true;
    }
  }
  return false;
}

std::vector<int> savedWith(const Joint& joint, const std::vector<int>& results) {
  const Flags needed = neededFor(joint, joint.inputGradients, results);
  std::vector<int> positions;
  for (int i = 0; i < count(joint.inputs); ++i) {
    if (needed[joint.inputs[i]]) positions.push_back(i);
  }
  for (const int value : results) {
    if (needed[value]) positions.push_back(count(joint.inputs) + indexOf(joint.results, value));
  }
  return positions;
}

int64_t bytesAt(const Joint& joint, const std::vector<int>& positions) {
  const std::vector<int> values = valuesOf(joint);
  int64_t bytes = 0;
  for (const int position : positions) {
    const SizedType& type = joint.types[values[position]];
    bytes += std::accumulate(type.sizes.begin(), type.sizes.end(), int64_t{byteSize(type.dtype)},
                             std::multiplies());
  }
  return bytes;
}

void renumber(Operand& operand, const std::vector<int>& numbers) {
  if (auto* value = std::get_if<Operand::Value>(&operand.content)) {
    FUSER_ASSERT(numbers[value->number] != kNone, "backward reads a tensor that was not saved");
    value->number = numbers[value->number];
  }
  if (auto* list = std::get_if<Operand::List>(&operand.content)) {
    for (Operand& item : *list) renumber(item, numbers);
  }
}

}  // namespace

// Inputs, unless results take no more memory: the next layer often keeps those alive anyway.
std::vector<int> chooseSaved(const Joint& joint) {
  const std::vector<int> results = resultsThatBackwardReads(joint);
  std::vector<int> onlyInputs = savedWith(joint, {});
  std::vector<int> withResults = savedWith(joint, results);
  const bool isBetter = bytesAt(joint, withResults) <= bytesAt(joint, onlyInputs);
  return isBetter && !recomputesASourceOf(joint, results) ? withResults : onlyInputs;
}

BackwardProgram extractBackward(const Joint& joint, const std::vector<int>& saved,
                                const std::vector<std::vector<int>>& orders) {
  const std::vector<int> values = valuesOf(joint);
  const int firstGradient = count(joint.inputs) + count(joint.results);
  std::vector<int> available = saved;
  for (int position = firstGradient; position < count(values); ++position) {
    if (values[position] != kNone) available.push_back(position);
  }
  std::vector<int> given(available.size());
  std::ranges::transform(available, given.begin(), [&](int position) { return values[position]; });

  BackwardProgram backward{.program = {.eagerRounding = joint.program.eagerRounding}};
  Program& program = backward.program;
  std::vector<int> computed;
  for (int i = 0; i < count(joint.inputs); ++i) {
    const int value = joint.inputGradients[i];
    BackwardProgram::Gradient& gradient = backward.gradients.emplace_back();
    if (value == kNone) continue;
    if (contains(joint.resultGradients, value)) {
      gradient.position = firstGradient + indexOf(joint.resultGradients, value);
      continue;
    }
    if (!contains(computed, value)) {
      computed.push_back(value);
      program.outputs.push_back({value, joint.types[value].dtype, orders[i]});
    }
    gradient.result = indexOf(computed, value);
  }

  const Flags needed = neededFor(joint, computed, given);
  const Flags isGiven = flagged(joint, given);
  std::vector<int> numbers(joint.program.valueCount, kNone);
  for (const int position : available) {
    const int value = values[position];
    // The last gradient is always given, as it tells a program of zeros where to run.
    if ((!needed[value] && position != available.back()) || numbers[value] != kNone) continue;
    program.tensors.push_back({.value = numbers[value] = program.valueCount++});
    backward.positions.push_back(position);
    backward.types.push_back(joint.types[value]);
  }
  for (Program::Statement statement : joint.program.statements) {
    if (!mustRun(statement, needed, isGiven)) continue;
    for (Operand& operand : statement.operands) renumber(operand, numbers);
    for (int& value : statement.results) {
      const bool isUsed = value != kNone && needed[value] && !isGiven[value];
      value = isUsed ? numbers[value] = program.valueCount++ : kNone;
    }
    program.statements.push_back(std::move(statement));
  }
  for (Program::Output& output : program.outputs) output.value = numbers[output.value];
  return backward;
}

}  // namespace fuser
