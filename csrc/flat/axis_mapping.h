// Mapping each output of a kernel to one list of axes. A reduction counts as an output here.
//
// The largest output defines the kernel's axes. Its indices are then propagated along the graph in
// both directions, through every op that keeps an axis whole. If y = x.view(6, 4) is at [p0, p1],
// x of [24] is at [4 * p0 + p1], and x.view(2, 12) at [p0 / 3, 4 * (p0 % 3) + p1]. Splitting p0 in
// two axes then removes the division.
//
// In a kernel with a contraction no reduction is an output. Each is computed at whatever index it
// is used, and runs along an axis that the contractions add: so q[d] and q[d + 32] are two sums.
// Beside a Matmul, before which nothing is computed, that holds only for the Matmul.
#pragma once

#include <unordered_map>
#include <vector>

#include "ir/fusion.h"
#include "ir/indices.h"

namespace fuser {

class AxisMapping {
 public:
  // `subgraph` is every tensor that the kernel reads or computes, and `computed` tells those apart.
  // Throws a Refusal if one of those that are `stored`, or a reduction, cannot be mapped.
  AxisMapping(const std::vector<const Tensor*>& subgraph,
              const std::function<bool(const Tensor*)>& computed,
              const std::vector<const Tensor*>& stored);

  const Indices& axes() const { return axes_; }
  // An output's logical indices, those of reduced axes too.
  const Indices& of(const Tensor* output) const { return mapped_.at(output); }

  bool reducesWhereUsed(const Tensor* reduction) const { return along_.contains(reduction); }
  // The logical indices of a reduction whose result is needed at `at`. Throws a Refusal if it
  // cannot be had there.
  Indices of(const Tensor& reduction, Indices at) const;

  // Splits in two each axis that an output's index or a formula divides, as `p0 / 3` does. Returns
  // whether there was one.
  bool refine(const std::vector<Expr>& formulas = {});
  // Throws a Refusal unless each element of each output lies at exactly one point of its axes.
  void requireOneToOne() const;

 private:
  void addReducedAxes(const std::vector<const Tensor*>& reductions);
  void propagate(const Tensor* start);
  bool offer(const Tensor* tensor, const Indices& indices);
  void guessRest(const Tensor* output);
  // An axis of this extent that `mapped` does not use. It may refine the axes to get one.
  Expr freeAxis(const Indices& mapped, const Expr& extent, Sizes& sizes);
  Expr newAxis(const Expr& extent);

  std::vector<const Tensor*> outputs_;
  std::unordered_map<const Tensor*, std::vector<const Tensor*>> producers_;
  std::unordered_map<const Tensor*, std::vector<const Tensor*>> consumers_;
  std::unordered_map<const Tensor*, Indices> mapped_;
  std::unordered_map<const Tensor*, Expr> along_;  // each reduction's index along its one axis
  Indices axes_;
  int made_ = 0;
};

}  // namespace fuser
