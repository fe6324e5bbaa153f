#include "scheduler/tools/partials.h"

#include "flat/passes.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

bool reducesOver(const FlatValue& value, AxisSet axes) {
  return value.op.kind == OpKind::Reduce && value.reduced == axes;
}

// Makes the first kernel store its partial result of a reduction, and returns the second's load of
// that.
using Handover = std::function<std::optional<FlatValue>(int value, FlatFusion& first)>;

// The second kernel has `axes`. It reduces what it is handed, and computes all that follows.
TwoKernels divide(const FlatFusion& flat, const Indices& axes, const Handover& handOver) {
  TwoKernels kernels{{flat.source, flat.axes, flat.values}, {flat.source, axes}};
  auto& [first, second] = kernels;
  std::vector<int> renumbered(flat.values.size());
  std::vector<bool> later(flat.values.size());
  for (int i = 0; i < count(flat.values); ++i) {
    FlatValue value = flat.values[i];
    for (int& operand : value.operands) {
      later[i] = later[i] || later[operand];
      operand = renumbered[operand];
    }
    if (const std::optional<FlatValue> load = handOver(i, first)) {
      value.operands = {count(second.values)};
      value.reduced = load->axes & ~value.axes;
      later[i] = true;
      if (value.reduced == 0) {  // a lone partial result is the result
        value = *load;
      } else {
        second.values.push_back(*load);
      }
    }
    renumbered[i] = count(second.values);
    second.values.push_back(std::move(value));
  }
  for (const FlatStore& store : flat.stores) {
    const bool isLater =
        std::ranges::any_of(store.operands(), [&](int i) -> bool { return later[i]; });
    (isLater ? second : first).stores.push_back(store);
    if (isLater) second.stores.back().renumber([&](int i) { return renumbered[i]; });
  }
  first.prune();
  second.prune();
  AxisSet used = 0;
  for (const FlatValue& value : second.values) used |= value.axes | value.reduced;
  for (const FlatStore& store : second.stores) used |= store.axes;
  for (const int axis : members(flat.allAxes() & ~used)) second.axes[axis] = 0;
  arrangeAxes(second);
  return kernels;
}

}  // namespace

ScheduledKernels inSequence(ScheduledKernels first, ScheduledKernels second, const char* reason) {
  second.front().cuts = {reason};
  std::ranges::move(second, std::back_inserter(first));
  return first;
}

FlatStore storeToScratch(const FlatFusion& flat, int index, const Expr& copies) {
  const FlatValue& value = flat.values[index];
  Expr address = 0;
  for (const int axis : members(value.axes))
    address = address * flat.extent(axis) + flat.axes[axis];
  const Expr elements = flat.volume(value.axes);
  flat.source->buffers.push_back(
      {.type = value.type, .sizes = {copies, elements}, .strides = {elements, 1}});
  return {.value = index,
          .buffer = count(flat.source->buffers) - 1,
          .address = address,
          .axes = value.axes};
}

FlatValue loadOf(const FlatStore& store, Type type) {
  return {.op = {.kind = OpKind::Read, .expr = store.address},
          .type = type,
          .buffer = store.buffer,
          .axes = store.axes};
}

TwoKernels splitAtPartials(const FlatFusion& flat, AxisSet axes, int64_t splitFactor) {
  TwoKernels kernels = splitInGroups(flat, axes, splitFactor);
  for (FlatStore& store : kernels.first.stores) {
    if (reducesOver(kernels.first.values[store.value], axes)) store.splitFactor = splitFactor;
  }
  return kernels;
}

