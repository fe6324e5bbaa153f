// Pointwise kernels whose large tensors are contiguous along two different axes.
//
// A block takes a square tile. Each tensor crosses global memory with its threads along its own
// contiguous axis, and those that disagree with the majority are transposed in shared memory. There
// the tile's 16-byte pieces are swizzled by their row, so that a column lies in different banks.
#include <set>

#include "flat/reindex.h"
#include "id_model/id_model.h"
#include "scheduler/tools/caching.h"
#include "scheduler/tools/partials.h"
#include "scheduler/tools/reductions.h"
#include "scheduler/tools/schedule_builder.h"
#include "scheduler/tools/traffic.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int kThreads = 256;
constexpr int kShortestSide = 8;  // below that, the cache transposes the tile as well as we could
constexpr int kShortestShifted = 32;

struct Side {
  int axis = 0;
  int vector = 1;
  int64_t tile = 0;
};

struct TileShape {
  Side main;
  Side other;
  int threads = kThreads;
  std::vector<Access> transposed;
};

struct TileLoops {
  Reference loops;
  Id* block = nullptr;
  Id* row = nullptr;  // within the tile
  Id* piece = nullptr;
  Id* element = nullptr;
  Id* unroll = nullptr;
};

// The full accesses that are contiguous along `axis`. If that is -1, the first that is not so along
// the innermost sets it.
std::vector<Access> transposedAccesses(const Traffic& traffic, int& axis) {
  std::vector<Access> found;
  for (const Access& access : traffic.accesses()) {
    if (!access.isFull || !traffic.isScattered(access)) continue;
    if (axis < 0) axis = traffic.unitAxis(access);
    if (axis == traffic.unitAxis(access)) found.push_back(access);
  }
  return found;
}

// How far all the accesses start past the start of a vector along the axis, as a tensor does that a
// cat has put behind one token. It is 0 if they disagree.
int64_t misalignment(const FlatFusion& flat, const std::vector<Access>& accesses, int axis,
                     int vector) {
  std::set<int64_t> found;
  for (const Access& access : accesses) {
    const Expr start = substitute(access.address, flat.axes, Indices(flat.axes.size(), 0));
    const Expr rest = start % alignment(access.address - start - flat.axes[axis], vector);
    found.insert(rest.isConstant() ? rest.constant() : 0);
  }
  return found.size() == 1 ? *found.begin() : 0;
}

// Threads run along `along`. Both kinds of loop number their blocks alike.
TileLoops tileLoops(ScheduleBuilder& builder, const FlatFusion& flat, const TileShape& shape,
                    const Side& along) {
  TileLoops result{builder.reference()};
  Reference& loops = result.loops;
  Domain outer;
  Id* column = nullptr;
  for (int axis = 0; axis < count(flat.axes); ++axis) {
    outer.push_back(loops.merge(only(axis)));
    for (const Side* side : {&shape.main, &shape.other}) {
      if (side->axis != axis) continue;
      std::tie(outer.back(), side == &along ? column : result.row) =
          loops.split(outer.back(), side->tile);
    }
  }
  result.block = loops.merge(outer);
  std::tie(result.piece, result.element) = loops.split(column, along.vector);
  Id* thread = nullptr;
  std::tie(result.unroll, thread) =
      loops.split(loops.merge({result.row, result.piece}), shape.threads);
  loops.order({{result.block, Parallel::BlockX},
               {thread, Parallel::ThreadX},
               {result.unroll},
               {result.element}});
  return result;
}

// Lays a tile out as its writer's loops have it. A reader takes `readerVector` rows at a time.
void swizzleTile(Tensor& tile, const TileLoops& writer, int readerVector, const IdGraph& exact) {
  Domain allocation =
      idsLike(tile, {writer.block, writer.row, writer.piece, writer.element}, exact);
  if (writer.piece != nullptr) {
    const Domain swizzled = tile.derive({.kind = TransformKind::Swizzle, .factor = readerVector},
                                        {allocation[1], allocation[2]});
    std::ranges::copy(swizzled, allocation.begin() + 1);
  }
  std::erase(allocation, nullptr);
  tile.setAllocationDomain(allocation);
}

