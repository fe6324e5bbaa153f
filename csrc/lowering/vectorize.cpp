#include "lowering/vectorize.h"

#include "ir/indices.h"
#include "support/containers.h"
#include "support/device.h"

namespace fuser {
namespace {

using Kind = Statement::Kind;

int widthOf(const TensorIndex& access, const Expr& element, const KernelIr& kernel) {
  const Tensor& tensor = *access.tensor;
  const int alignment = tensor.memory == Memory::Global
                            ? kernel.fusion->buffers[tensor.layout.buffer].alignment
                            : kVectorBytes;
  return vectorWidth(access.index, element, tensor.type, alignment);
}

// The width, and the accesses whose predicates then hold for a whole vector.
struct Widening {
  int width = 1;
  bool source = false;
  bool target = false;
};

Widening widen(const Statement& assignment, const Expr& element, const KernelIr& kernel) {
  const TensorIndex& target = assignment.target;
  const Tensor& tensor = *target.tensor;
  if (tensor.op.kind == OpKind::Reduce) {
    const bool takesVectors =
        tensor.type.tuple == Tuple::Fragment ||
        (info(tensor.op.reducer).takesVectors && tensor.operands[0]->type.tuple == Tuple::None &&
         !dependsOn(target.index, element));
    return {takesVectors ? static_cast<int>(element.range().high + 1) : 1, false, true};
  }
  if (!storesVectors(tensor.op.mode, tensor.type)) return {};
  const int targetWidth = widthOf(target, element, kernel);
  if (!has(tensor.op.kind, kCopies) || assignment.operands[0].tensor->memory == Memory::Local ||
      assignment.operands[0].tensor->type != tensor.type) {
    return {tensor.memory == Memory::Local ? 1 : targetWidth, false, true};
  }
  const TensorIndex& source = assignment.operands[0];
  const int width = std::min(targetWidth, widthOf(source, element, kernel));
  if (tensor.memory == Memory::Local) return {target.condition == 1 ? width : 1, true, false};
  // An asynchronous copy moves whole words, and cannot fill what a mask leaves out.
  const bool copies = tensor.memory == Memory::Shared && source.tensor->memory == Memory::Global &&
                      width * byteSize(tensor.type) >= 4 && tensor.op.condition == 1;
  return copies ? Widening{width, true, true} : Widening{targetWidth, false, true};
}

// Nobody looks at the elements of a load that are outside its tensor, so it need not leave them
// out. It is enough that some element is wanted, and that the vector lies within the buffer.
Expr worthLoadingWhole(const Expr& condition, const Expr& within, const TensorIndex& start,
                       const KernelIr& kernel) {
  const Expr last = within.range().high;
  Expr whole =
      inRange(start.index, kernel.fusion->buffers[start.tensor->layout.buffer].span() - last);
  for (const Expr& clause : clauses(condition)) {
    const Expr first = substitute(clause.operands()[0], {within}, {0});
    const Expr rise = substitute(clause.operands()[0], {within}, {last}) - first;
    whole = both(whole, rise.isConstant() ? less(first + std::min<int64_t>(rise.constant(), 0), 0)
                                          : forAll(clause, {within}));
  }
  return whole;
}

// Whether it moves elements into shared memory, or out of it by way of registers.
bool touchesTile(const Statement& assignment) {
  const Tensor* tensor = assignment.target.tensor;
  while (tensor->memory != Memory::Shared && has(tensor->op.kind, kCopies))
    tensor = tensor->operands[0];
  return tensor->memory == Memory::Shared && !tensor->allocation.empty();
}

Expr clausesWithout(const Expr& condition, const Expr& symbol) {
  Expr rest = 1;
  for (const Expr& clause : clauses(condition)) {
    if (!dependsOn(clause, symbol)) rest = both(rest, clause);
  }
  return rest;
}

}  // namespace

Statement substitute(Statement statement, const Expr& symbol, const Expr& value) {
  const auto replace = [&](Expr& expr) { expr = substitute(expr, {symbol}, {value}); };
  replace(statement.target.index);
  replace(statement.target.condition);
  for (TensorIndex& access : statement.operands) {
    replace(access.index);
    replace(access.condition);
  }
  std::ranges::for_each(statement.formulas, replace);
  replace(statement.condition);
  for (auto* branch : {&statement.body, &statement.otherwise}) {
    for (Statement& inner : *branch) inner = substitute(std::move(inner), symbol, value);
  }
  return statement;
}

std::vector<Statement> vectorize(Statement loop, KernelIr& kernel) {
  const Expr element = loop.index;
  // An index that is gathered for each element leaves nothing to widen.
  std::vector<Statement> result(loop.body.begin(), loop.body.end() - 1);
  for (const Statement& bind : result) {
    if (dependsOn(bind.operands[0].index, element) ||
        dependsOn(bind.operands[0].condition, element))
      return {loop};
  }
  const Widening widening = widen(loop.body.back(), element, kernel);
  const int width = widening.width;
  if (width == 1) return {loop};

  const Expr vector = Expr::index(element.name() + "vector", loop.extent / width);
  const Expr within = Expr::index(element.name() + "within", width);
  const Statement scalar = substitute(loop.body.back(), element, vector * width + within);
  Statement wide = scalar;
  wide.kind = widening.source ? Kind::LoadVector : Kind::AssignVector;
  wide.index = within;
  wide.extent = width;
  Expr condition = 1;
  if (widening.source) condition = std::exchange(wide.operands[0].condition, 1);
  if (widening.target) condition = both(condition, std::exchange(wide.target.condition, 1));
  if (widening.source) wide.operands[0] = substitute(wide, within, 0).operands[0];
  wide.target.index = substitute(wide.target.index, {within}, {0});
  if (wide.target.tensor->memory == Memory::Local && widening.source) {
    kernel.allocations.at(wide.target.tensor).packed = true;
  }

  Statement choice{.kind = Kind::If, .condition = forAll(condition, {within}), .body = {wide}};
  if (dependsOn(condition, within)) {
    const Tensor& tensor = *wide.target.tensor;
    if (tensor.op.kind == OpKind::Read && tensor.op.condition == 1 && widening.source) {
      choice.condition = worthLoadingWhole(condition, within, wide.operands[0], kernel);
    }
    choice.otherwise = {{.kind = Kind::For,
                         .index = within,
                         .extent = width,
                         .unroll = Statement::Unroll::Always,
                         .body = {scalar}}};
  } else {
    choice.condition = condition;
  }
  // In the last iteration over a tile most threads are out of bounds, so test the whole vector
  // first. Elsewhere few are idle, and the further test costs up to eight registers.
  if (!choice.otherwise.empty() && touchesTile(scalar)) {
    choice = {.kind = Kind::If, .condition = clausesWithout(condition, within), .body = {choice}};
    if (choice.condition == 1) choice = Statement(choice.body[0]);
  }
  loop.index = vector;
  loop.extent = loop.extent / width;
  loop.body = {choice.condition == 1 ? wide : choice};
  result.push_back(vector.isConstant() ? loop.body[0] : loop);
  return result;
}

}  // namespace fuser
