// One program, run on every item of a list, in two kernels at most whatever the sizes.
//
// Each of an item's tensors is a vector of the item's length, or a single element. The program is
// pointwise, and may reduce whole vectors if no vector then depends on the result.
//
//   The chunk kernel   A block takes up to 8,192 elements of one item. It stores the vectors, and
//                      one partial result for each reduction.
//   The item kernel    A block takes one item. It finishes the reductions and stores the single
//                      elements, so an optimizer's `step` changes only after every chunk has read
//                      it.
//
// The addresses are a table in the parameters. A list that does not fit takes several launches.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/executable.h"

namespace fuser {

constexpr int64_t kLongestListItem = (int64_t{1} << 30) - 1;  // so that indices have 32 bits

// One of the program's inputs or results, as it is in every item.
struct ListColumn {
  enum class Kind : uint8_t {
    Vector,
    Element,
    HostElement,  // a 0-dim CPU tensor beside GPU tensors
    Number        // a float among the scalars
  };
  Kind kind = Kind::Vector;
  DType dtype = DType::Float;
  bool isShared = false;  // an input that is the same in all items, and not a vector
};

struct ListItem {
  int64_t length = 1;
  // For each input and then each result: its address, or its value as a kernel argument.
  const uint64_t* slots = nullptr;
};

struct ListKernels;

class ListPlan {
 public:
  // Compiles the kernels. `inputs` are the program's tensors and then its scalars, and `isAligned`
  // says whether all vectors start at multiples of 16 bytes. Throws Unsupported for a program that
  // is not as described above.
  ListPlan(const Program& program, std::span<const ListColumn> inputs, bool isAligned,
           const Target& target);
  ~ListPlan();

  std::span<const ListColumn> results() const;
  size_t workspaceBytes(std::span<const ListItem> items) const;
  void run(std::span<const ListItem> items, void* workspace, void* stream) const;
  // One for each launch. It reads only the lengths.
  std::vector<KernelReport> report(std::span<const ListItem> items) const;

 private:
  int inputCount_;
  bool isEmulated_;
  std::unique_ptr<const ListKernels> compiled_;
};

}  // namespace fuser
