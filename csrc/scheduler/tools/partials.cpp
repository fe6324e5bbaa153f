#include "scheduler/tools/partials.h"

#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

bool reducesOver(const FlatValue& value, AxisSet axes) {
  return value.op.kind == OpKind::Reduce && value.reduced == axes;
}

// A new temporary for `copies` of the value, one after the other.
Layout addScratchBuffer(const FlatFusion& flat, const FlatValue& value, int64_t copies) {
  Shape sizes(flat.axes.size(), 1);
  for (const int axis : members(value.axes)) sizes[axis] = flat.extent(axis);
  Layout layout{.buffer = count(flat.source->buffers), .strides = denseStrides(sizes)};
  for (const int axis : members(flat.allAxes() & ~value.axes)) layout.strides[axis] = 0;
  const Expr elements = product(sizes);
  flat.source->buffers.push_back(
      {.type = value.type, .sizes = {copies, elements}, .strides = {elements, 1}});
  return layout;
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
      second.values.push_back(*load);
      later[i] = true;
    }
    renumbered[i] = count(second.values);
    second.values.push_back(std::move(value));
  }
  for (const FlatStore& store : flat.stores) {
    (later[store.value] ? second : first).stores.push_back(store);
    if (later[store.value]) second.stores.back().value = renumbered[store.value];
  }
  first.prune();
  second.prune();
  AxisSet used = 0;
  for (const FlatValue& value : second.values) used |= value.axes | value.reduced;
  for (const FlatStore& store : second.stores) used |= store.axes();
  for (const int axis : members(flat.allAxes() & ~used)) second.axes[axis] = 0;
  arrangeAxes(second);
  return kernels;
}

}  // namespace

TwoKernels splitAtPartials(const FlatFusion& flat, AxisSet axes, int64_t splitFactor) {
  // In the second kernel the partial results take the place of the outermost reduced axis.
  const int splitAxis = members(axes)[0];
  Indices later = flat.axes;
  later[splitAxis] = Expr::index("part", splitFactor);
  return divide(flat, later, [&](int index, FlatFusion& first) -> std::optional<FlatValue> {
    const FlatValue& value = flat.values[index];
    if (!reducesOver(value, axes)) return std::nullopt;
    const Layout layout = addScratchBuffer(flat, value, splitFactor);
    const Expr elements = flat.volume(value.axes);
    first.stores.push_back({index, layout, elements});
    return FlatValue{.op = {.kind = OpKind::Read,
                            .expr = addressOf(layout, later) + later[splitAxis] * elements},
                     .type = value.type,
                     .buffer = layout.buffer,
                     .axes = value.axes | only(splitAxis)};
  });
}

TwoKernels splitAtAxes(const FlatFusion& flat, AxisSet axes) {
  return divide(flat, flat.axes, [&](int index, FlatFusion& first) -> std::optional<FlatValue> {
    FlatValue& value = first.values[index];
    if ((value.reduced & axes) != axes || value.reduced == axes) return std::nullopt;
    value.axes |= std::exchange(value.reduced, axes) & ~axes;
    const Layout layout = addScratchBuffer(flat, value, 1);
    first.stores.push_back({index, layout});
    return FlatValue{.op = {.kind = OpKind::Read, .expr = addressOf(layout, flat.axes)},
                     .type = value.type,
                     .buffer = layout.buffer,
                     .axes = value.axes};
  });
}

TwoKernels splitAtLoads(const FlatFusion& flat, const std::vector<int>& loads) {
  TwoKernels kernels{{flat.source, flat.axes, flat.values}, flat};
  for (const int index : loads) {
    FlatValue& load = kernels.second.values[index];
    const Layout layout = addScratchBuffer(flat, load, 1);
    kernels.first.stores.push_back({index, layout});
    load.op.expr = addressOf(layout, flat.axes);
    load.buffer = layout.buffer;
  }
  kernels.first.prune();
  arrangeAxes(kernels.first);
  arrangeAxes(kernels.second);
  return kernels;
}

std::optional<Proposal> proposeBoth(TwoKernels kernels, const Device& device) {
  const auto both = std::make_shared<TwoKernels>(std::move(kernels));
  try {
    const Proposal first = propose(both->first, device);
    const Proposal second = propose(both->second, device);
    return Proposal{first.cost + second.cost, [=](const FlatFusion&) {
                      std::vector<ScheduledKernel> all = first.schedule(both->first);
                      std::ranges::move(second.schedule(both->second), std::back_inserter(all));
                      return all;
                    }};
  } catch (const Refusal&) {
    return std::nullopt;
  }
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

std::vector<ScheduledKernel> scheduleWithPartials(
    const FlatFusion& flat, AxisSet axes, int64_t splitFactor, const Device& device,
    const std::function<ScheduledKernel(const FlatFusion&)>& first) {
  std::vector<ScheduledKernel> kernels;
  if (splitFactor == 1) {
    kernels.push_back(first(flat));
    return kernels;
  }
  const TwoKernels halves = splitAtPartials(flat, axes, splitFactor);
  kernels = propose(halves.second, device, SecondKernel::Forbidden).schedule(halves.second);
  kernels.insert(kernels.begin(), first(halves.first));
  return kernels;
}

double partialBytes(const FlatFusion& flat, AxisSet axes) {
  int64_t bytes = 0;
  for (const FlatValue& value : flat.values) {
    if (reducesOver(value, axes)) bytes += flat.estimate(value.axes) * byteSize(value.type);
  }
  return static_cast<double>(bytes);
}

}  // namespace fuser
