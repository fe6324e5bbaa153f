#include "scheduler/tools/staging.h"

#include "id_model/id_model.h"
#include "scheduler/tools/caching.h"
#include "support/containers.h"

namespace fuser {
namespace {

constexpr int kUsefulVector = 4;  // elements
constexpr int64_t kLineVectors = 8;
constexpr int64_t kMostEach = 16;  // elements of a row for each thread, in the largest block

bool isRun(const FlatFusion& flat, const Access& access, int vector) {
  Expr position = 0;
  for (int axis = 0; axis < count(flat.axes); ++axis)
    position = position * flat.extent(axis) + flat.axes[axis];
  const Expr offset = access.address - position;
  return access.isPlain() && flat.axesOf(offset) == 0 && alignment(offset, vector) == vector &&
         flat.source->buffers[access.buffer].alignment == kVectorBytes;
}

}  // namespace

std::optional<Staging> planStaging(const FlatFusion& flat, const Traffic& traffic,
                                   const Device& device) {
  const Expr extent = flat.extent(count(flat.axes) - 1);
  const int vector = traffic.fullVector();
  if (!extent.isConstant() || alignment(extent, kUsefulVector) >= std::min(vector, kUsefulVector))
    return std::nullopt;
  const int64_t width = extent.constant();
  int64_t rowBytes = 0;
  for (const Access& access : traffic.accesses()) {
    if (isRun(flat, access, vector)) rowBytes += width * traffic.elementBytes(access);
  }
  if (rowBytes == 0) return std::nullopt;
  const int64_t multiple = vector / alignment(extent, vector);
  const int64_t most = device.sharedBytesPerMultiprocessor / 4 / rowBytes / multiple * multiple;
  // Wider rows are better shifted one by one.
  if (most == 0 || width > device.threadsPerBlock / 2) return std::nullopt;
  return Staging{multiple, most};
}

std::optional<Staging> planTransposing(const FlatFusion& flat, const Traffic& traffic,
                                       const Device& device) {
  const int across = count(flat.axes) - 2;
  const Expr width = flat.extent(across + 1);
  if (across < 0 || !width.isConstant()) return std::nullopt;
  int64_t rowBytes = 0;
  for (const Access& access : traffic.accesses()) {
    if (!traffic.isScattered(access)) continue;
    if (access.isStore() || !access.isPlain() || traffic.unitAxis(access) != across)
      return std::nullopt;
    rowBytes += width.constant() * traffic.elementBytes(access);
  }
  const int64_t rows = kLineVectors * traffic.fullVector();
  const bool fits = rows * rowBytes <= device.sharedBytesPerMultiprocessor / 4 &&
                    rows * width.constant() <= kMostEach * device.threadsPerBlock &&
                    rows <= device.threadsPerBlock;
  if (rowBytes == 0 || !fits || flat.estimate(only(across)) < rows) return std::nullopt;
  return Staging{rows, rows, true};
}

StagedRows::StagedRows(ScheduleBuilder& builder, const FlatFusion& flat, Staging staging)
    : builder_(builder), vector_(Traffic(flat).fullVector()), transposes_(staging.transposes) {
  const Traffic traffic(flat);
  for (const Access& access : traffic.accesses()) {
    if (!(transposes_ ? traffic.isScattered(access) : isRun(flat, access, vector_))) continue;
    movers_.push_back(builder.tensorOf(access));
    const auto [tile, reader] = routeThroughShared(*movers_.back());
    tiles_.push_back(tile);
    if (access.isStore()) {
      movers_.push_back(reader);
    } else {
      scalars_.emplace_back(tile, reader);
    }
  }
}

Tensor* StagedRows::scalarsOf(Tensor* load) const {
  const auto found = std::ranges::find(scalars_, load, &std::pair<Tensor*, Tensor*>::first);
  return found == scalars_.end() ? load : found->second;
}

bool StagedRows::moves(const Tensor& tensor) const { return contains(movers_, &tensor); }

void StagedRows::schedule(Reference& loops, const Run& run, int64_t threadsX,
                          int64_t threadsY) const {
  const auto [vectors, element] =
      loops.split(transposes_ ? run.row : loops.merge({run.row, run.column}), vector_);
  const auto [rest, threadX] =
      loops.split(loops.merge({transposes_ ? run.column : nullptr, vectors}), threadsX);
  const auto [unroll, threadY] = loops.split(rest, threadsY);
  std::vector<Reference::Axis> order = run.outer;
  order.insert(order.end(),
               {{threadY, Parallel::ThreadY}, {threadX, Parallel::ThreadX}, {unroll}, {element}});
  loops.order(order);
  loops.applyTo(movers_);
  loops.mark(movers_, unroll, Parallel::Unroll);
  loops.mark(movers_, element, Parallel::Vectorize);

  Domain layout;
  for (const Reference::Axis& axis : run.outer) layout.push_back(axis.id);
  appendAll(layout,
            transposes_ ? Domain{run.column, vectors, element} : Domain{run.row, run.column});
  const IdGraph exact = buildGraph(builder_.fusion(), Mapping::Exact);
  for (Tensor* tile : tiles_) {
    Domain allocation = idsLike(*tile, layout, exact);
    if (transposes_) {  // so that the vectors of a row lie in different banks
      const auto column = allocation.end() - 3;
      std::ranges::copy(
          tile->derive({.kind = TransformKind::Swizzle, .factor = vector_}, {column[0], column[1]}),
          column);
    }
    std::erase(allocation, nullptr);
    tile->setAllocationDomain(allocation);
  }
}

}  // namespace fuser
