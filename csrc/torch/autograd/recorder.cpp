#include "torch/autograd/recorder.h"

#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>

#include "program/op_table.h"
#include "support/containers.h"
#include "support/error.h"
#include "torch/dtypes.h"
#include "torch/operands.h"

namespace fuser {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

// A factory takes its backend from its device, so it never gets to kRecordingKey. It has no tensor
// to give it an autograd key either, so only a recording thread reaches it by this one.
constexpr DispatchKey kFactoryKey = DispatchKey::AutogradOther;
constexpr c10::DispatchKeySet kKeys({kRecordingKey, kFactoryKey});

thread_local Recorder* current = nullptr;

const OpDefinition& tableOp(std::string_view name) {
  const OpDefinition* op = OpTable::instance().find(name);
  FUSER_ASSERT(op, name, " is not in the table");
  return *op;
}

Operand operandFor(int value) { return {Operand::Value{value}}; }

Operand sizesOf(const SizedType& type) {
  Operand::List items;
  for (const int64_t size : type.sizes) items.push_back({size});
  return {items};
}

SizedType typeOf(const at::Tensor& tensor) {
  const std::optional<DType> dtype = toDType(tensor.scalar_type());
  FUSER_SUPPORTED(dtype, "a tensor is ", c10::toString(tensor.scalar_type()));
  return {*dtype, tensor.sizes().vec()};
}

// zeros_like, new_ones, fill and the like read only the dtype and the sizes of their first operand.
bool isFill(const OpDefinition& op) { return op.family == "factory" && op.role != OpRole::Factory; }

// "aten::add" and "Tensor" for aten.add.Tensor.
c10::OperatorName operatorName(const OpDefinition& op) {
  const std::string overload = op.name.substr(op.name.rfind('.') + 1);
  return {op.name.substr(0, op.name.find('.')) + "::" + op.shortName(),
          overload == "default" ? "" : overload};
}

c10::OperatorName inPlaceName(const OpDefinition& op) {
  c10::OperatorName name = operatorName(op);
  if (op.name.starts_with("aten.pow.Tensor_")) name.overload_name.erase(0, sizeof("Tensor_") - 1);
  name.name += '_';
  return name;
}

// silu_backward has a composite kernel too, but backends get its structured one.
bool isComposite(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) &&
         !op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
}

}  // namespace

class Recorder::Kernel : public c10::OperatorKernel {
 public:
  explicit Kernel(const OpDefinition& op) : op_(op) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet /*keys*/, Stack* stack) {
    TORCH_CHECK_NOT_IMPLEMENTED(current, handle.operator_name(), " has no kernel for this backend");
    current->record(op_, handle.schema(), *stack);
  }

 private:
  const OpDefinition& op_;
};

// Composite ops get no kernel: autograd differentiates their parts.
void Recorder::registerKernels() {
  static auto* const libraries = new std::map<std::string, torch::Library>;
  const auto implement = [&](const c10::OperatorName& name, const OpDefinition& op) {
    const std::optional<c10::OperatorHandle> handle = c10::Dispatcher::singleton().findSchema(name);
    const DispatchKey key = op.role == OpRole::Factory ? kFactoryKey : kRecordingKey;
    if (!handle || isComposite(*handle) || handle->hasKernelForDispatchKey(key)) return;
    const std::string space = name.name.substr(0, name.name.find(':'));
    torch::Library& library =
        libraries->try_emplace(space, torch::Library::IMPL, space, std::nullopt, __FILE__, __LINE__)
            .first->second;
    library.impl(c10::toString(name).c_str(), key,
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(op)));
  };
  for (const auto& [name, op] : OpTable::instance().all()) {
    if (op.role == OpRole::Scalar || op.isOnlyForFx || name.starts_with("prims.")) continue;
    // Whether a view is possible depends on strides, which a later call may change.
    const bool needsStrides = op.name == "aten.view.default" || op.shortName() == "_unsafe_view";
    implement(operatorName(op), needsStrides ? tableOp("aten.reshape.default") : op);
    // pow.Scalar takes a number as its base, but pow_.Scalar as its exponent.
    if (op.role == OpRole::Compute && name != "aten.pow.Scalar") implement(inPlaceName(op), op);
  }
  implement({"aten::unsqueeze_", ""}, tableOp("aten.unsqueeze.default"));
  implement({"aten::_reshape_alias", ""}, tableOp("aten.reshape.default"));
  implement({"aten::_efficientzerotensor", ""}, tableOp("aten.zeros.default"));
}

