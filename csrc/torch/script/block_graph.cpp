#include "torch/script/block_graph.h"

#include <ATen/TensorUtils.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <torch/csrc/jit/ir/constants.h>

#include <algorithm>

#include "program/op_table.h"
#include "support/containers.h"
#include "support/error.h"
#include "torch/dtypes.h"
#include "torch/operands.h"

namespace fuser {
namespace {

namespace aten = c10::aten;
namespace prim = c10::prim;
using c10::TypeKind;

bool isTensor(const jit::Value* value) { return value->type()->kind() == TypeKind::TensorType; }

const OpDefinition* findOp(const jit::Node* node) {
  return OpTable::instance().findForScript(tableName(node));
}

// Besides the table's ops, those that are known never to return an operand.
bool returnsFreshTensor(const jit::Node* node) {
  const OpDefinition* op = findOp(node);
  if (op) return !op->mayReturnView();
  const c10::Symbol kinds[] = {aten::linear, aten::matmul, aten::mm,
                               aten::bmm,    aten::addmm,  aten::conv1d,
                               aten::conv2d, aten::conv3d, aten::_convolution};
  return contains(kinds, node->kind());
}

bool isBarrier(const jit::Node* node) {
  if (!node->blocks().empty() || node->hasSideEffects()) return true;
  if (const c10::FunctionSchema* schema = node->maybeSchema()) {
    // A norm may update running statistics, although its schema does not say so.
    return schema->is_mutable() || schema->argumentIndexWithName("running_mean");
  }
  const c10::Symbol pure[] = {prim::GetAttr,        prim::ListConstruct, prim::ListUnpack,
                              prim::TupleConstruct, prim::TupleUnpack,   prim::TupleIndex,
                              prim::ConstantChunk,  prim::AutogradAdd};
  return !contains(pure, node->kind());
}

// Whether the node does no work on the GPU, and cannot fail.
bool isTrivial(const jit::Node* node) {
  const c10::Symbol kinds[] = {
      prim::GetAttr, prim::TupleUnpack,       prim::dtype, prim::device, aten::size,
      aten::dim,     aten::_size_if_not_equal};
  return contains(kinds, node->kind());
}

class Describer {
 public:
  Describer(jit::Block* block, const ScriptFacts& facts) : block_(block), facts_(facts) {}

  BlockGraph run() {
    result_.graph.dtypesMayChange = true;
    const std::vector<jit::Node*> nodes(block_->nodes().begin(), block_->nodes().end());
    for (jit::Node* node : nodes) {
      if (node->kind() == prim::Constant || absorbed_.contains(node)) continue;
      if (isProfile(node) ||
          (node->kind() == prim::ListConstruct && !facts_.isWritten(node->output()))) {
        result_.glue.insert(node);
      } else if (!addInPlace(node) && !addFusible(node)) {
        addOutside(node);
      }
    }
    for (jit::Value* output : block_->outputs()) readThroughGlue(output, result_.graph.outputs);
    return std::move(result_);
  }

 private:
  // ---- Values

  jit::Value* resolve(jit::Value* value) const {
    while (isProfile(value->node()) && result_.glue.contains(value->node())) {
      value = value->node()->input();
    }
    return value;
  }

  int addValue(jit::Value* value, const OpGraph::Value& description) {
    result_.values.push_back(value);
    result_.graph.values.push_back(description);
    return count(result_.values) - 1;
  }

  int idOf(jit::Value* value) {
    const auto found = ids_.find(value);
    if (found != ids_.end()) return found->second;
    OpGraph::Value description;
    const TypeKind kind = value->type()->kind();
    if (kind == TypeKind::IntType) description.kind = ValueKind::Int;
    if (kind == TypeKind::FloatType) description.kind = ValueKind::Float;
    if (kind == TypeKind::BoolType) description.kind = ValueKind::Bool;
    if (kind == TypeKind::TensorType) {
      const std::optional<c10::ScalarType> seen = facts_.type(value)->scalarType();
      description.dtype = seen ? toDType(*seen) : std::nullopt;
      if (!seen || description.dtype) description.kind = ValueKind::Tensor;
    }
    return ids_[value] = addValue(value, description);
  }

  void readThroughGlue(jit::Value* value, std::vector<int>& ids) {
    if (!result_.glue.contains(value->node())) return ids.push_back(idOf(value));
    for (jit::Value* input : value->node()->inputs()) readThroughGlue(input, ids);
  }

