#include "program/eager_layout.h"

#include <algorithm>

#include "ir/fusion.h"
#include "program/term.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

enum class Place : uint8_t { Inside, Outside, Unknown };

// Where axis `a` lies in memory, seen from axis `b`.
Place compareAxes(Sizes& sizes, const Shape& shape, const std::vector<Shape>& strides, int a,
                  int b) {
  for (const Shape& own : strides) {
    if (own[a] == 0 || own[b] == 0) continue;
    if (sizes.isLess(own[a], own[b])) return Place::Inside;
    if (sizes.isLess(own[b], own[a]) || sizes.isLess(shape[b], shape[a])) return Place::Outside;
  }
  return Place::Unknown;
}

std::vector<int> channelsLast(int rank) {
  std::vector<int> order = axisRange(0, rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

}  // namespace

std::vector<int> pointwiseOrder(Sizes& sizes, const Shape& shape,
                                const std::vector<Strided>& operands) {
  const int rank = count(shape);
  std::vector<Shape> strides;  // 0 where an operand is broadcast
  for (const Strided& operand : operands) {
    const int missing = rank - count(operand.shape);
    if (missing < 0) continue;
    Shape& own = strides.emplace_back(rank, 0);
    for (int axis = missing; axis < rank; ++axis) {
      const bool isBroadcast = operand.shape[axis - missing] == 1 && shape[axis] != 1;
      if (!isBroadcast) own[axis] = operand.strides[axis - missing];
    }
  }
  // An insertion sort from the innermost axis, which steps over pairs that no operand orders.
  std::vector<int> order = axisRange(0, rank);
  for (int start = rank - 2; start >= 0; --start) {
    int moving = start;
    for (int inner = start + 1; inner < rank; ++inner) {
      const Place place = compareAxes(sizes, shape, strides, order[inner], order[moving]);
      if (place == Place::Inside) break;
      if (place == Place::Unknown) continue;
      std::swap(order[inner], order[moving]);
      moving = inner;
    }
  }
  return order;
}

std::vector<int> formatOrder(const std::string& format, int rank) {
  if (format == "contiguous_format") return axisRange(0, rank);
  FUSER_SUPPORTED(
      (format == "channels_last" && rank == 4) || (format == "channels_last_3d" && rank == 5),
      "a tensor of ", rank, " axes cannot have the memory format ", format);
  return channelsLast(rank);
}

std::vector<int> suggestedOrder(Sizes& sizes, const Strided& tensor) {
  const int rank = count(tensor.shape);
  if ((rank != 4 && rank != 5) || tensor.strides[1] == 0 || contains(tensor.shape, Expr(0))) {
    return axisRange(0, rank);
  }
  const std::vector<int> order = channelsLast(rank);
  Expr least = tensor.strides[1];
  for (int i = rank - 1; i >= 0; --i) {
    const int axis = order[i];
    // With one channel and one pixel nothing tells the formats apart.
    const bool ambiguous = axis == 0 && sizes.isEqual(least, tensor.strides[1]);
    if (ambiguous || sizes.isLess(tensor.strides[axis], least)) return axisRange(0, rank);
    least = tensor.strides[axis] * tensor.shape[axis];
  }
  return order;
}

bool isDense(Sizes& sizes, const Strided& tensor, const std::vector<int>& order) {
  if (contains(tensor.shape, Expr(0))) return true;
  const Shape dense = denseStrides(tensor.shape, order);
  return std::ranges::all_of(order, [&](int axis) {
    return tensor.shape[axis] == 1 || sizes.isEqual(tensor.strides[axis], dense[axis]);
  });
}

// Axes that step through memory as one form a run. The new axes must divide the runs among them.
std::optional<Shape> reshapedStrides(Sizes& sizes, const Strided& tensor, const Shape& shape) {
  if (tensor.shape.empty() || contains(shape, Expr(0))) return denseStrides(shape);
  Shape strides(shape.size());
  int next = count(shape) - 1;
  Expr step = tensor.strides.back();
  Expr run = 1;
  for (int axis = count(tensor.shape) - 1; axis >= 0; --axis) {
    run = run * tensor.shape[axis];
    if (axis > 0 &&
        (tensor.shape[axis - 1] == 1 || sizes.isEqual(tensor.strides[axis - 1], run * step))) {
      continue;
    }
    Expr taken = 1;
    for (; next >= 0 && (shape[next] == 1 || sizes.isLess(taken, run)); --next) {
      strides[next] = taken * step;
      taken = taken * shape[next];
    }
    if (!sizes.isEqual(taken, run)) return std::nullopt;
    if (axis > 0) step = tensor.strides[axis - 1];
    run = 1;
  }
  return strides;
}

}  // namespace fuser
