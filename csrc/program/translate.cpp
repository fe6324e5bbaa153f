#include "program/translate.h"

#include <algorithm>

#include "program/op_call.h"

namespace fuser {
namespace {

void requireTaken(const OpDefinition& op, const ProgramValue& value) {
  if (op.takesFloat8 || value.tensor == nullptr) return;
  FUSER_SUPPORTED(!isFloat8(value.dtype()), "it does not take ", toString(value.dtype()));
}

class Translator {
 public:
  Translator(const Program& program, Fusion& fusion)
      : program_(program),
        fusion_(fusion),
        values_(program.valueCount),
        tracksLayouts_(std::ranges::any_of(
            program.outputs, [](const Program::Output& output) { return !output.order; })) {}

  void bind(const std::vector<Tensor*>& tensors, const std::vector<ScalarInput>& scalars) {
    FUSER_ASSERT(
        tensors.size() == program_.tensors.size() && scalars.size() == program_.scalars.size(),
        "the call does not fit the program");
    for (int i = 0; i < count(tensors); ++i) {
      FUSER_SUPPORTED(tensors[i]->rank() <= kMaxRank, "a tensor has at most ", kMaxRank, " axes");
      values_[program_.tensors[i].value] = {.tensor = tensors[i],
                                            .onHost = tensors[i]->op.kind == OpKind::Argument,
                                            .strides = tensors[i]->layout.strides};
    }
    for (int i = 0; i < count(scalars); ++i) {
      ProgramValue& value = values_[program_.scalars[i].value] = {.isNumber = true};
      if (const auto* size = std::get_if<Expr>(&scalars[i])) {
        value.integer = *size;
      } else {
        value.tensor = std::get<Tensor*>(scalars[i]);
      }
    }
  }

  void run() {
    for (int i = 0; i < count(program_.statements); ++i) {
      const Program::Statement& statement = program_.statements[i];
      fusion_.statement = i;
      try {
        translate(statement);
      } catch (const UserError& error) {
        throw Unsupported(str(statement.op->name, ": ", error.what()));
      } catch (const Unsupported& error) {
        throw Unsupported(str(statement.op->name, ": ", error.what()));
      }
    }
    fusion_.statement = -1;
    try {
      for (const Program::Output& output : program_.outputs) addOutput(output);
      for (const Program::Write& write : program_.writes) addWrite(write);
    } catch (const UserError& error) {
      throw Unsupported(error.what());
    }
  }

 private:
  // An op that reads only CPU tensors yields one, unless it is given a device.
  bool staysOnHost(const Program::Statement& statement, const OpCall& call) const {
    bool readsHost = false;
    bool readsDevice = call.has(call.find("device"));
    for (const Operand& operand : statement.operands) {
      forEachValue(operand, [&](int number) {
        if (!values_[number].isNumber) (values_[number].onHost ? readsHost : readsDevice) = true;
      });
    }
    return readsHost && !readsDevice;
  }

  void translate(const Program::Statement& statement) {
    OpCall call(program_, statement, fusion_, values_, tracksLayouts_);
    for (const Operand& operand : statement.operands) {
      forEachValue(operand, [&](int number) { requireTaken(*statement.op, values_[number]); });
    }
    statement.op->translation(call);
    FUSER_SUPPORTED(call.results().size() == statement.results.size(), "it has ",
                    call.results().size(), " results, not ", statement.results.size());
    for (const auto& [value, destination] : call.updates()) fusion_.addWrite(value, destination);
    const bool onHost = staysOnHost(statement, call);
    for (int i = 0; i < count(statement.results); ++i) {
      ProgramValue& result = call.results()[i];
      requireTaken(*statement.op, result);
      result.onHost = onHost;
      if (result.tensor && (statement.rounded || program_.eagerRounding)) {
        insistOnRounding(result.tensor);
      }
      if (statement.results[i] == Program::Statement::kUnused) continue;
      values_[statement.results[i]] = std::move(result);
    }
  }

  // The value as it is stored: rounded to its own dtype, and then cast.
  Tensor* stored(int number, std::optional<DType> dtype) const {
    Tensor* tensor = values_[number].tensor;
    FUSER_SUPPORTED(tensor, "a result is None");
    insistOnRounding(tensor);
    if (!dtype || dtype == tensor->dtype()) return tensor;
    return cast(cast(cast(tensor, computeType(tensor->dtype())), computeType(*dtype)), *dtype);
  }

  void addOutput(const Program::Output& output) {
    const ProgramValue& value = values_[output.value];
    FUSER_SUPPORTED(!value.onHost, "a result is on the CPU");
    Tensor* tensor = stored(output.value, output.dtype);
    const std::vector<int> order =
        output.order ? *output.order
                     : pointwiseOrder(fusion_.sizes, value.shape(), {value.strided()});
    FUSER_SUPPORTED(count(order) == tensor->rank(), "the order of a result does not fit its rank");
    fusion_.addOutput(tensor, order);
  }

  void addWrite(const Program::Write& write) {
    Tensor* destination = values_[write.destination].tensor;
    fusion_.addWrite(stored(write.source, destination->dtype()), destination);
  }

  const Program& program_;
  Fusion& fusion_;
  std::vector<ProgramValue> values_;
  const bool tracksLayouts_;
};

}  // namespace

void translate(const Program& program, Fusion& fusion, const std::vector<Tensor*>& tensors,
               const std::vector<ScalarInput>& scalars) {
  Translator translator(program, fusion);
  translator.bind(tensors, scalars);
  translator.run();
}

bool isDynamicSize(const Program& program, int tensor, int axis) {
  return contains(program.tensors[tensor].dynamicAxes, axis);
}

bool isDynamicScalar(const Program& program, int scalar) { return program.scalars[scalar].dynamic; }

std::string statementName(const Program& program, int statement) {
  const OpDefinition& op = *program.statements[statement].op;
  return op.role == OpRole::View || op.role == OpRole::Scalar ? "" : op.shortName();
}

}  // namespace fuser