  // Empty for what a program cannot say, such as a list whose length only the call knows.
  std::optional<Operand> operandOf(jit::Value* value, c10::TypePtr type) {
    if (type->kind() == TypeKind::OptionalType) type = type->containedType(0);
    const TypeKind kind = type->kind();
    jit::Value* source = unprofiled(value);
    if (const std::optional<c10::IValue> constant = jit::toIValue(source)) {
      const std::optional<Operand> operand = constantOperand(*constant, kind);
      if (operand || !constant->isTensor()) return operand;
    }
    value = resolve(value);
    if (result_.glue.contains(value->node())) {
      Operand::List items;
      for (jit::Value* input : value->node()->inputs()) {
        const std::optional<Operand> item = operandOf(input, input->type());
        if (!item) return std::nullopt;
        items.push_back(*item);
      }
      return Operand{items};
    }
    if (kind == TypeKind::ScalarTypeType && value->node()->kind() == prim::dtype) {
      return operandOf(value->node()->input(), c10::TensorType::get());
    }
    const bool isEnum = kind == TypeKind::ScalarTypeType || kind == TypeKind::LayoutType ||
                        kind == TypeKind::MemoryFormatType;
    const int id = idOf(value);
    if (isEnum || !result_.graph.values[id].kind) return std::nullopt;
    return Operand{Operand::Value{id}};
  }

  // ---- Nodes

  void add(OpGraph::Node node, std::vector<jit::Node*> sources) {
    result_.graph.nodes.push_back(std::move(node));
    result_.nodes.push_back(std::move(sources));
  }

  void addOutside(jit::Node* node) {
    OpGraph::Node outside{.op = tableName(node),
                          .refusal = "a program cannot say it",
                          .barrier = isBarrier(node),
                          .trivial = isArithmeticOnSizes(node) || isTrivial(node)};
    std::vector<int> reads;
    for (jit::Value* value : valuesRead(node)) readThroughGlue(value, reads);
    for (const int id : reads) outside.operands.push_back({Operand::Value{id}});
    for (jit::Value* output : node->outputs()) outside.results.push_back(idOf(output));
    add(std::move(outside), {node});
  }

  // A trace does it on 0-dim CPU tensors. It is no work for a kernel, even an emulated one.
  bool isArithmeticOnSizes(jit::Node* node) {
    bool readsSize = node->kind() == prim::NumToTensor;
    for (jit::Value* input : node->inputs()) {
      input = unprofiled(input);
      readsSize = readsSize || sizeTensors_.contains(input);
      if (isTensor(input) && !sizeTensors_.contains(input) &&
          (input->node()->kind() != prim::Constant || facts_.type(input)->dim() != 0)) {
        return false;
      }
    }
    const OpDefinition* op = findOp(node);
    const bool isPointwise = op && op->family == "pointwise";
    if (!readsSize ||
        !(isPointwise || node->kind() == prim::NumToTensor || node->kind() == aten::Int)) {
      return false;
    }
    sizeTensors_.insert(node->output());
    return true;
  }

  // Empty if the op would not run where kernels do.
  std::optional<std::string> deviceOf(jit::Node* node, const OpDefinition& op,
                                      std::vector<Operand>& operands) const {
    std::optional<c10::Device> device;
    for (jit::Value* input : node->inputs()) {
      if (!device || device->is_cpu())
        device = facts_.device(input) ? facts_.device(input) : device;
    }
    const auto parameter = std::ranges::find(op.parameters, "device", &Parameter::name);
    if (parameter != op.parameters.end()) {
      Operand& given = operands[parameter - op.parameters.begin()];
      if (given.isNone() && op.role == OpRole::Factory) given = {"cpu"};
      if (const auto* name = given.as<std::string>()) {
        const c10::Device named(*name);
        if (device && (device->type() != named.type() ||
                       (named.has_index() && named.index() != device->index()))) {
          return std::nullopt;
        }
        device = device.value_or(named);
      }
    }
    const c10::Device guess = at::detail::getCUDAHooks().hasCUDA() ? c10::kCUDA : c10::kCPU;
    if (!isFusedOn(device.value_or(guess))) return std::nullopt;
    return device.value_or(guess) == c10::Device(c10::kCUDA) ? "" : device.value_or(guess).str();
  }