Recorder::Recorder(DType defaultDType) : builder(defaultDType), keys_(kKeys) {
  static std::once_flag registered;
  std::call_once(registered, registerKernels);
  FUSER_ASSERT(!current, "this thread is recording already");
  current = this;
}

Recorder::~Recorder() { current = nullptr; }

// ---- Stand-ins

at::Tensor Recorder::makeStandIn(const SizedType& type, std::optional<int> value) {
  at::Tensor tensor = at::detail::empty_meta(type.sizes, toScalarType(type.dtype));
  const c10::StorageImpl* key = tensor.storage().unsafeGetStorageImpl();
  standIns_[key] = {.storage = tensor.storage(), .value = value, .base = key};
  return tensor;
}

at::Tensor Recorder::addInput(const SizedType& type) {
  at::Tensor tensor = makeStandIn(type, builder.addInput(type));
  standIns_[find(tensor).base].isInput = true;
  return tensor;
}

const Recorder::StandIn& Recorder::find(const at::Tensor& tensor) const {
  const auto found = standIns_.find(tensor.storage().unsafeGetStorageImpl());
  FUSER_SUPPORTED(found != standIns_.end(), "a tensor comes from no recorded op");
  return found->second;
}

int Recorder::valueOf(const at::Tensor& tensor) const {
  const std::optional<int> value = find(tensor).value;
  FUSER_SUPPORTED(value && builder.typeOf(*value) == typeOf(tensor) && tensor.is_contiguous(),
                  "a tensor was changed by no recorded op");
  return *value;
}

void Recorder::write(const at::Tensor& destination, int value) {
  const c10::StorageImpl* base = find(destination).base;
  FUSER_SUPPORTED(!standIns_[base].isInput, "an input is written to");
  for (auto& [key, standIn] : standIns_) {
    if (standIn.base == base) standIn.value.reset();
  }
  standIns_[destination.storage().unsafeGetStorageImpl()].value =
      convert(value, typeOf(destination));
}

// ---- Statements

Operand Recorder::operandOf(const c10::IValue& argument, const c10::TypePtr& type) {
  const c10::TypePtr inner =
      type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
  if (argument.isList()) {
    Operand::List items;
    for (const c10::IValue& item : argument.toListRef()) {
      items.push_back(operandOf(item, c10::NumberType::get()));
    }
    return {items};
  }
  if (argument.isTensor() && !argument.toTensor().defined()) return {};
  if (argument.isTensor() && argument.toTensor().is_meta()) {
    return operandFor(valueOf(argument.toTensor()));
  }
  // The program leaves these to the call.
  if (argument.isDevice() || inner->kind() == c10::TypeKind::MemoryFormatType) return {};
  const c10::impl::ExcludeDispatchKeyGuard withoutRecording(kKeys);
  const std::optional<Operand> constant = constantOperand(argument, inner->kind());
  FUSER_SUPPORTED(constant, "a program cannot hold this ", argument.tagKind());
  return *constant;
}

int Recorder::addStatement(const char* name, std::vector<Operand> operands) {
  return builder.add(tableOp(name), std::move(operands)).front();
}

