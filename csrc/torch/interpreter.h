// Runs a program op by op through PyTorch's dispatcher.
//
// This is at once the fallback, the CPU kernel, the fake kernel, the tests' reference, and what
// a derivative is recorded from.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <vector>

#include "program/program.h"

namespace fuser {

// The arguments must fit the program's inputs. Sizes and scalars may be symbolic.
std::vector<at::Tensor> interpret(const Program& program, at::TensorList written,
                                  at::TensorList tensors, c10::ArrayRef<at::Scalar> scalars);

// The same, one statement at a time. Autocast applies unless the caller turns it off.
class Interpreter {
 public:
  Interpreter(const Program& program, at::TensorList written, at::TensorList tensors,
              c10::ArrayRef<at::Scalar> scalars);

  // The statement's results, which are not kept.
  torch::jit::Stack evaluate(const Program::Statement& statement);
  void execute(const Program::Statement& statement);
  // Executes the statement at `position`, and frees what no later one reads.
  void advance(int position);
  // For a value that was computed elsewhere, in memory of its own.
  void define(int value, const at::Tensor& fresh);
  // Makes the writes, and returns the results.
  std::vector<at::Tensor> finish();

  bool isTensor(int value) const { return values_[value].isTensor(); }
  const at::Tensor& tensor(int value) const;
  at::Scalar scalar(int value) const { return values_[value].toScalar(); }

 private:
  std::optional<at::Scalar> number(const Operand& operand) const;
  std::optional<c10::IValue> convert(const Operand& operand, const c10::TypePtr& type) const;
  std::optional<c10::IValue> convertList(const Operand& operand, const c10::TypePtr& element) const;
  c10::OperatorHandle operatorOf(const Program::Statement& statement) const;
  torch::jit::Stack call(const Program::Statement& statement);
  at::Tensor finish(const Program::Output& output);

  const Program& program_;
  const std::vector<int> lastReaders_;  // by value
  // The results of a batch's ops have other strides than were traced. But a write needs its view.
  const bool reshapesForViews_;
  std::vector<c10::IValue> values_;
  std::vector<bool> fresh_;  // by value: no input, and no result so far, shares its memory
  std::vector<std::pair<at::Tensor, at::Tensor>> writes_;  // destinations, and their sources
  std::optional<c10::Device> device_;
};

}  // namespace fuser