TwoKernels splitInGroups(const FlatFusion& flat, AxisSet axes, const Expr& groups) {
  // In the second kernel the partial results take the place of the outermost reduced axis.
  const int splitAxis = members(axes)[0];
  Indices later = flat.axes;
  later[splitAxis] = Expr::index("part", groups);
  return divide(flat, later, [&](int index, FlatFusion& first) -> std::optional<FlatValue> {
    const FlatValue& value = flat.values[index];
    if (!reducesOver(value, axes)) return std::nullopt;
    FlatValue load =
        loadOf(first.stores.emplace_back(storeToScratch(flat, index, groups)), value.type);
    load.op.expr = load.op.expr + later[splitAxis] * flat.volume(value.axes);
    if (groups != 1) load.axes |= only(splitAxis);
    return load;
  });
}

TwoKernels splitAtAxes(const FlatFusion& flat, AxisSet axes) {
  return divide(flat, flat.axes, [&](int index, FlatFusion& first) -> std::optional<FlatValue> {
    FlatValue& value = first.values[index];
    if ((value.reduced & axes) != axes || value.reduced == axes) return std::nullopt;
    value.axes |= std::exchange(value.reduced, axes) & ~axes;
    return loadOf(first.stores.emplace_back(storeToScratch(first, index)), value.type);
  });
}

TwoKernels splitAtLoads(const FlatFusion& flat, const std::vector<int>& loads) {
  TwoKernels kernels{{flat.source, flat.axes, flat.values}, flat};
  for (const int index : loads) {
    const FlatStore& copy = kernels.first.stores.emplace_back(storeToScratch(flat, index));
    kernels.second.values[index] = loadOf(copy, flat.values[index].type);
  }
  kernels.first.prune();
  arrangeAxes(kernels.first);
  arrangeAxes(kernels.second);
  return kernels;
}

std::optional<Proposal> proposeAll(std::vector<FlatFusion> kernels, const Device& device,
                                   const char* reason, SecondKernel more) {
  const auto all = std::make_shared<std::vector<FlatFusion>>(std::move(kernels));
  std::vector<Proposal> proposals;
  double cost = 0;
  for (const FlatFusion& kernel : *all) {
    verifyIfStrict(kernel, "a split in several kernels");
    try {
      cost += proposals.emplace_back(propose(kernel, device, more)).cost;
    } catch (const Refusal&) {
      return std::nullopt;
    }
  }
  return Proposal{cost, [=](const FlatFusion&) {
                    ScheduledKernels result = proposals[0].schedule(all->front());
                    for (int i = 1; i < count(proposals); ++i)
                      result =
                          inSequence(std::move(result), proposals[i].schedule((*all)[i]), reason);
                    return result;
                  }};
}

std::optional<Proposal> proposeBoth(TwoKernels kernels, const Device& device, const char* reason) {
  return proposeAll({std::move(kernels.first), std::move(kernels.second)}, device, reason);
}

void placePartials(const ScheduleBuilder& builder, const Reference& loops, const Id* partial) {
  for (Tensor* store : builder.stores()) {
    if (store->op.kind != OpKind::Partials) continue;
    Domain loop = store->loop;
    loop.back()->parallel = partial->parallel;
    loop[loops.position(partial)] = loop.back();
    loop.pop_back();
    store->setLoopDomain(loop);
  }
}

ScheduledKernels scheduleWithPartials(
    const FlatFusion& flat, AxisSet axes, int64_t splitFactor, const Device& device,
    const std::function<ScheduledKernel(const FlatFusion&)>& first) {
  if (splitFactor == 1) return alone(first(flat));
  const TwoKernels halves = splitAtPartials(flat, axes, splitFactor);
  ScheduledKernels rest =
      propose(halves.second, device, SecondKernel::Forbidden).schedule(halves.second);
  return inSequence(alone(first(halves.first)), std::move(rest), kPartialsReason);
}

double partialBytes(const FlatFusion& flat, AxisSet axes) {
  int64_t bytes = 0;
  for (const FlatValue& value : flat.values) {
    if (reducesOver(value, axes)) bytes += flat.estimate(value.axes) * byteSize(value.type);
  }
  return static_cast<double>(bytes);
}

}  // namespace fuser
