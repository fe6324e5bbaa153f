// What an op's translation sees: its operands, by position, and a place for its results.
//
// An operand of the wrong kind, or one that eager refuses, throws Unsupported. The interpreter then
// runs the program, and raises eager's own error.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "program/eager_layout.h"
#include "program/op_table.h"
#include "program/term.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {

// A tensor or a number of the program.
struct ProgramValue {
  Tensor* tensor = nullptr;     // for a float or a bool, a 0-dim one of float64 or bool
  std::optional<Expr> integer;  // instead of `tensor`
  bool isNumber = false;
  bool onHost = false;  // a CPU tensor beside GPU tensors
  Shape strides;        // those that eager would give it

  DType dtype() const { return integer ? DType::Int64 : tensor->dtype(); }
  int rank() const { return isNumber ? 0 : tensor->rank(); }
  Shape shape() const { return isNumber ? Shape() : tensor->shape(); }
  Strided strided() const { return {shape(), strides}; }
};

// The dtype that eager computes in: tensors count before 0-dim ones, and those before numbers.
DType promote(const std::vector<ProgramValue>& operands, DType defaultDType);

class OpCall {
 public:
  // Without `tracksLayouts` no result needs eager's order, so no guard is spent on finding it.
  OpCall(const Program& program, const Program::Statement& statement, Fusion& owner,
         const std::vector<ProgramValue>& values, bool tracksLayouts);

  Fusion& fusion;
  Sizes& sizes;

  DType defaultDType() const { return program_.defaultDType; }
  bool roundsEagerly() const { return program_.eagerRounding; }
  bool tracksLayouts() const { return tracksLayouts_; }
  int resultCount() const { return count(statement_.results); }

  bool isUsed(int result) const {
    return statement_.results.at(result) != Program::Statement::kUnused;
  }

  // ---- Operands

  // The position of the parameter with this name, or -1.
  int find(std::string_view name) const;
  // False for None, and for position -1.
  bool has(int position) const { return position >= 0 && !operand(position).isNone(); }
  ProgramValue value(int position) const { return valueOf(operand(position)); }
  ProgramValue tensor(int position) const;
  // A None in the list has no tensor.
  std::vector<ProgramValue> tensors(int position) const;
  Expr integer(int position) const { return integerOf(operand(position)); }
  // A lone integer is a list of one.
  Shape integers(int position) const;
  // Sizes of a new tensor.
  Shape shape(int position) const;
  // The value of a number in this call, for which the plan is then guarded.
  Number pinned(int position) const;
  int64_t pinnedInteger(int position) const { return sizes.pin(integer(position)); }
  // Only if it is written in the program.
  std::optional<double> literal(int position) const;
  bool flag(int position) const { return toDouble(pinned(position)) != 0; }
  std::vector<bool> flags(int position) const;
  std::optional<DType> dtype(int position) const;
  std::string text(int position) const;
  // Axes may count from the end. A 0-dim tensor accepts 0 and -1, and has none to list.
  int axis(int position, int rank) const { return wrapAxis(pinnedInteger(position), rank); }
  std::vector<int> axes(int position, int rank) const;
  static int wrapAxis(int64_t axis, int rank);

  // ---- Values for formulas, in the type that arithmetic on `dtype` runs in

  Term widened(const ProgramValue& value, DType dtype) const;
  Term widened(int position, DType dtype) const { return widened(value(position), dtype); }
  // Rounded to `dtype` first, as an operand of a comparison must be.
  Term rounded(const ProgramValue& value, DType dtype) const;
  // A floating-point tensor, widened from its own dtype.
  Term floating(int position) const;
  // Throws for a literal that eager will not convert to `dtype`, such as 1e9 for float16.
  void checkFits(int position, DType dtype) const;

  // ---- Results, in order

  // A fresh tensor, row-major unless `order` says otherwise.
  void yield(Term result, DType dtype, const std::vector<int>& order = {});
  void yieldView(Tensor* view, Shape strides);
  void yieldValue(ProgramValue value) { results_.push_back(std::move(value)); }
  void yieldNone() { results_.emplace_back(); }
  std::vector<ProgramValue>& results() { return results_; }
  // What an operand that the op updates in place is to hold after the program.
  void update(int position, Term value);
  const std::vector<std::pair<Tensor*, Tensor*>>& updates() const { return updates_; }

  std::vector<int> pointwiseOrder(const Shape& shape, const std::vector<ProgramValue>& from) const;
  std::vector<int> suggestedOrder(const ProgramValue& like) const;
  // What the op's memory_format parameter asks of a copy of `like`.
  std::vector<int> requestedOrder(const ProgramValue& like) const;

 private:
  const Operand& operand(int position) const { return statement_.operands.at(position); }
  const std::string& nameOf(int position) const { return statement_.op->parameters[position].name; }
  ProgramValue valueOf(const Operand& operand) const;
  Expr integerOf(const Operand& operand) const;

  const Program& program_;
  const Program::Statement& statement_;
  const std::vector<ProgramValue>& values_;
  bool tracksLayouts_;
  std::vector<ProgramValue> results_;
  std::vector<std::pair<Tensor*, Tensor*>> updates_;  // values, and their destinations
};

}  // namespace fuser
