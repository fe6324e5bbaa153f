#include "torch/interpreter.h"

#include <ATen/ScalarOps.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <cmath>

#include "program/op_table.h"
#include "support/containers.h"
#include "torch/dtypes.h"
#include "torch/tensors.h"

namespace fuser {
namespace {

using c10::IValue;
using c10::TypeKind;

// ---- Arithmetic on numbers

// Python's quotient and remainder.
template <class T>
std::pair<T, T> divideDown(T a, T b) {
  TORCH_CHECK(b != 0, "fuser: a scalar is divided by zero");
  T quotient{};
  T remainder{};
  if constexpr (std::is_integral_v<T>) {
    if (b == -1) return {static_cast<T>(0 - static_cast<uint64_t>(a)), 0};
    quotient = a / b;
    remainder = a % b;
  } else {
    remainder = std::fmod(a, b);
    quotient = std::round((a - remainder) / b);
  }
  if (remainder != 0 && (remainder < 0) != (b < 0)) return {quotient - 1, remainder + b};
  return {quotient, remainder};
}

template <class Symbolic>
std::optional<at::Scalar> sharedArithmetic(std::string_view name, const Symbolic& a,
                                           const Symbolic& b) {
  if (name == "add") return a + b;
  if (name == "sub") return a - b;
  if (name == "mul") return a * b;
  if (name == "neg") return a * Symbolic(-1);
  if (name == "min") return a.min(b);
  if (name == "max") return a.max(b);
  return std::nullopt;
}

c10::SymFloat toSymFloat(const at::Scalar& number) {
  if (number.isSymInt()) return static_cast<c10::SymFloat>(number.toSymInt());
  return number.toSymFloat();
}

at::Scalar arithmetic(std::string_view name, const at::Scalar& a, const at::Scalar& b) {
  if (name == "float") return toSymFloat(a);
  if (name == "truediv") return toSymFloat(a) / toSymFloat(b);
  const bool wantsQuotient = name == "floordiv";
  if (a.isFloatingPoint() || b.isFloatingPoint()) {
    if (auto result = sharedArithmetic(name, toSymFloat(a), toSymFloat(b))) return *result;
    const auto [quotient, remainder] = divideDown(a.toDouble(), b.toDouble());
    return wantsQuotient ? quotient : remainder;
  }
  if (auto result = sharedArithmetic(name, a.toSymInt(), b.toSymInt())) return *result;
  if (a.isSymbolic() || b.isSymbolic()) {  // symbolic integers round down by themselves
    return wantsQuotient ? a.toSymInt() / b.toSymInt() : a.toSymInt() % b.toSymInt();
  }
  const auto [quotient, remainder] = divideDown(a.toLong(), b.toLong());
  return wantsQuotient ? quotient : remainder;
}

// ---- From a program's operands to a schema's arguments

std::optional<c10::OperatorHandle> findOperator(const std::string& name,
                                                const std::string& overload) {
  return c10::Dispatcher::singleton().findSchema({name, overload == "default" ? "" : overload});
}

at::Scalar concrete(const at::Scalar& number) {
  if (number.isFloatingPoint()) return number.toDouble();
  return number.isBoolean() ? at::Scalar(number.toBool()) : at::Scalar(number.toLong());
}

std::optional<IValue> namedValue(const std::string& name, TypeKind kind) {
  if (kind == TypeKind::StringType) return name;
  if (kind == TypeKind::DeviceObjType) return c10::Device(name);
  if (kind == TypeKind::LayoutType && name == "strided") return c10::kStrided;
  if (kind != TypeKind::MemoryFormatType) return std::nullopt;
  if (name == "contiguous_format") return c10::MemoryFormat::Contiguous;
  if (name == "preserve_format") return c10::MemoryFormat::Preserve;
  if (name == "channels_last") return c10::MemoryFormat::ChannelsLast;
  if (name == "channels_last_3d") return c10::MemoryFormat::ChannelsLast3d;
  return std::nullopt;
}

std::optional<IValue> numberAs(const at::Scalar& number, TypeKind kind) {
  const bool isInteger = number.isIntegral(/*includeBool=*/false);
  if (kind == TypeKind::TensorType) return at::native::wrapped_scalar_tensor(concrete(number));
  if (kind == TypeKind::NumberType) return number;
  if (kind == TypeKind::FloatType) return number.toDouble();
  if (kind == TypeKind::BoolType && !number.isFloatingPoint()) return number.toBool();
  if (kind == TypeKind::SymIntType && isInteger) return number.toSymInt();
  if (kind == TypeKind::IntType && isInteger) return number.toLong();
  return std::nullopt;
}

std::vector<int> findLastReaders(const Program& program) {
  std::vector<int> last(program.valueCount);
  const int end = count(program.statements);
  for (int i = 0; i < end; ++i) {
    for (const Operand& operand : program.statements[i].operands) {
      forEachValue(operand, [&](int value) { last[value] = i; });
    }
  }
  for (const Program::Write& write : program.writes) {
    last[write.destination] = last[write.source] = end;
  }
  for (const Program::Output& output : program.outputs) last[output.value] = end;
  return last;
}

}  // namespace

Interpreter::Interpreter(const Program& program, at::TensorList written, at::TensorList tensors,
                         c10::ArrayRef<at::Scalar> scalars)
    : program_(program),
      lastReaders_(findLastReaders(program)),
      reshapesForViews_(std::ranges::any_of(tensors, mayBeBatch) &&
                        std::ranges::none_of(written, mayBeBatch)),
      values_(program.valueCount),
      fresh_(program.valueCount) {
  auto input = program_.tensors.begin();
  for (const at::TensorList list : {written, tensors}) {
    for (const at::Tensor& tensor : list) {
      values_[(input++)->value] = tensor;
      if (!device_ || device_->is_cpu()) device_ = tensor.device();
    }
  }
  for (int i = 0; i < count(scalars); ++i) {
    const bool isFloat = program_.scalars[i].kind == ValueKind::Float;
    values_[program_.scalars[i].value] = isFloat ? toSymFloat(scalars[i]) : scalars[i];
  }
}

void Interpreter::advance(int position) {
  const Program::Statement& statement = program_.statements[position];
  execute(statement);
  for (const Operand& operand : statement.operands) {
    forEachValue(operand, [&](int value) {
      if (lastReaders_[value] == position) values_[value] = IValue();
    });
  }
}

void Interpreter::define(int value, const at::Tensor& fresh) {
  values_[value] = fresh;
  fresh_[value] = true;
}

std::vector<at::Tensor> Interpreter::finish() {
  // A source that is a view might see an earlier write.
  for (const Program::Write& write : program_.writes) {
    const at::Tensor& source = tensor(write.source);
    writes_.emplace_back(tensor(write.destination), fresh_[write.source] ? source : source.clone());
  }
  std::vector<at::Tensor> results;
  for (const Program::Output& output : program_.outputs) results.push_back(finish(output));
  for (const auto& [destination, source] : writes_) destination.copy_(source);
  return results;
}

const at::Tensor& Interpreter::tensor(int value) const {
  TORCH_CHECK(values_[value].isTensor() && values_[value].toTensor().defined(),
              "fuser: the program uses a result that is None");
  return values_[value].toTensor();
}

std::optional<at::Scalar> Interpreter::number(const Operand& operand) const {
  if (const auto* flag = operand.as<bool>()) return *flag;
  if (const auto* whole = operand.as<int64_t>()) return *whole;
  if (const auto* real = operand.as<double>()) return *real;
  const auto* value = operand.as<Operand::Value>();
  if (value && values_[value->number].isScalar()) return values_[value->number].toScalar();
  return std::nullopt;
}

// Empty if the operand does not have the type.
std::optional<IValue> Interpreter::convert(const Operand& operand, const c10::TypePtr& type) const {
  const TypeKind kind = type->kind();
  if (kind == TypeKind::OptionalType) {
    if (operand.isNone()) return IValue();
    return convert(operand, type->containedType(0));
  }
  if (kind == TypeKind::ListType) return convertList(operand, type->containedType(0));
  if (const std::optional<at::Scalar> found = number(operand)) return numberAs(*found, kind);
  if (const auto* name = operand.as<std::string>()) return namedValue(*name, kind);
  const auto* dtype = operand.as<DType>();
  if (dtype && kind == TypeKind::ScalarTypeType) return toScalarType(*dtype);
  const auto* value = operand.as<Operand::Value>();
  if (value && kind == TypeKind::TensorType) return values_[value->number];
  if (value && kind == TypeKind::ScalarTypeType) return tensor(value->number).scalar_type();
  return std::nullopt;
}

std::optional<IValue> Interpreter::convertList(const Operand& operand,
                                               const c10::TypePtr& element) const {
  const auto* given = operand.as<Operand::List>();
  const bool isSymInt = element->kind() == TypeKind::SymIntType;
  if (!given && !isSymInt && element->kind() != TypeKind::IntType) return std::nullopt;
  std::vector<IValue> items;
  for (const Operand& item : given ? *given : Operand::List{operand}) {
    std::optional<IValue> converted = convert(item, element);
    if (!converted) return std::nullopt;
    items.push_back(std::move(*converted));
  }
  const bool areInts = isSymInt && std::ranges::all_of(items, &IValue::isInt);
  c10::impl::GenericList list(areInts ? c10::IntType::get() : element);
  for (IValue& item : items) list.push_back(std::move(item));
  return list;
}

c10::OperatorHandle Interpreter::operatorOf(const Program::Statement& statement) const {
  const std::string& full = statement.op->name;
  const std::string name = full.substr(0, full.find('.')) + "::" + statement.op->shortName();
  const std::string overload = full.substr(full.rfind('.') + 1);
  // A tensor cannot wrap a symbolic number, but the overload for numbers takes one.
  if (overload.starts_with("Tensor") && count(statement.operands) > 1 &&
      number(statement.operands[1]).value_or(0).isSymbolic()) {
    const auto forNumbers = findOperator(name, "Scalar" + overload.substr(sizeof("Tensor") - 1));
    if (forNumbers) return *forNumbers;
  }
  const auto found = findOperator(name, overload);
  TORCH_CHECK(found, "fuser: this release of PyTorch has no ", full);
  return *found;
}

torch::jit::Stack Interpreter::call(const Program::Statement& statement) {
  const c10::OperatorHandle handle = operatorOf(statement);
  torch::jit::Stack stack;
  for (const c10::Argument& parameter : handle.schema().arguments()) {
    if (stack.size() >= statement.operands.size()) {  // one that a later PyTorch added
      stack.push_back(parameter.default_value().value_or(IValue()));
      continue;
    }
    const Operand& operand = statement.operands[stack.size()];
    std::optional<IValue> argument = convert(operand, parameter.real_type());
    TORCH_CHECK(argument, "fuser: ", statement.op->name, " takes ", parameter.real_type()->str(),
                " for '", parameter.name(), "', but was given ", toString(operand));
    if (statement.op->role == OpRole::Factory && parameter.name() == "device" && operand.isNone()) {
      argument = device_;
    }
    stack.push_back(std::move(*argument));
  }
  for (const int position : statement.op->updated(statement.operands)) {  // it gets a copy
    const at::Tensor destination = stack[position].toTensor();
    stack[position] = writes_.emplace_back(destination, destination.clone()).second;
  }
  handle.callBoxed(stack);
  if (statement.op->resultCount != OpDefinition::kList) return stack;
  return stack[0].toListRef().vec();
}

// The ops that PyTorch's dispatcher lacks, or has only with Python loaded.
torch::jit::Stack Interpreter::evaluate(const Program::Statement& statement) {
  const std::string& name = statement.op->name;
  const Operand& first = statement.operands.front();
  const Operand& last = statement.operands.back();
  if (name.starts_with("scalar.")) {
    const std::optional<at::Scalar> a = number(first);
    const std::optional<at::Scalar> b = number(last);
    TORCH_CHECK(a && b, "fuser: ", name, " takes numbers");
    return {arithmetic(statement.op->shortName(), *a, *b)};
  }
  if (name == "prims.convert_element_type.default") {
    const std::optional<IValue> self = convert(first, c10::TensorType::get());
    const std::optional<IValue> dtype = convert(last, c10::ScalarTypeType::get());
    TORCH_CHECK(self && dtype, "fuser: ", name, " takes a tensor and a dtype");
    return {self->toTensor().to(dtype->toScalarType(), false, /*copy=*/true)};
  }
  if (name == "aten.copy.default") {  // it has no derivative, but copy_ has
    const std::optional<IValue> self = convert(first, c10::TensorType::get());
    const std::optional<IValue> source = convert(statement.operands[1], c10::TensorType::get());
    TORCH_CHECK(self && source, "fuser: ", name, " takes two tensors");
    return {at::empty_like(self->toTensor()).copy_(source->toTensor())};
  }
  if (reshapesForViews_ && (name == "aten.view.default" || name == "aten._unsafe_view.default")) {
    const std::optional<IValue> self = convert(first, c10::TensorType::get());
    const OpDefinition* reshape = OpTable::instance().find("aten.reshape.default");
    if (self && mayBeBatch(self->toTensor()))
      return call({.op = reshape, .operands = statement.operands});
  }
  if (name != "aten._grad_sum_to_size.default") return call(statement);
  const OpDefinition* plain = OpTable::instance().find("aten.sum_to_size.default");
  if (!last.isNone()) return call({.op = plain, .operands = statement.operands});
  return call({.op = OpTable::instance().find("aten.alias.default"), .operands = {first}});
}

void Interpreter::execute(const Program::Statement& statement) {
  torch::jit::Stack results = evaluate(statement);
  TORCH_CHECK(results.size() == statement.results.size(), "fuser: ", statement.op->name, " gave ",
              results.size(), " results, but the program names ", statement.results.size());
  for (int i = 0; i < count(results); ++i) {
    const int value = statement.results[i];
    if (value == Program::Statement::kUnused) continue;
    values_[value] = std::move(results[i]);
    fresh_[value] = !statement.op->mayReturnView();
  }
}

// The result as kernels give it: in memory of its own, with the dtype and order asked for.
at::Tensor Interpreter::finish(const Program::Output& output) {
  const at::Tensor& value = tensor(output.value);
  const c10::ScalarType dtype = output.dtype ? toScalarType(*output.dtype) : value.scalar_type();
  const bool canKeep = fresh_[output.value] && dtype == value.scalar_type() &&
                       !value.unsafeGetTensorImpl()->has_symbolic_sizes_strides() &&
                       value.is_non_overlapping_and_dense();
  fresh_[output.value] = false;
  if (!output.order) return canKeep ? value : value.to(dtype, false, /*copy=*/true);

  const std::vector<int64_t> order(output.order->begin(), output.order->end());
  TORCH_CHECK(std::ssize(order) == value.dim(), "fuser: a result has ", value.dim(),
              " axes, but its order lists ", order.size());
  if (canKeep && value.permute(order).is_contiguous()) return value;
  return copyInOrder(value, order, dtype);
}

std::vector<at::Tensor> interpret(const Program& program, at::TensorList written,
                                  at::TensorList tensors, c10::ArrayRef<at::Scalar> scalars) {
  // Kernels know nothing of autocast, and the two must agree.
  const c10::impl::ExcludeDispatchKeyGuard withoutAutocast(c10::autocast_dispatch_keyset);
  Interpreter interpreter(program, written, tensors, scalars);
  for (int i = 0; i < count(program.statements); ++i) interpreter.advance(i);
  return interpreter.finish();
}

}  // namespace fuser