ScheduledKernel schedule(const FlatFusion& flat, const TileShape& shape) {
  ScheduleBuilder builder(flat, "transpose");
  std::vector<Tensor*> transposed;  // these run along the other axis
  std::vector<Tensor*> loadedTiles;
  std::vector<Tensor*> storedTiles;
  for (const Access& access : shape.transposed) {
    transposed.push_back(builder.tensorOf(access));
    // An asynchronous copy cannot fill what a mask leaves out, so such vectors pass through
    // registers.
    if (access.isMasked && !access.isStore()) {
      transposed.push_back(cacheAfter(*transposed.back(), Memory::Shared));
      loadedTiles.push_back(transposed.back());
      cacheAfter(*transposed.back(), Memory::Local);
      continue;
    }
    const auto [tile, reader] = routeThroughShared(*transposed.back());
    (access.isStore() ? storedTiles : loadedTiles).push_back(tile);
    if (access.isStore()) transposed.push_back(reader);
  }

  const TileLoops main = tileLoops(builder, flat, shape, shape.main);
  const TileLoops other = tileLoops(builder, flat, shape, shape.other);
  for (const TileLoops* side : {&main, &other}) {
    const auto belongs = [&](const Tensor* tensor) {
      return contains(transposed, tensor) == (side == &other);
    };
    const auto pick = [&](std::vector<Tensor*> tensors) {
      std::erase_if(tensors, std::not_fn(belongs));
      return tensors;
    };
    side->loops.applyTo(pick(builder.tensors()));
    side->loops.mark(pick(builder.loads()), side->unroll, Parallel::Unroll);
    side->loops.mark(pick(builder.accesses()), side->element, Parallel::Vectorize);
  }
  const IdGraph exact = buildGraph(builder.fusion(), Mapping::Exact);
  placePartials(builder, main.loops, main.block);
  for (Tensor* tile : loadedTiles) swizzleTile(*tile, other, shape.main.vector, exact);
  for (Tensor* tile : storedTiles) swizzleTile(*tile, main, shape.other.vector, exact);
  return builder.finish();
}

// Whether each reduction takes in everything, as the `amax` for the next step's scale does.
bool onlyReducesAll(const FlatFusion& flat) {
  const bool isWhole = std::ranges::all_of(flat.values, [&](const FlatValue& value) {
    return value.ordered == 0 && (value.reduced == 0 || value.reduced == flat.allAxes());
  });
  return isWhole && flat.volume(flat.allAxes()).isConstant() &&
         analyzeReductions(flat).broadcastBack == 0;
}

// Each tile leaves a partial result. That changes the numbers of the values and the stores.
std::optional<Proposal> withPartials(const FlatFusion& flat, const TileShape& shape,
                                     const Device& device, double cost) {
  int64_t tiles =
      flat.volume(flat.allAxes() & ~only(shape.main.axis) & ~only(shape.other.axis)).constant();
  for (const Side& side : {shape.main, shape.other})
    tiles *= ceilDiv(flat.extent(side.axis).constant(), side.tile);
  if (tiles == 1) return std::nullopt;
  return Proposal{cost + launchCost(device), [=, &device](const FlatFusion& taken) {
                    return scheduleWithPartials(
                        taken, taken.allAxes(), tiles, device, [&](const FlatFusion& first) {
                          TileShape same = shape;
                          same.transposed = transposedAccesses(Traffic(first), same.other.axis);
                          return schedule(first, same);
                        });
                  }};
}

}  // namespace

std::optional<Proposal> proposeTranspose(const FlatFusion& flat, const Device& device,
                                         SecondKernel second) {
  const bool reduces = flat.reducedAxes() != 0;
  if (flat.axes.size() < 2 ||
      (reduces && !(second == SecondKernel::Allowed && onlyReducesAll(flat))))
    return std::nullopt;
  const Traffic traffic(flat);
  TileShape shape{.main = {.axis = count(flat.axes) - 1}, .other = {.axis = -1}};
  shape.transposed = transposedAccesses(traffic, shape.other.axis);
  int64_t transposedBytes = 0;  // for each element
  for (const Access& access : shape.transposed) transposedBytes += traffic.elementBytes(access);
  if (shape.transposed.empty()) return std::nullopt;

  const int64_t shift =
      misalignment(flat, shape.transposed, shape.other.axis, traffic.fullVector());
  if (shift > 0 && !reduces && flat.estimate(only(shape.other.axis)) >= kShortestShifted) {
    const auto shifted = std::make_shared<FlatFusion>(shiftAxis(flat, shape.other.axis, shift));
    if (const std::optional<Proposal> aligned = proposeTranspose(*shifted, device, second)) {
      return Proposal{
          aligned->cost,
          [shifted, schedule = aligned->schedule](const FlatFusion&) { return schedule(*shifted); },
          /*isFinal=*/true};
    }
  }

  int64_t side = traffic.fullVector() >= 4 ? 64 : 32;
  while (side > kShortestSide &&
         side * side * transposedBytes > device.sharedBytesPerMultiprocessor / 6)
    side /= 2;
  if (side * side * transposedBytes > device.sharedBytesPerBlock / 2) return std::nullopt;
  for (Side* each : {&shape.main, &shape.other}) {
    const int64_t extent = flat.estimate(only(each->axis));
    if (extent < kShortestSide || flat.source->sizes.extent(flat.extent(each->axis)) == 1)
      return std::nullopt;
    each->tile = std::min(side, powerOfTwoAtLeast(extent));
    each->vector =
        static_cast<int>(std::min<int64_t>(traffic.vectorElements(only(each->axis)), each->tile));
  }
  const int64_t vectors =
      shape.main.tile * shape.other.tile / std::max(shape.main.vector, shape.other.vector);
  shape.threads = static_cast<int>(std::min<int64_t>({kThreads, device.threadsPerBlock, vectors}));
  if (reduces) return withPartials(flat, shape, device, traffic.cost(device, {.tiled = true}));
  return Proposal{
      .cost = traffic.cost(device, {.tiled = true}),
      .schedule = [shape](const FlatFusion& taken) { return alone(schedule(taken, shape)); },
      .isFinal = true};
}

}  // namespace fuser
