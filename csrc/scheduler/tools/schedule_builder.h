// What every scheduler starts from: the flat fusion as new tensors, and a reference tensor to
// schedule. The others then copy its loops. This is a whole scheduler:
//
//   ScheduleBuilder builder(flat, "pointwise");
//   Reference loops = builder.reference();
//   auto [rest, element] = loops.split(loops.merge(flat.allAxes()), 8);
//   auto [block, thread] = loops.split(rest, 128);
//   loops.order({{block, Parallel::BlockX}, {thread, Parallel::ThreadX}, {element}});
//   loops.applyTo(builder.tensors());
//   loops.mark(builder.accesses(), element, Parallel::Vectorize);
//   return builder.finish();
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "flat/accesses.h"
#include "scheduler/scheduler.h"

namespace fuser {

// A tensor with all the axes, that nothing computes. A null ID stands for an axis of extent 1, and
// passes through every method, so schedulers need no cases for what a fusion lacks.
class Reference {
 public:
  explicit Reference(Tensor& tensor) : tensor_(tensor) {}

  struct Axis {
    Id* id = nullptr;
    Parallel parallel = Parallel::Serial;
  };

  Id* merge(AxisSet axes);
  Id* merge(const Domain& ids);
  // Outer and inner. `outer` is the extent of the first, if the guards bound it by a constant.
  std::pair<Id*, Id*> split(Id* id, int64_t factor, std::optional<int64_t> outer = std::nullopt);
  // Vectors and their elements, of these axes merged. With `withinRows` no vector spans two rows of
  // the last axis, so what belongs to a row is known to be the same for all its elements.
  std::pair<Id*, Id*> splitVectors(Domain axes, int64_t vector, bool withinRows);
  Domain derive(const TransformSpec& spec, const Domain& ids) { return tensor_.derive(spec, ids); }
  void order(const std::vector<Axis>& axes);

  // Gives the tensors these loops.
  void applyTo(const std::vector<Tensor*>& tensors) const;
  // Sets the parallel type of one of those loops, in these tensors alone.
  void mark(const std::vector<Tensor*>& tensors, const Id* id, Parallel parallel) const;
  int position(const Id* id) const;

 private:
  Tensor& tensor_;
};

// A reduction that divides or rescales once for a whole vector, if its last loop is vectorized.
bool takesVectors(const Tensor& tensor);

class ScheduleBuilder {
 public:
  ScheduleBuilder(const FlatFusion& flat, std::string scheduler);

  Reference reference();
  Fusion& fusion() const { return *kernel_.fusion; }
  Tensor* value(int index) const { return values_[index]; }
  const std::vector<Tensor*>& stores() const { return stores_; }
  Tensor* tensorOf(const Access& access) const;
  // All that have loops, and those of them that satisfy `wanted`.
  std::vector<Tensor*> tensors() const;
  std::vector<Tensor*> tensors(const std::function<bool(const Tensor&)>& wanted) const;
  std::vector<Tensor*> loads() const;
  // Those that move data to or from global or shared memory.
  std::vector<Tensor*> accesses() const;

  // Keeps the tensor from being inlined in any of these loops.
  void keepOutside(const Tensor& tensor, const Reference& loops, const Domain& ids);
  // Tells the scans and sorts which loops run along their axis, from the one with the longest steps
  // to the one with the shortest. Each holds at once what the loops `held` run over.
  void orderAlong(const Reference& loops, const Domain& along, const Domain& held);

  // Inlines all that can be, keeping what does not change along a loop outside it.
  ScheduledKernel finish(int minimumBlocks = 0);

 private:
  Tensor* make(Type type, Op op, std::vector<Tensor*> operands, AxisSet axes, AxisSet reduced = 0);
  int bufferFor(int original);
  Tensor* inputFor(int original);
  void addStore(const FlatStore& store);

  const FlatFusion& flat_;
  ScheduledKernel kernel_;
  Tensor* frame_ = nullptr;  // has every axis, and maps them between tensors that never meet
  std::vector<Tensor*> values_;
  std::vector<Tensor*> stores_;
  std::vector<Tensor*> inputs_;    // by buffer
  std::vector<int> inlineLimits_;  // by tensor
};

}  // namespace fuser
