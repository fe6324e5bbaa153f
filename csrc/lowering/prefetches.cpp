#include "lowering/prefetches.h"

#include "lowering/vectorize.h"
#include "support/containers.h"

namespace fuser {
namespace {

using Kind = Statement::Kind;
using Statements = std::vector<Statement>;
using Tensors = std::vector<const Tensor*>;

// Adds the tensor and all that it is computed from. Says whether one thread can compute them early.
bool addEarly(const Tensor* tensor, Tensors& needed) {
  if (!tensor->hasLoops() || contains(needed, tensor)) return true;
  needed.push_back(tensor);
  const Op& op = tensor->op;
  const bool isOwn = op.kind != OpKind::Reduce || tensor->dtype() == DType::Bool;
  return isOwn && !op.tile && !has(op.kind, kOrdered) &&
         (op.kind != OpKind::Read ||
          tensor->fusion.buffers[tensor->operands[0]->layout.buffer].isSteady) &&
         std::ranges::all_of(tensor->operands,
                             [&](const Tensor* operand) { return addEarly(operand, needed); });
}

// What computes `needed`, with a prefetch in place of each of `loads`.
Statements prefetching(const Statements& statements, const Tensors& needed, const Tensors& loads) {
  Statements kept;
  Statements binds;  // for the statement that follows them
  for (Statement statement : statements) {
    if (statement.kind == Kind::Bind) {
      binds.push_back(statement);
      continue;
    }
    if (statement.kind == Kind::For && statement.unroll == Statement::Unroll::Never)
      statement = {.kind = Kind::If, .body = substitute(statement, statement.index, 0).body};
    statement.body = prefetching(statement.body, needed, loads);
    statement.otherwise = prefetching(statement.otherwise, needed, loads);
    const bool isWanted =
        statement.kind == Kind::LoadVector && contains(loads, statement.target.tensor);
    if (isWanted) statement.kind = Kind::Prefetch;
    if (isWanted || !statement.body.empty() || contains(needed, statement.target.tensor)) {
      appendAll(kept, binds);
      kept.push_back(std::move(statement));
    }
    binds.clear();
  }
  return kept;
}

}  // namespace

Statements prefetchesOf(const Fusion& fusion, const Statements& statements,
                        const std::function<bool(const Tensor&)>& wanted) {
  Tensors loads;
  Tensors needed;
  for (const Tensor* tensor : fusion.sorted()) {
    Tensors more = needed;
    const auto add = [&](const Tensor* operand) { return addEarly(operand, more); };
    if (!wanted(*tensor) || !std::ranges::all_of(tensor->operands, add)) continue;
    needed = std::move(more);
    loads.push_back(tensor);
  }
  return prefetching(statements, needed, loads);
}

}  // namespace fuser
