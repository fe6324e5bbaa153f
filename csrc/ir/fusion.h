// A fusion: a graph of tensors, and the buffers that it reads and writes.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "ir/sizes.h"
#include "ir/tensor.h"

namespace fuser {

// A piece of global memory.
struct Buffer {
  enum class Role : uint8_t { Input, Output, Temporary };
  Role role = Role::Temporary;
  int position = 0;  // among the call's tensors, or among its results
  Type type;
  Shape sizes;
  Shape strides;
  int alignment = 16;  // of its first element, in bytes
  // An input that no kernel up to this one writes, so a dependent launch may load it before it
  // waits.
  bool isSteady = false;

  // Elements from its first to just past its last.
  Expr span() const;
};

// A value, and where it must end up.
struct Store {
  Tensor* tensor = nullptr;
  Layout layout;
};

class Fusion {
 public:
  explicit Fusion(Sizes& recorder) : sizes(recorder) {}
  Fusion(const Fusion&) = delete;
  Fusion& operator=(const Fusion&) = delete;

  Sizes& sizes;
  IdPool ids;
  std::vector<Buffer> buffers;
  std::vector<Store> stores;
  int statement = -1;  // stamped on each tensor that is made
  // Whether loads and stores of 16-bit floats keep the bits of a NaN, which costs instructions. A
  // bit cast turns it on, since such a float may then be any data.
  bool keepsNanBits = false;

  Tensor* addInput(const Buffer& buffer);
  // A fresh, dense result. `order` lists its axes from the outermost in memory to the innermost.
  void addOutput(Tensor* tensor, const std::vector<int>& order);
  // Stores `value` in `destination`: an input, or slices, permutations and reshapes of one. Every
  // read of that input still sees what it held before the call.
  void addWrite(Tensor* value, Tensor* destination);

  // A tensor whose root, logical and loop domains are new IDs with the given extents.
  Tensor* make(Type type, Op op, std::vector<Tensor*> operands, const Shape& shape);
  // The tensors that some store needs, producers first.
  std::vector<Tensor*> sorted() const;
  // Every tensor ever made, by number.
  const std::deque<Tensor>& tensors() const { return tensors_; }
  std::deque<Tensor>& tensors() { return tensors_; }
  int tensorCount() const { return static_cast<int>(tensors_.size()); }

 private:
  std::deque<Tensor> tensors_;
  int outputCount_ = 0;
};

// Each tensor's consumers, by its number.
std::vector<std::vector<Tensor*>> consumersOf(const Fusion& fusion);

// Makes every consumer and store of a key use its value instead.
void replaceUses(Fusion& fusion, const std::unordered_map<const Tensor*, Tensor*>& replacements);

// Strides that leave no gaps, with `order` as in addOutput. Empty means row-major.
Shape denseStrides(const Shape& sizes, const std::vector<int>& order = {});
// The layout of a view, given its operand's, if strides can express it.
std::optional<Layout> layoutOfView(const Tensor& view, const Layout& ofOperand);
// The reverse: the layout at which to store the operand so that the view lies at `ofView`.
std::optional<Layout> layoutOfOperand(const Tensor& view, const Layout& ofView);

std::string toString(const Tensor& tensor);
std::string toString(const Fusion& fusion);

}  // namespace fuser
