// Runs a straight line of operator calls without Python, freeing each value after its last use.
//
// It knows nothing of fusion: a fused region is a call of fuser::run like any other.
#pragma once

#include <ATen/core/ivalue.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

namespace fuser {

class GraphRunner {
 public:
  using Stack = std::vector<c10::IValue>;
  static constexpr int kNoSlot = -1;

  // The value in a slot, a list of operands, or else a constant.
  struct Operand {
    int slot = kNoSlot;
    c10::TypeKind expected = c10::TypeKind::AnyType;  // a number in the slot is converted to this
    c10::TypePtr itemType;                            // set for a list
    std::vector<Operand> items;
    c10::IValue constant;
  };

  struct Result {
    int slot = kNoSlot;
    // Axes from the outermost in memory. A tensor that comes back otherwise is copied: later views
    // were traced with this order, and an op does not always return the strides that it promised.
    std::optional<std::vector<int64_t>> order;
  };

  struct Step {
    std::function<void(Stack&)> call;  // replaces the operands by the results
    std::vector<Operand> operands;
    std::vector<Result> results;
    bool returnsList = false;  // `results` are the items of its one result
    // It takes a view of its first operand, and its other operands are constants.
    bool isFixedView = false;
    bool callsPython = false;
  };

  // The inputs fill the first slots.
  GraphRunner(int inputCount, std::vector<Step> steps, std::vector<Operand> outputs);

  // Safe to call from several threads. Autograd and autocast see none of the calls.
  Stack run(Stack inputs) const;
  // Then releasing Python's lock around a run would only cost time.
  bool onlyCallsPython() const { return std::ranges::all_of(steps_, &Step::callsPython); }

 private:
  class ViewMemo;

  int inputCount_;
  int slotCount_;
  std::vector<Step> steps_;
  std::vector<Operand> outputs_;
  std::vector<std::vector<int>> lastUsedBy_;  // the slots of each step
  std::vector<int> unusedInputs_;
  std::vector<std::shared_ptr<ViewMemo>> memos_;  // null for a step that is no fixed view
};

}  // namespace fuser
