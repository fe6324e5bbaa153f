#include "torch/autograd/split.h"

#include <algorithm>

#include "program/op_table.h"
#include "support/containers.h"
#include "torch/interpreter.h"

namespace fuser {
namespace {

ValueKind kindOfResults(const Program::Statement& statement, const OpGraph& graph) {
  if (statement.op->role != OpRole::Scalar) return ValueKind::Tensor;
  const auto isFloat = [&](const Operand& operand) {
    const auto* value = operand.as<Operand::Value>();
    return value ? graph.values[value->number].kind == ValueKind::Float
                 : operand.as<double>() != nullptr;
  };
  const std::string name = statement.op->shortName();
  return name == "truediv" || name == "float" || std::ranges::any_of(statement.operands, isFloat)
             ? ValueKind::Float
             : ValueKind::Int;
}

}  // namespace

Partition splitAround(const Program& program, int statement) {
  OpGraph graph{.values = std::vector<OpGraph::Value>(program.valueCount),
                .eagerRounding = program.eagerRounding,
                .dtypesMayChange = true};
  for (const std::vector<Program::Input>* inputs : {&program.tensors, &program.scalars}) {
    for (const Program::Input& input : *inputs) {
      graph.values[input.value] = {
          .kind = input.kind, .dynamic = input.dynamic, .dynamicAxes = input.dynamicAxes};
    }
  }
  for (const Program::Statement& each : program.statements) {
    for (const int value : each.results) {
      if (value != Program::Statement::kUnused)
        graph.values[value].kind = kindOfResults(each, graph);
    }
    // Nothing can tell a copy from a view here, and a cast that is taken for a view is not fused.
    graph.nodes.push_back(
        {.op = each.op->name,
         .operands = each.operands,
         .results = each.results,
         .copies = each.op->role == OpRole::MaybeView && each.op->family != "view",
         .rounded = each.rounded});
  }
  graph.nodes[statement].refusal = "kernels cannot compute its derivative";
  for (const Program::Output& output : program.outputs) graph.outputs.push_back(output.value);
  return findRegions(graph);
}

std::vector<at::Tensor> runSplit(const ProgramCall& call, const Partition& partition) {
  const c10::impl::ExcludeDispatchKeyGuard withoutAutocast(c10::autocast_dispatch_keyset);
  const Program& program = *call.cached->program;
  Interpreter interpreter(program, {}, call.tensors, call.scalars);
  for (const Partition::Step& step : partition.steps) {
    if (step.node >= 0) {
      interpreter.execute(program.statements[step.node]);
      continue;
    }
    const Region& region = partition.regions[step.region];
    std::vector<at::Tensor> tensors;
    std::vector<at::Scalar> scalars;
    for (const int value : region.tensors) tensors.push_back(interpreter.tensor(value));
    for (const int value : region.scalars) scalars.push_back(interpreter.scalar(value));
    const std::vector<at::Tensor> results = dispatchRun(region.program, tensors, scalars);
    for (int i = 0; i < count(results); ++i) interpreter.define(region.outputs[i], results[i]);
  }
  return interpreter.finish();
}

}  // namespace fuser