// The dtype of `integers / 2`, or of a factory, is the default one. The statement names it, since
// the default may have changed when the program runs.
std::vector<int> Recorder::addStatement(const OpDefinition& op, std::vector<Operand> operands) {
  bool readsFloats = false;
  for (const Operand& operand : operands) {
    forEachValue(operand,
                 [&](int value) { readsFloats |= isFloating(builder.typeOf(value).dtype); });
  }
  std::vector<int> results = builder.add(op, operands);
  if (readsFloats || !isFloating(builder.typeOf(results.front()).dtype)) return results;
  const DType dtype = builder.typeOf(results.front()).dtype;
  const auto parameter = std::ranges::find(op.parameters, "dtype", &Parameter::name);
  if (parameter != op.parameters.end()) {
    operands[parameter - op.parameters.begin()] = {dtype};
  } else if (op.family != "random") {
    for (Operand& operand : operands) {
      if (!operand.as<Operand::Value>()) continue;
      operand = operandFor(addStatement("aten._to_copy.default", {operand, {dtype}}));
    }
  }
  return builder.add(op, std::move(operands));
}

int Recorder::convert(int value, const SizedType& type) {
  if (builder.typeOf(value).dtype != type.dtype) {
    value = addStatement("aten._to_copy.default", {operandFor(value), {type.dtype}});
  }
  if (builder.typeOf(value).sizes == type.sizes) return value;
  return addStatement("aten.expand.default", {operandFor(value), sizesOf(type)});
}

int Recorder::addFill(const OpDefinition& op, const std::vector<Operand>& operands,
                      const SizedType& type) {
  Operand filler{int64_t{op.name.find("ones") != std::string::npos}};
  for (int i = 0; i < count(operands); ++i) {
    if (op.parameters[i].name.ends_with("value")) filler = operands[i];
  }
  if (const auto* tensor = filler.as<Operand::Value>()) return convert(tensor->number, type);
  return addStatement("aten.full.default", {sizesOf(type), filler, {type.dtype}});
}

void Recorder::record(const OpDefinition& op, const c10::FunctionSchema& schema, Stack& stack) {
  const Stack arguments = torch::jit::pop(stack, schema.arguments().size());
  const bool isCopy = op.shortName() == "copy";
  const bool ignoresSelf = isCopy || isFill(op);
  std::vector<Operand> operands(std::min(arguments.size(), op.parameters.size()));
  for (int i = ignoresSelf ? 1 : 0; i < count(operands); ++i) {
    operands[i] = operandOf(arguments[i], schema.arguments()[i].real_type());
  }

  std::vector<int> results;
  if (ignoresSelf) {
    SizedType type = typeOf(arguments[0].toTensor());
    if (const auto size = schema.argumentIndexWithName("size")) {
      type.sizes = arguments[*size].toIntVector();
    }
    if (const auto dtype = schema.argumentIndexWithName("dtype")) {
      if (const auto* given = operands[*dtype].as<DType>()) type.dtype = *given;
    }
    const auto* source = isCopy ? operands[1].as<Operand::Value>() : nullptr;
    FUSER_SUPPORTED(source || !isCopy, "a number is copied");
    results = {isCopy ? convert(source->number, type) : addFill(op, operands, type)};
  } else {
    results = addStatement(op, std::move(operands));
  }

  if (schema.is_mutable()) {
    const at::Tensor& self = arguments[0].toTensor();
    if (op.role == OpRole::View) {
      self.unsafeGetTensorImpl()->set_sizes_contiguous(builder.typeOf(results.front()).sizes);
    }
    write(self, results.front());
    return stack.push_back(arguments[0]);
  }
  // Reading an uninitialized tensor would mean that something wrote to it unrecorded.
  const bool isUninitialized = op.name.find("empty") != std::string::npos;
  for (const int value : results) {
    if (value == Program::Statement::kUnused) {
      stack.emplace_back(at::Tensor());
      continue;
    }
    const at::Tensor tensor =
        makeStandIn(builder.typeOf(value), isUninitialized ? std::nullopt : std::optional(value));
    if (op.mayReturnView()) standIns_[find(tensor).base].base = find(arguments[0].toTensor()).base;
    stack.emplace_back(tensor);
  }
}

}  // namespace fuser
