#include "scheduler/tools/traffic.h"

#include "support/containers.h"

namespace fuser {
namespace {

// An H100 issues about ten instructions for each byte that it moves; a kernel gets seven of them.
constexpr double kInstructionsPerByte = 7;
// Memory is busy once this much has been asked for, for each thread that the GPU could hold.
constexpr double kBytesInFlightPerThread = 8;
constexpr double kMostBandwidthShares = 3;
constexpr double kLineBytes = 128;
constexpr double kSectorBytes = 32;
// In vectors. In a shorter row, nearly every warp would have a ragged end.
constexpr int64_t kShortestAlignedRow = 64;

double instructions(const FlatValue& value) {
  constexpr int kForScanField = 4;
  constexpr int kForSortWord = 40;
  if (value.op.kind == OpKind::Scan) return kForScanField * info(value.type.tuple).fields;
  if (value.op.kind == OpKind::Sort) return kForSortWord * byteSize(value.type) / 4.0;
  return value.op.kind == OpKind::Math ? info(value.op.math).cost : 1;
}

double instructions(const FlatFusion& flat) {
  const AxisSet innermost = flat.axes.empty() ? 0 : only(count(flat.axes) - 1);
  const AxisSet reduced = flat.reducedAxes();
  double perElement = 0;
  for (const FlatValue& value : flat.values) {
    if (value.axes == 0 && value.reduced == 0) continue;
    const AxisSet axes = value.axes | value.reduced;
    // A thread has several elements along those axes, and computes this once for all of them.
    const bool shared = (axes & innermost) == 0 || (reduced != 0 && (axes & reduced) == 0);
    perElement += instructions(value) / (shared ? 8.0 : 1);
  }
  return perElement * static_cast<double>(flat.estimate(flat.allAxes()));
}

bool onlyRepeatsReductions(const FlatFusion& flat) {
  const auto repeats = [&](const FlatValue& value) { return isRepeatedReduction(flat, value); };
  const auto isWhole = [&](const FlatValue& value) {
    return value.reduced != 0 && !repeats(value);
  };
  return std::ranges::any_of(flat.values, repeats) && std::ranges::none_of(flat.values, isWhole);
}

}  // namespace

bool isRepeatedReduction(const FlatFusion& flat, const FlatValue& value) {
  return value.reduced != 0 && (value.axes | value.reduced) != flat.allAxes();
}

bool movesWholeRows(const FlatFusion& flat, int vector) {
  return vector > 1 && exactQuotient(flat.extent(count(flat.axes) - 1), vector) &&
         std::ranges::any_of(accessesOf(flat), &Access::isIndirect);
}

Traffic::Traffic(const FlatFusion& flat)
    : flat_(flat), accesses_(accessesOf(flat)), moved_(bytesMoved(flat, Precision::Estimate)) {
  for (const Access& access : accesses_)
    mostElements_ = std::max(mostElements_, access.bytes / elementBytes(access));
}

int Traffic::elementBytes(const Access& access) const {
  return byteSize(flat_.source->buffers[access.buffer].type);
}

bool Traffic::isHeavy(const Access& access) const {
  return (access.axes == flat_.allAxes() && !access.isSparse) ||
         access.bytes / elementBytes(access) * 4 >= mostElements_;
}

int Traffic::unitAxis(const Access& access) const {
  const std::vector<int> axes = members(access.axes);
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    const Expr stride = flat_.stride(access.address, *axis);
    if (stride == 1 || stride == -1) return *axis;
  }
  return -1;
}

bool Traffic::isScattered(const Access& access) const {
  const int axis = isHeavy(access) ? unitAxis(access) : -1;
  const int innermost = count(flat_.axes) - 1;
  return axis >= 0 && axis != innermost && (access.axes & only(innermost)) != 0;
}

int Traffic::fullVector() const {
  int widest = 2;  // sixteen one-byte elements a thread would take too many registers
  for (const Access& access : accesses_) {
    if (isHeavy(access)) widest = std::max(widest, elementBytes(access));
  }
  return static_cast<int>(powerOfTwoAtMost(std::max(kVectorBytes / widest, 1)));
}

int Traffic::vectorElements(AxisSet axes) const {
  if (axes == 0) return 1;
  const std::vector<int> merged = members(axes);
  const int most =
      static_cast<int>(std::min<int64_t>(fullVector(), powerOfTwoAtMost(flat_.estimate(axes))));
  for (int width = most; width > 1; width /= 2) {
    const Expr element = Expr::index("element", width);
    Expr rest = Expr::index("vectors", ceilDiv(flat_.volume(axes), width)) * width + element;
    Indices at = flat_.axes;
    for (auto axis = merged.rbegin(); axis != merged.rend(); ++axis) {
      at[*axis] = *axis == merged[0] ? rest : rest % flat_.extent(*axis);
      rest = rest / flat_.extent(*axis);
    }
    int64_t balance = 0;
    for (const Access& access : accesses_) {
      // One that is contiguous along another axis is another loop's to vectorize.
      const int axis = unitAxis(access);
      if (!isHeavy(access) || (access.axes & only(merged.back())) == 0 ||
          (axis >= 0 && (axes & only(axis)) == 0)) {
        continue;
      }
      const Buffer& buffer = flat_.source->buffers[access.buffer];
      const Expr address = substitute(access.address, flat_.axes, at);
      const bool whole = access.takesVectors &&
                         vectorWidth(address, element, buffer.type, buffer.alignment) == width;
      // A thread's scalar loads share cache lines; its scalar stores each touch a whole sector.
      balance += whole ? access.bytes : -access.bytes * (access.isStore() ? 4 : 1);
    }
    if (balance >= 0) return width;
  }
  return 1;
}

