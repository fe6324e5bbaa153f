// Copying values into another flat fusion, with a formula of its axes in place of each old axis.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "flat/value_builder.h"

namespace fuser {

// Gives `flat` a new innermost axis, unless the extent is 1. Returns its index.
Expr addAxis(FlatFusion& flat, const std::string& name, const Expr& extent);

class Reindexer {
 public:
  // Each old axis stands for itself until it is placed. `builder` adds to `flat`.
  Reindexer(const FlatFusion& old, FlatFusion& flat, ValueBuilder& builder)
      : old_(old),
        flat_(flat),
        builder_(builder),
        indices_(old.axes),
        copies_(old.values.size(), -1) {}

  // The old axes, outermost first, become the digits of `index`. Where that is outside them,
  // their loads and stores are masked. Returns the condition that it is not.
  Expr place(const std::vector<int>& axes, const Expr& index);
  Expr formula(const Expr& old) const { return substitute(old, old_.axes, indices_); }
  // Whether the point is within these old axes.
  Expr inside(AxisSet axes) const;

  // May make the copy of an old value by itself.
  std::function<std::optional<int>(int old)> intercept;

  // Copies the value, and what it needs. A choice that the indices settle is left out.
  int value(int old);
  // The value with its operands and formulas copied, for `intercept` to change and add.
  FlatValue draft(int old);
  int add(FlatValue value);
  // Adds the copy to `flat`. It happens once for each point of the axes that its formulas have.
  void store(FlatStore store, const Expr& mask = 1);

 private:
  AxisSet carry(AxisSet axes) const;
  int copy(int old);

  const FlatFusion& old_;
  FlatFusion& flat_;
  ValueBuilder& builder_;
  Indices indices_;
  std::vector<int> copies_;
};

// The same fusion with one copy of its values and stores for each position along the axis, whose
// extent is a constant. The axis is left unused.
FlatFusion unrollAxis(const FlatFusion& old, int axis);

// The same fusion, which reduces nothing, with that many idle positions at the start of the axis.
FlatFusion shiftAxis(const FlatFusion& old, int axis, int64_t distance);

// The part of a linear index that one thread covers, as axes of `flat`: a digit for each of the old
// axes that it spans, so that a load has only the digits along which its address moves.
struct Run {
  Expr index;
  std::vector<int> high;
  std::vector<int> low;  // the innermost digits

  std::vector<int> digits() const;
};
// `length` and `lowLength` are powers of two. A digit also starts at each of `places`.
Run addRun(FlatFusion& flat, const std::string& name, const FlatFusion& old,
           const std::vector<int>& oldAxes, int64_t length, int64_t lowLength = 1,
           const std::vector<int64_t>& places = {});

AxisSet setOf(const std::vector<int>& axes);

}  // namespace fuser
