#include "torch/autograd/program_builder.h"

#include "program/op_call.h"

namespace fuser {

struct ProgramBuilder::Translated {
  Sizes sizes;
  Fusion fusion{sizes};
  std::vector<ProgramValue> values;
};

ProgramBuilder::ProgramBuilder(DType defaultDType)
    : program{.defaultDType = defaultDType}, translated_(std::make_unique<Translated>()) {}

ProgramBuilder::~ProgramBuilder() = default;

int ProgramBuilder::addInput(const SizedType& type) {
  const Shape shape(type.sizes.begin(), type.sizes.end());
  Tensor* input = translated_->fusion.addInput({.role = Buffer::Role::Input,
                                                .position = count(program.tensors),
                                                .type = type.dtype,
                                                .sizes = shape,
                                                .strides = denseStrides(shape)});
  translated_->values.push_back({.tensor = input, .strides = denseStrides(shape)});
  program.tensors.push_back({.value = program.valueCount});
  return program.valueCount++;
}

std::vector<int> ProgramBuilder::add(const OpDefinition& op, std::vector<Operand> operands) {
  FUSER_SUPPORTED(op.resultCount != OpDefinition::kList, op.name, " yields a list");
  // The translation must take each result for used, whatever its number will be.
  Program::Statement statement{.op = &op,
                               .operands = bindOperands(op, std::move(operands), {}),
                               .results = std::vector(op.resultCount, 0)};
  FUSER_SUPPORTED(op.updated(statement.operands).empty(), op.name, " updates an operand");
  OpCall call(program, statement, translated_->fusion, translated_->values,
              /*tracksLayouts=*/false);
  op.translation(call);
  for (int i = 0; i < op.resultCount; ++i) {
    const ProgramValue& result = call.results().at(i);
    statement.results[i] = result.tensor ? program.valueCount++ : Program::Statement::kUnused;
    if (result.tensor) translated_->values.push_back(result);
  }
  return program.statements.emplace_back(std::move(statement)).results;
}

SizedType ProgramBuilder::typeOf(int value) const {
  const ProgramValue& found = translated_->values[value];
  SizedType type{.dtype = found.dtype()};
  for (const Expr& extent : found.shape()) type.sizes.push_back(extent.constant());
  return type;
}

}  // namespace fuser
