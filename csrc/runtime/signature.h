// Everything about a call that a plan can depend on, and the symbols that stand for what changes.
#pragma once

#include <optional>
#include <vector>

#include "program/translate.h"
#include "runtime/executable.h"

namespace fuser {

// The target; each tensor's kind, sizes and strides; each scalar's kind, and its value if it is an
// integer. A tensor's kind holds its dtype, rank, alignment and whether it is on the host.
using Signature = std::vector<int64_t>;
void writeSignature(const Call& call, Signature& signature);

// Which entries of the signature the program's front end expects to change.
std::vector<bool> declaredDynamic(const Program& program, const Call& call);

// Where each kernel argument comes from: a scalar, or a 0-dim tensor on the host.
struct ArgumentSource {
  bool isTensor = false;
  int position = 0;

  Number read(const Call& call) const;
};

// One expression for each entry of a signature. Equal sizes share a symbol, a size that is a
// multiple of 8 along memory is 8 times one, and a dense stride is a product of sizes.
class Binding {
 public:
  // Adds the call's inputs to the fusion, with symbols for the entries that are `dynamic`.
  Binding(const Call& call, const Signature& signature, const std::vector<bool>& dynamic,
          Fusion& fusion);

  std::vector<Tensor*> tensors;
  std::vector<ScalarInput> scalars;
  std::vector<ArgumentSource> arguments;

  // The values of Sizes::symbols() that give this signature, if any do.
  std::optional<std::vector<int64_t>> solve(const Signature& signature, const Sizes& sizes) const;

 private:
  struct Symbol {
    int entry = 0;
    int64_t multiple = 1;
  };
  Expr newSymbol(Sizes& sizes, int entry, int64_t value, int64_t multiple, int64_t least);
  void bindSizes(const Call& call, const Signature& signature, const std::vector<bool>& dynamic,
                 Sizes& sizes);
  void bindStrides(const TensorArgument& tensor, int firstSize, const std::vector<bool>& dynamic,
                   Sizes& sizes);

  std::vector<Expr> entries_;
  std::vector<Symbol> symbols_;
};

// The value of a 0-dim tensor on the host, and a number as a kernel takes it.
Number readElement(DType dtype, const void* data);
uint64_t slotOf(const Number& number);

int64_t evaluate(const Expr& expr, const Sizes& sizes, const std::vector<int64_t>& values);

}  // namespace fuser