  // The node's operands, given to the op `name`. Empty unless a region can hold that.
  std::optional<OpGraph::Node> convert(jit::Node* node, const std::string& name) {
    const OpDefinition* op = OpTable::instance().findForScript(name);
    if (!op || isArithmeticOnSizes(node)) return std::nullopt;
    std::vector<Operand> operands;
    const c10::FunctionSchema* schema = node->kind().is_aten() ? node->maybeSchema() : nullptr;
    for (jit::Value* input : node->inputs()) {
      const std::optional<Operand> operand = operandOf(
          input, schema ? schema->arguments()[operands.size()].real_type() : input->type());
      if (!operand) return std::nullopt;
      operands.push_back(*operand);
    }
    if (node->kind() == prim::ConstantChunk) {
      operands.push_back({node->i(c10::attr::chunks)});
      operands.push_back({node->i(c10::attr::dim)});
    }
    try {
      operands = bindOperands(*op, operands, {});
    } catch (const UserError&) {
      return std::nullopt;
    }
    if (!op->updated(operands).empty()) return std::nullopt;
    const std::optional<std::string> device =
        op->role == OpRole::Scalar ? "" : deviceOf(node, *op, operands);
    if (!device) return std::nullopt;
    return OpGraph::Node{.op = name, .operands = std::move(operands), .device = *device};
  }

  // Whether `to`, `contiguous` or `reshape` made a copy. A wrong "yes" only costs a copy, so long
  // as nothing is written that would tell a copy from a view.
  bool copies(jit::Node* node) const {
    if (node->kind() == aten::dropout || facts_.isWritten(node->output())) return false;
    const c10::TensorTypePtr from = facts_.type(node->input(0));
    const c10::TensorTypePtr to = facts_.type(node->output());
    if (from->scalarType() != to->scalarType()) return true;
    const auto sizes = from->sizes().concrete_sizes();
    const auto strides = from->strides().concrete_sizes();
    const auto newSizes = to->sizes().concrete_sizes();
    if (node->kind() == aten::_grad_sum_to_size) return !sizes || sizes != newSizes;
    if (!sizes || !strides || !newSizes) return false;
    if (sizes == newSizes) return strides != to->strides().concrete_sizes();
    return !at::detail::computeStride(*sizes, *strides, *newSizes);
  }

  bool addFusible(jit::Node* node) {
    if (addDropout(node)) return true;
    std::optional<OpGraph::Node> fusible = convert(node, tableName(node));
    if (!fusible) return false;
    std::vector<jit::Node*> sources = {node};
    if (node->outputs().size() == 1 && node->output()->type()->kind() == TypeKind::ListType) {
      const jit::use_list& uses = node->output()->uses();
      if (uses.size() != 1 || uses[0].user->kind() != prim::ListUnpack ||
          uses[0].user->owningBlock() != block_) {
        return false;
      }
      sources.push_back(uses[0].user);
      absorbed_.insert(uses[0].user);
    }
    for (jit::Value* output : sources.back()->outputs()) fusible->results.push_back(idOf(output));
    fusible->copies = findOp(node)->role == OpRole::MaybeView && copies(node);
    add(std::move(*fusible), std::move(sources));
    return true;
  }

  // PyTorch draws the seed, so equal dropouts are not merged, and manual_seed is followed.
  bool addDropout(jit::Node* node) {
    if (node->kind() != aten::dropout && node->kind() != aten::native_dropout) return false;
    const std::optional<c10::Device> device = facts_.device(node->input(0));
    const std::optional<Operand> input = operandOf(node->input(0), c10::TensorType::get());
    const std::optional<Operand> p = operandOf(node->input(1), c10::FloatType::get());
    if (jit::toIValue(unprofiled(node->input(2))) != c10::IValue(true) || !input || !p || !device ||
        *p == Operand{0.0} || !isFusedOn(*device)) {
      return false;
    }
    const jit::WithInsertPoint before(node);
    jit::Value* seed =
        block_->owningGraph()->insert(aten::randint, {INT64_MAX, std::vector<int64_t>{1}},
                                      {{"dtype", c10::IValue(at::kLong)}, {"device", *device}});
    addOutside(seed->node());
    OpGraph::Node dropout{.op = "fuser.dropout.default",
                          .operands = {*input, {Operand::Value{idOf(seed)}}, *p},
                          .device = device->str()};
    for (jit::Value* output : node->outputs()) dropout.results.push_back(idOf(output));
    dropout.results.resize(2, Program::Statement::kUnused);
    add(std::move(dropout), {node});
    return true;
  }

