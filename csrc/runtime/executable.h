// A program, and the plans that have been made for it.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "ir/type.h"
#include "runtime/kernel.h"

namespace fuser {

struct Program;

struct TensorArgument {
  DType dtype = DType::Float;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
  void* data = nullptr;
  bool onHost = false;  // a 0-dim CPU tensor beside GPU tensors: it is read before the launch
};

struct Call {
  std::span<const TensorArgument> tensors;  // those that run_ writes come first
  std::span<const Number> scalars;
  const Target* target = nullptr;
  void* stream = nullptr;
};

// Memory comes from the caller, aligned to 16 bytes at least.
class Allocator {
 public:
  virtual ~Allocator() = default;
  // Called once for each result, in order, before anything is launched.
  virtual void* result(DType dtype, std::span<const int64_t> sizes,
                       std::span<const int64_t> strides) = 0;
  // The same for a result that may take the memory of the call's tensor at `position`, which has as
  // many bytes. That is right only if nobody will read that tensor again.
  virtual void* resultOver(int /*position*/, DType dtype, std::span<const int64_t> sizes,
                           std::span<const int64_t> strides) {
    return result(dtype, sizes, strides);
  }
  // Called at most once. The memory must last until run() returns.
  virtual void* workspace(size_t bytes) = 0;
};

struct KernelReport {
  std::string name;
  std::string scheduler;
  std::vector<int> statements;  // of the program
  std::string source;
  int64_t bytesMoved = 0;
  int registers = 0;
  int spillBytes = 0;
  std::vector<std::string> cuts;  // why it was not merged with the kernels that feed it
};

// A plan with the sizes of one kind of call filled in.
class BoundPlan {
 public:
  virtual ~BoundPlan() = default;
  virtual void run(const Call& call, Allocator& allocator) const = 0;
  virtual std::vector<KernelReport> report() const = 0;
};

class Executable {
 public:
  explicit Executable(std::shared_ptr<const Program> program);
  ~Executable();

  // Finds a plan for the call, or makes one and compiles all its kernels. Touches no tensor's
  // memory. Throws Unsupported for a call that is PyTorch's to run; any other error is a failure of
  // the compiler. Both are remembered, and thrown again at once. Safe to call from several threads.
  //
  // Sizes that differ from one run to the next become symbols. When precompiling, only sizes marked
  // `dynamic` are symbolic, so layers of other widths get their own kernels.
  enum class Occasion : uint8_t { Run, Precompile };
  std::shared_ptr<const BoundPlan> prepare(const Call& call, Occasion occasion = Occasion::Run);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace fuser
