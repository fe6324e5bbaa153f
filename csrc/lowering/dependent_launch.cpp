#include "lowering/dependent_launch.h"

#include "lowering/prefetches.h"
#include "lowering/vectorize.h"
#include "support/containers.h"

namespace fuser {
namespace {

using Kind = Statement::Kind;
using Statements = std::vector<Statement>;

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

// A product's loop over tiles, or over steps along K, gets its first loads ahead of it. Each
// iteration then refills those registers for the next, as soon as it has used them.
void rotateLoads(KernelIr& kernel) {
  const auto multiplies = [](const Statement& part) {
    return part.kind == Kind::AssignVector && part.target.tensor->op.tile;
  };
  const auto loop = std::ranges::find_if(kernel.body, [&](const Statement& statement) {
    return statement.kind == Kind::For && statement.unroll == Statement::Unroll::Never &&
           anyStatement(statement, multiplies);
  });
  if (loop == kernel.body.end()) return;
  Statements ahead;
  Statements rest;
  Statements loads;
  std::ranges::partition_copy(loop->body, std::back_inserter(loads), std::back_inserter(rest),
                              mayBeEarly);
  std::vector<Statements> refills(rest.size());
  for (const Statement& load : loads) {
    const Tensor* tensor = nullptr;
    anyStatement(load, [&](const Statement& part) { return tensor = part.target.tensor; });
    if (tensor == nullptr) continue;
    if (std::exchange(kernel.allocations.at(tensor).scalar, false))
      ahead.push_back({.kind = Kind::Declare, .target = {tensor}});
    ahead.push_back(substitute(load, loop->index, 0));
    const auto uses = [&](const Statement& part) {
      return std::ranges::count(part.operands, tensor, &TensorIndex::tensor) > 0;
    };
    int last = count(rest) - 1;
    while (last > 0 && !anyStatement(rest[last], uses)) --last;
    refills[last].push_back(substitute(load, loop->index, loop->index + 1));
    if (load.kind == Kind::Declare) refills[last].back().kind = Kind::Clear;
  }
  loop->body.clear();
  for (int i = 0; i < count(rest); ++i) {
    loop->body.push_back(std::move(rest[i]));
    if (refills[i].empty()) continue;
    loop->body.push_back({.kind = Kind::If,
                          .condition = less(loop->index + 1, loop->extent),
                          .body = std::move(refills[i])});
  }
  kernel.body.insert(loop, ahead.begin(), ahead.end());
}

}  // namespace

void overlapWithNeighbours(KernelIr& kernel, bool startsNextLate) {
  kernel.isDependent = true;
  // A cache that the kernel before writes to cannot be loaded yet, but L2 is always up to date.
  const auto isLate = [](const Tensor& load) { return load.isReadOnce && !isSteadyLoad(&load); };
  Statement prefetches{.kind = Kind::If, .body = prefetchesOf(*kernel.fusion, kernel.body, isLate)};
  rotateLoads(kernel);
  Statements& body = kernel.body;
  const auto wait = body.insert(std::ranges::stable_partition(body, mayBeEarly).begin(),
                                {.kind = Kind::WaitForPreviousKernel});
  if (!prefetches.body.empty()) body.insert(wait, std::move(prefetches));
  const auto start =
      startsNextLate ? std::ranges::find(body, Kind::WaitForPreviousKernel, &Statement::kind) + 1
                     : body.begin();
  body.insert(start, {.kind = Kind::StartNextKernel});
}

}  // namespace fuser
