#include "lowering/dependent_launch.h"

#include "lowering/vectorize.h"
#include "support/containers.h"

namespace fuser {
namespace {

using Kind = Statement::Kind;

bool isSteadyLoad(const Tensor* tensor) {
  return tensor != nullptr && tensor->op.kind == OpKind::Read && tensor->memory == Memory::Local &&
         tensor->operands.size() == 1 &&
         tensor->fusion.buffers[tensor->operands[0]->layout.buffer].isSteady;
}

// Whether it only declares and fills the registers of such loads.
bool mayBeEarly(const Statement& statement) {
  return !anyStatement(statement, [](const Statement& part) {
    if (part.kind == Kind::For || part.kind == Kind::If) return false;
    return !contains(std::array{Kind::Declare, Kind::Assign, Kind::LoadVector}, part.kind) ||
           !isSteadyLoad(part.target.tensor);
  });
}

// A product that takes several steps along K gets its first step ahead of the loop.
void peelFirstStep(std::vector<Statement>& body) {
  const auto multiplies = [](const Statement& part) {
    return part.kind == Kind::AssignVector && part.target.tensor->op.tile;
  };
  const auto binds = [](const Statement& part) { return part.kind == Kind::Bind; };
  const auto found = std::ranges::find_if(body, [&](const Statement& statement) {
    return statement.kind == Kind::For && statement.unroll == Statement::Unroll::Never &&
           anyStatement(statement, multiplies) && !anyStatement(statement, binds);
  });
  if (found == body.end()) return;
  std::vector<Statement> peeled = substitute(*found, found->index, 0).body;
  const Expr later = Expr::index("later", found->extent - 1);
  Statement rest = substitute(*found, found->index, later + 1);
  rest.index = later;
  rest.extent = rest.extent - 1;
  peeled.push_back(later.isConstant() ? Statement{.kind = Kind::If, .body = rest.body} : rest);
  body.insert(body.erase(found), peeled.begin(), peeled.end());
}

}  // namespace

void overlapWithNeighbours(KernelIr& kernel) {
  kernel.isDependent = true;
  std::vector<Statement>& body = kernel.body;
  peelFirstStep(body);
  body.insert(std::ranges::stable_partition(body, mayBeEarly).begin(),
              {.kind = Kind::WaitForPreviousKernel});
  body.insert(body.begin(), {.kind = Kind::StartNextKernel});
}

}  // namespace fuser