  // Whether nothing but `writer` and later ops can see the tensor's memory.
  bool isPrivateTo(const jit::Node* writer, const jit::Value* value) const {
    return std::ranges::all_of(value->uses(), [&](const jit::Use& use) {
      if (use.user == writer || use.user->isAfter(writer)) return true;
      if (isProfile(use.user)) return isPrivateTo(writer, use.user->output());
      return use.user->owningBlock() == block_ && returnsFreshTensor(use.user);
    });
  }

  // y.add_(b) on a temporary is y = copy(y, add(y, b)). Any other write is a barrier.
  bool addInPlace(jit::Node* node) {
    const c10::FunctionSchema* schema = node->maybeSchema();
    if (!node->kind().is_aten() || !schema || !schema->name().ends_with('_') ||
        !schema->is_mutable() || node->outputs().size() != 1 || !isTensor(node->output())) {
      return false;
    }
    jit::Value* self = resolve(node->input(0));
    const bool isTemporary =
        returnsFreshTensor(self->node()) || result_.rewritten.contains(self->node());
    if (!isTemporary || self->node()->owningBlock() != block_ || !isPrivateTo(node, self)) {
      return false;
    }
    std::string name = tableName(node);
    name.erase(name.rfind("_."), 1);
    if (name.starts_with("aten.pow.")) name = "aten.pow.Tensor_" + schema->overload_name();
    std::optional<OpGraph::Node> pure = convert(node, name);
    if (!pure || OpTable::instance().find(name)->role != OpRole::Compute ||
        !result_.graph.values[idOf(node->output())].kind) {
      return false;
    }
    self->replaceAllUsesAfterNodeWith(node, node->output());
    result_.rewritten.insert(node);
    pure->results = {addValue(nullptr, {.kind = ValueKind::Tensor})};
    add(*pure, {});
    add({.op = "aten.copy.default",
         .operands = {pure->operands[0], {Operand::Value{pure->results[0]}}},
         .results = {idOf(node->output())},
         .device = pure->device},
        {node});
    return true;
  }

  jit::Block* block_;
  const ScriptFacts& facts_;
  BlockGraph result_;
  std::unordered_map<const jit::Value*, int> ids_;
  std::unordered_set<const jit::Node*> absorbed_;  // into the node before them
  std::unordered_set<const jit::Value*> sizeTensors_;
};

}  // namespace

BlockGraph describeBlock(jit::Block* block, const ScriptFacts& facts) {
  return Describer(block, facts).run();
}

std::vector<jit::Value*> valuesRead(jit::Node* node) {
  std::vector<jit::Value*> values = node->inputs().vec();
  for (jit::Block* block : node->blocks()) {
    std::vector<jit::Value*> inner = block->outputs().vec();
    for (jit::Node* reader : block->nodes()) appendAll(inner, valuesRead(reader));
    std::erase_if(inner, [&](jit::Value* value) { return value->node()->owningBlock() == block; });
    appendAll(values, inner);
  }
  return values;
}

std::string tableName(const jit::Node* node) {
  if (node->kind() == prim::ConstantChunk) return "aten.chunk.default";
  const c10::FunctionSchema* schema = node->kind().is_aten() ? node->maybeSchema() : nullptr;
  if (!schema) return node->kind().toQualString();
  const std::string name = node->kind().toUnqualString();
  const std::string& overload = schema->overload_name();
  if (name == "size" && overload == "int") return "aten.sym_size.int";
  const auto isNumber = [](const jit::Value* value) {
    return value->type()->kind() == TypeKind::IntType ||
           value->type()->kind() == TypeKind::FloatType;
  };
  if (!node->inputs().empty() && std::ranges::all_of(node->inputs(), isNumber)) {
    if (name == "div") return "scalar.truediv";
    if (name == "remainder") return "scalar.mod";
    return name == "Float" ? "scalar.float" : "scalar." + name;
  }
  return "aten." + name + "." + (overload.empty() ? "default" : overload);
}

}  // namespace fuser
