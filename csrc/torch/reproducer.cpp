#include "torch/reproducer.h"

#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <filesystem>

#include "support/containers.h"
#include "support/text.h"

namespace fuser {
namespace {

constexpr const char* kOpening = R"(import os

os.environ["TORCH_FUSER_STRICT"] = os.environ["TORCH_FUSER_EMULATE"] = "1"

import torch

import torch_fuser


def tensor(dtype, sizes, strides, offset, device):
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides))
    return torch.zeros(offset + span, dtype=dtype, device=device).as_strided(sizes, strides, offset)


)";

std::string tensorList(std::span<const TensorArgument> tensors, const Target& target) {
  std::string text = "[\n";
  for (const TensorArgument& tensor : tensors) {
    const auto offset = reinterpret_cast<uintptr_t>(tensor.data) % kVectorBytes;
    const bool onGpu = target.kind == Target::Kind::Gpu && !tensor.onHost;
    text += str("    tensor(torch.", toString(tensor.dtype), ", [", join(tensor.sizes), "], [",
                join(tensor.strides), "], ", offset / byteSize(tensor.dtype), ", \"",
                onGpu ? "cuda" : "cpu", "\"),\n");
  }
  return text + "]";
}

std::string literal(const Number& number) {
  const std::string text = std::visit([](auto value) { return toString(Operand{value}); }, number);
  return std::isfinite(toDouble(number)) ? text : "float(\"" + text + "\")";
}

// The printed program has no comments, backslashes or three quotes in a row, whatever its source
// had.
std::string script(const Program& program, const Call& call) {
  return str(kOpening, "torch.set_default_dtype(torch.", toString(program.defaultDType), ")\n",
             "program = \"\"\"\n", toString(program), "\"\"\"\n",
             "written = ", tensorList(call.tensors.first(program.writtenCount), *call.target), "\n",
             "tensors = ", tensorList(call.tensors.subspan(program.writtenCount), *call.target),
             "\n", "scalars = [", join(call.scalars, ", ", literal), "]\n",
             "torch.ops.fuser.run_(program, written, tensors, scalars)\n");
}

}  // namespace

std::string saveReproducer(const Program& program, const Call& call) {
  std::error_code error;
  std::string path = std::filesystem::temp_directory_path(error) / "torch_fuser_failure_XXXXXX.py";
  const int file = error ? -1 : mkstemps(path.data(), sizeof(".py") - 1);
  if (file < 0) return "";
  const std::string text = script(program, call);
  const bool complete = write(file, text.data(), text.size()) == std::ssize(text);
  if (close(file) == 0 && complete) return path;
  std::filesystem::remove(path, error);
  return "";
}

}  // namespace fuser
