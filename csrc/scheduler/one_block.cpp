#include "scheduler/one_block.h"

#include "scheduler/tools/schedule_builder.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int kThreads = 256;
constexpr int kMostLoadRegisters = 32;
constexpr int kMostUnroll = 4;

}  // namespace

ScheduledKernel scheduleInOneBlock(const FlatFusion& flat, const Device& device) {
  int widest = 2;
  int loadedBytes = 0;  // for each element
  for (const FlatValue& value : flat.values) {
    if (value.buffer < 0 || value.axes == 0) continue;
    widest = std::max(widest, byteSize(value.type));
    loadedBytes += byteSize(value.type);
  }
  for (const FlatStore& store : flat.stores) {
    if (store.axes == 0) continue;
    widest = std::max(widest, byteSize(flat.source->buffers[store.buffer].type));
  }
  const int vector = kVectorBytes / widest;
  const int fitting = 4 * kMostLoadRegisters / std::max(loadedBytes * vector, 1);

  ScheduleBuilder builder(flat, "list");
  Reference loops = builder.reference();
  const auto [vectors, element] = loops.split(loops.merge(flat.allAxes()), vector);
  const auto [rest, thread] = loops.split(vectors, std::min(kThreads, device.threadsPerBlock));
  const auto [steps, unroll] =
      loops.split(rest, powerOfTwoAtMost(std::clamp(fitting, 1, kMostUnroll)));
  // A step that lies wholly inside is tested once, so no branch stands between its loads.
  const Domain step = steps == nullptr
                          ? Domain{nullptr, nullptr}
                          : loops.derive({.kind = TransformKind::Split, .factor = 1}, {steps});
  loops.order(
      {{thread, Parallel::ThreadX}, {step[0]}, {step[1], Parallel::Unswitch}, {unroll}, {element}});
  loops.applyTo(builder.tensors());
  loops.mark(builder.loads(), unroll, Parallel::Unroll);
  loops.mark(builder.accesses(), element, Parallel::Vectorize);
  return builder.finish();
}

}  // namespace fuser
