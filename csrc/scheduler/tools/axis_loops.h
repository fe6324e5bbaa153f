// Scheduling a flat fusion whose axes are its loops already: its scheduler has made each of them a
// block, a thread or a place in a thread's registers, by Reindexer.
#pragma once

#include <vector>

#include "scheduler/tools/schedule_builder.h"
#include "support/containers.h"

namespace fuser {

class AxisLoops {
 public:
  AxisLoops(const FlatFusion& flat, std::string scheduler)
      : builder(flat, std::move(scheduler)), flat_(flat), loops_(builder.reference()) {}

  ScheduleBuilder builder;

  // From the outermost loop in. An index that is a constant stands for no axis.
  void add(const Expr& index, Parallel parallel = Parallel::Serial);
  void add(const std::vector<int>& axes);
  int depth() const { return count(order_); }
  // Gives all tensors those loops.
  void apply();

  // The access shares only the first `depth` loops with others. Its own follow memory, in vectors.
  void moveTogether(const Access& access, int depth);
  void keepAt(const Tensor& tensor, int depth);
  // One call of a device function takes the product's loops from that depth on.
  static void takeAtOnce(Tensor& product, int depth);

 private:
  const FlatFusion& flat_;
  Reference loops_;
  std::vector<Reference::Axis> order_;
  std::vector<int> axes_;
};

}  // namespace fuser
