// PyTorch has no table of these rules to read, and a composite op follows those of its parts. So
// the program is interpreted once for each set of dtypes, to see which ops autocast changes. Every
// rule casts the floating operands to the dtype that the result then has.
#include "torch/script/autocast.h"

#include <ATen/autocast_mode.h>

#include "program/op_table.h"
#include "support/containers.h"
#include "torch/dtypes.h"
#include "torch/interpreter.h"

namespace fuser {
namespace {

constexpr c10::DeviceType kDeviceTypes[] = {c10::kCPU, c10::kCUDA};

// Empty if it raises, as an op on mixed dtypes may.
std::optional<c10::ScalarType> dtypeWithoutAutocast(Interpreter& interpreter,
                                                    const Program::Statement& statement) {
  const c10::impl::ExcludeDispatchKeyGuard withoutAutocast(c10::autocast_dispatch_keyset);
  try {
    return interpreter.evaluate(statement).front().toTensor().scalar_type();
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

// The dtype that autocast runs the statement in, if that is not the usual one.
std::optional<DType> findRule(Interpreter& interpreter, const Program::Statement& statement) {
  if (statement.op->role != OpRole::Compute) return std::nullopt;
  const c10::IValue result = interpreter.evaluate(statement).front();
  if (!result.isTensor() || !result.toTensor().defined()) return std::nullopt;
  const c10::ScalarType dtype = result.toTensor().scalar_type();
  if (!c10::isFloatingType(dtype) || dtype == dtypeWithoutAutocast(interpreter, statement)) {
    return std::nullopt;
  }
  return toDType(dtype);
}

void castOperand(Operand& operand, DType dtype, const Interpreter& interpreter, Program& program) {
  if (auto* list = std::get_if<Operand::List>(&operand.content)) {
    for (Operand& item : *list) castOperand(item, dtype, interpreter, program);
  }
  const auto* value = operand.as<Operand::Value>();
  if (!value || !interpreter.isTensor(value->number)) return;
  const at::Tensor& tensor = interpreter.tensor(value->number);
  if (!tensor.is_floating_point() || tensor.scalar_type() == toScalarType(dtype)) return;
  const OpDefinition& cast = *OpTable::instance().find("aten._to_copy.default");
  program.statements.push_back({.op = &cast,
                                .operands = bindOperands(cast, {operand, {dtype}}, {}),
                                .results = {program.valueCount}});
  operand = {Operand::Value{program.valueCount++}};
}

std::string addCasts(const ProgramCall& call) {
  const Program& original = *call.cached->program;
  // Detached, or autocast would keep its cast of a weight for later ops.
  std::vector<at::Tensor> tensors;
  for (const at::Tensor& tensor : call.tensors) tensors.push_back(tensor.detach());
  Interpreter interpreter(original, {}, tensors, call.scalars);
  Program program = original;
  program.statements.clear();
  for (int i = 0; i < count(original.statements); ++i) {
    Program::Statement statement = original.statements[i];
    if (const std::optional<DType> dtype = findRule(interpreter, statement)) {
      for (Operand& operand : statement.operands)
        castOperand(operand, *dtype, interpreter, program);
    }
    program.statements.push_back(std::move(statement));
    interpreter.advance(i);
  }
  return toString(program);
}

}  // namespace

bool isAutocastOn() { return std::ranges::any_of(kDeviceTypes, at::autocast::is_autocast_enabled); }

std::shared_ptr<const std::string> withAutocast(const ProgramCall& call) {
  CacheKey key;
  for (const c10::DeviceType type : kDeviceTypes) {
    const bool isOn = at::autocast::is_autocast_enabled(type);
    key.push_back(isOn ? static_cast<int64_t>(at::autocast::get_autocast_dtype(type)) : -1);
  }
  for (const at::Tensor& tensor : call.tensors) {
    key.insert(key.end(), {static_cast<int64_t>(tensor.scalar_type()),
                           static_cast<int64_t>(tensor.device().type()), tensor.dim()});
  }
  return call.cached->autocastTexts.find(
      std::move(key), [&] { return std::make_shared<const std::string>(addCasts(call)); });
}

}  // namespace fuser