std::optional<TransformSpec> Traffic::rowAlignment() const {
  const int innermost = count(flat_.axes) - 1;
  const int vector = fullVector();
  if (innermost < 1 || vector == 1 ||
      flat_.estimate(only(innermost)) < kShortestAlignedRow * vector)
    return std::nullopt;
  // Each row shifts its columns by its own amount, so no result may be shared between the rows.
  const auto isShared = [&](AxisSet axes) {
    return (axes & only(innermost)) != 0 && axes != flat_.allAxes();
  };
  std::vector<bool> sumsRows;  // such a value is finished by a second kernel, which has no shifts
  for (const FlatValue& value : flat_.values) {
    if (value.reduced != 0 && isShared(value.axes | value.reduced)) return std::nullopt;
    const bool follows =
        std::ranges::any_of(value.operands, [&](int i) -> bool { return sumsRows[i]; });
    sumsRows.push_back(follows || (value.reduced & ~only(innermost)) != 0);
  }
  for (const FlatStore& store : flat_.stores) {
    if (isShared(store.axes) && !sumsRows[store.value]) return std::nullopt;
  }
  Expr row = 0;
  for (int axis = 0; axis < innermost; ++axis) row = row * flat_.extent(axis) + flat_.axes[axis];
  std::optional<TransformSpec> spec;
  for (const Access& access : accesses_) {
    if (access.axes != flat_.allAxes()) continue;
    const TransformSpec own{
        .kind = TransformKind::Align,
        .factor = vector,
        .offset = substitute(access.address, flat_.axes, Indices(flat_.axes.size(), 0)),
        .step = flat_.stride(access.address, innermost - 1)};
    const bool linear = access.address == row * own.step + flat_.axes[innermost] + own.offset &&
                        !access.isIndirect && flat_.values[access.value].op.symbols.empty();
    if (!linear || (spec && *spec != own) ||
        flat_.source->buffers[access.buffer].alignment < kVectorBytes) {
      return std::nullopt;
    }
    spec = own;
  }
  return spec;
}

// Each run costs about a cache line more.
double Traffic::lostToRuns(int64_t elements) const {
  const int64_t run = elements * kVectorBytes / fullVector();
  return static_cast<double>(bytes()) * std::min(kLineBytes / static_cast<double>(run), 2.0);
}

double Traffic::cost(const Device& device, const Usage& usage) const {
  double moved = static_cast<double>(bytes()) + usage.extraBytes;
  for (const Access& access : accesses_) {
    if (usage.tiled || !isScattered(access)) continue;
    // Loads share sectors through the cache. A store sends one for each element, unless the rows
    // are so short that a warp has several.
    const bool wastesSectors =
        access.isStore() && flat_.estimate(only(count(flat_.axes) - 1)) >= kWarpSize;
    const double times = wastesSectors ? kSectorBytes / elementBytes(access) : 4;
    moved += (times - 1) * static_cast<double>(access.bytes);
  }
  // A gather fetches a row again each time that the cache has lost it.
  for (const Access& access : accesses_) {
    if (!access.isIndirect || access.isStore() || access.bytes <= device.cacheBytes / 2) continue;
    const auto once = static_cast<double>(access.bytes);
    const auto all = static_cast<double>(flat_.estimate(access.axes) * elementBytes(access));
    moved += (all - once) * (1 - static_cast<double>(device.cacheBytes) / 2 / once);
  }
  // Columns that several blocks each sum again come from the cache, at four times the speed.
  const AxisSet innermost = flat_.axes.empty() ? 0 : only(count(flat_.axes) - 1);
  for (const FlatValue& value : flat_.values) {
    if (isRepeatedReduction(flat_, value) && (value.axes & innermost) != 0 &&
        value.reduced == flat_.reducedAxes())
      moved +=
          static_cast<double>(flat_.estimate(flat_.allAxes()) * kVectorBytes) / fullVector() / 4;
  }
  // A small tensor's reduction that every row does again holds up the row's own work.
  if (onlyRepeatsReductions(flat_)) moved += static_cast<double>(bytes()) / 8;
  // With too little on its way, a kernel waits for memory again and again. The first wait is part
  // of every launch.
  const double enough = kBytesInFlightPerThread * static_cast<double>(residentThreads(device));
  const double busy = std::min(usage.inFlight / enough, 1.0);
  const double waiting = (static_cast<double>(readBytes()) + usage.extraBytes) / busy - enough;
  // A multiprocessor can take only so much of the bandwidth, and does only its own arithmetic.
  const double atWork = std::min(usage.blocks / device.multiprocessors, 1.0);
  moved /= std::min(kMostBandwidthShares * atWork, 1.0);
  const double arithmetic = instructions(flat_) / kInstructionsPerByte / std::min(4 * busy, atWork);
  // Arithmetic hides behind memory, but of two equal kernels the one with less is better.
  return launchCost(device) + std::max({moved, waiting, arithmetic}) + arithmetic / 32;
}

int64_t residentThreads(const Device& device) {
  return int64_t{device.multiprocessors} * device.threadsPerMultiprocessor;
}

double arithmeticCost(double instructions) { return instructions / kInstructionsPerByte; }

// About 2 µs on an H100.
double launchCost(const Device& device) {
  return 24.0 * static_cast<double>(residentThreads(device));
}

}  // namespace fuser
