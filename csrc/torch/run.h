// One call of a program: through kernels where they can run it, and else through the interpreter.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <memory>
#include <string_view>
#include <vector>

#include "torch/program_cache.h"

namespace fuser {

// A program with arguments that fit its inputs.
struct ProgramCall {
  // Raises an error that names `op` and what is wrong, if the text or an argument is.
  ProgramCall(std::string_view op, std::string_view text, at::TensorList writtenTensors,
              at::TensorList otherTensors, c10::ArrayRef<at::Scalar> numbers);

  std::shared_ptr<CachedProgram> cached;
  at::TensorList written;
  at::TensorList tensors;
  c10::ArrayRef<at::Scalar> scalars;
  // Which of `tensors` the caller donates and nobody else holds, so that a result may overwrite
  // them.
  c10::ArrayRef<bool> donated;
};

// Whether the device is a GPU that can run kernels, or the CPU with the emulator on.
bool runsKernels(c10::Device device);

// Whether the tensors are plain ones, with devices and dtypes that kernels take.
bool kernelsTake(const ProgramCall& call);

// The tensors must be plain ones, on a CPU or a GPU. A failure of the compiler raises in strict
// mode, and otherwise warns once and is interpreted. A call that kernels decline is interpreted and
// reported.
std::vector<at::Tensor> runProgram(const ProgramCall& call);

// Calls fuser::run through PyTorch's dispatcher, so that any tensors will do.
std::vector<at::Tensor> dispatchRun(std::string_view text, at::TensorList tensors,
                                    c10::ArrayRef<at::Scalar> scalars);

// Compiles the kernels that such a call would launch on `target`, and launches none. Meta tensors
// will do. Throws Unsupported if PyTorch would run it.
std::vector<KernelReport> explainCall(std::string_view text, at::TensorList written,
                                      at::TensorList tensors, c10::ArrayRef<at::Scalar> scalars,
                                      const Target& target);

}  // namespace fuser
