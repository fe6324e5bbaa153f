// Laying the results of a kernel, and its reductions, over one list of axes.
//
// The largest of them lends its axes. Their symbols then travel along the graph in both directions,
// through whatever keeps an axis whole. Where y = x.view(6, 4) is lent [p0, p1], x of [24] is at
// [4 * p0 + p1], and x.view(2, 12) at [p0 / 3, 4 * (p0 % 3) + p1], until p0 is refined into two
// axes.
#pragma once

#include <unordered_map>
#include <vector>

#include "ir/fusion.h"
#include "ir/indices.h"

namespace fuser {

class Placement {
 public:
  // `cone` is every tensor that the kernel reads or computes, producers first, and `computed` tells
  // them apart. `anchors` are those that need a place. Throws a Refusal if one gets none.
  Placement(const std::vector<const Tensor*>& cone,
            const std::function<bool(const Tensor*)>& computed,
            const std::vector<const Tensor*>& anchors);

  const Indices& axes() const { return axes_; }
  // An anchor's logical indices, those of reduced axes too.
  const Indices& of(const Tensor* anchor) const { return places_.at(anchor); }

  // Splits each axis that a place, or one of `uses`, divides evenly. Says whether there was one.
  bool refine(const std::vector<Expr>& uses = {});
  // Throws a Refusal unless each anchor's elements and its axes' indices pair off.
  void requireOneToOne() const;

 private:
  void spread(const Tensor* start);
  bool offer(const Tensor* tensor, const Indices& indices);
  void guessRest(const Tensor* anchor);
  // An axis of this extent that the place does not use. It may refine the axes to get one.
  Expr freeAxis(const Indices& place, const Expr& extent, Sizes& sizes);
  Expr newAxis(const Expr& extent);

  std::vector<const Tensor*> anchors_;
  std::unordered_map<const Tensor*, std::vector<const Tensor*>> producers_;
  std::unordered_map<const Tensor*, std::vector<const Tensor*>> consumers_;
  std::unordered_map<const Tensor*, Indices> places_;
  Indices axes_;
  int made_ = 0;
};

}  // namespace fuser
