// Records the ATen ops that a thread calls as a program, and computes nothing.
//
// Its tensors are stand-ins on the meta device. Autograd and composite ops work on them as usual,
// and each op that gets below those becomes a statement:
//
//   Recorder recorder(DType::Float);
//   const at::Tensor x = recorder.addInput({DType::Float, {4, 8}});
//   const int y = recorder.valueOf(x.square().mean());  // pow, mean
//
// An op that no program can hold throws, as does reading a value. The program is right for inputs
// of the recorded dtypes and sizes, whatever their strides.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <map>

#include "torch/autograd/program_builder.h"

namespace fuser {

// PyTorch leaves this backend key to extensions. Only a recording thread has it.
constexpr c10::DispatchKey kRecordingKey = c10::DispatchKey::CustomRNGKeyId;

class Recorder {
 public:
  // Records this thread's ops for as long as it lives.
  explicit Recorder(DType defaultDType);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  at::Tensor addInput(const SizedType& type);
  // The value that the stand-in holds now.
  int valueOf(const at::Tensor& tensor) const;

  ProgramBuilder builder;

 private:
  // Each stand-in has a storage of its own, even a view. It is known by that storage, since
  // autograd saves a result under another TensorImpl.
  struct StandIn {
    c10::Storage storage;
    std::optional<int> value;  // empty until it is written, and after a write to an alias of it
    const c10::StorageImpl* base = nullptr;  // of a view, or else its own
    bool isInput = false;
  };
  class Kernel;

  static void registerKernels();

  void record(const OpDefinition& op, const c10::FunctionSchema& schema, torch::jit::Stack& stack);
  std::vector<int> addStatement(const OpDefinition& op, std::vector<Operand> operands);
  int addStatement(const char* name, std::vector<Operand> operands);
  int addFill(const OpDefinition& op, const std::vector<Operand>& operands, const SizedType& type);
  int convert(int value, const SizedType& type);
  Operand operandOf(const c10::IValue& argument, const c10::TypePtr& type);

  at::Tensor makeStandIn(const SizedType& type, std::optional<int> value);
  void write(const at::Tensor& destination, int value);
  const StandIn& find(const at::Tensor& tensor) const;

  std::map<const c10::StorageImpl*, StandIn> standIns_;
  c10::impl::IncludeDispatchKeyGuard keys_;
};

}  // namespace fuser
