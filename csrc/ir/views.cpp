// The factories of ops.h that only move elements.
#include <numeric>

#include "ir/ops.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

void requireAxis(const char* action, const Tensor* tensor, int axis) {
  FUSER_CHECK(axis >= 0 && axis < tensor->rank(), action, "(", tensor->name(), ", axis ", axis,
              "): ", tensor->name(), " has ", tensor->rank(), " axes");
}

Tensor* view(OpKind kind, Tensor* tensor, const Shape& shape, std::vector<int> axes = {}) {
  return tensor->fusion.make(tensor->type, {.kind = kind, .axes = std::move(axes)}, {tensor},
                             shape);
}

Tensor* resize(Op op, Tensor* tensor, const Expr& length, const Expr& offset, int64_t step) {
  const int axis = op.position;
  Tensor* result = tensor->fusion.make(tensor->type, std::move(op), {tensor}, tensor->shape());
  const TransformSpec spec{
      .kind = TransformKind::Resize, .factor = length, .offset = offset, .step = step};
  result->logical[axis] = result->derive(spec, {result->root[axis]})[0];
  result->loop = result->logical;
  return result;
}

Shape withExtent(Shape shape, int axis, const Expr& extent) {
  shape[axis] = extent;
  return shape;
}

// Turns the run of axes `from` into axes with the extents `to`, which have the same product.
Domain regroup(Tensor& tensor, const Domain& from, const Shape& to) {
  Id* rest = from[0];
  for (int i = 1; i < count(from); ++i) {
    rest = tensor.derive({.kind = TransformKind::Merge}, {rest, from[i]})[0];
  }
  Domain axes;
  for (int i = 0; i + 1 < count(to); ++i) {
    TransformSpec split{.kind = TransformKind::Split, .factor = to[i], .factorIsOuter = true};
    const Expr inner = product(Shape(to.begin() + i + 1, to.end()));
    if (inner != ceilDiv(rest->extent, to[i])) split.rest = inner;
    const Domain parts = tensor.derive(split, {rest});
    axes.push_back(parts[0]);
    rest = parts[1];
  }
  axes.push_back(rest);
  return axes;
}

}  // namespace

Tensor* copy(Tensor* tensor) { return view(OpKind::Copy, tensor, tensor->shape()); }

Tensor* permute(Tensor* tensor, const std::vector<int>& order) {
  std::vector<int> identity(tensor->rank());
  std::iota(identity.begin(), identity.end(), 0);
  FUSER_CHECK(std::ranges::is_permutation(order, identity), "permute(", tensor->name(), ", [",
              join(order), "]): name each of its ", tensor->rank(), " axes once");
  if (order == identity) return tensor;
  Shape shape;
  std::vector<int> axes(order.size());
  for (const int axis : order) {
    axes[axis] = count(shape);
    shape.push_back(tensor->extent(axis));
  }
  return view(OpKind::Permute, tensor, shape, axes);
}

Tensor* unsqueeze(Tensor* tensor, const std::vector<int>& axes) {
  if (axes.empty()) return tensor;
  Shape shape(tensor->rank() + axes.size(), 1);
  std::vector<int> old;
  for (int i = 0; i < count(shape); ++i) {
    if (!contains(axes, i)) old.push_back(i);
  }
  FUSER_CHECK(count(old) == tensor->rank(), "unsqueeze(", tensor->name(), ", [", join(axes),
              "]): these are not distinct axes of a result with ", shape.size());
  for (int i = 0; i < count(old); ++i) shape[old[i]] = tensor->extent(i);
  return view(OpKind::Unsqueeze, tensor, shape, old);
}

Tensor* squeeze(Tensor* tensor, const std::vector<int>& axes) {
  if (axes.empty()) return tensor;
  for (const int axis : axes) {
    requireAxis("squeeze", tensor, axis);
    FUSER_CHECK(tensor->extent(axis) == 1, "squeeze(", tensor->name(), ", axis ", axis,
                "): its extent is ", tensor->extent(axis));
  }
  Shape shape;
  std::vector<int> kept;
  for (int i = 0; i < tensor->rank(); ++i) {
    kept.push_back(contains(axes, i) ? -1 : count(shape));
    if (kept.back() >= 0) shape.push_back(tensor->extent(i));
  }
  return view(OpKind::Squeeze, tensor, shape, kept);
}

Tensor* expand(Tensor* tensor, const Shape& shape) {
  Sizes& sizes = tensor->fusion.sizes;
  FUSER_CHECK(count(shape) >= tensor->rank(), "expand(", tensor->name(), ", [", join(shape),
              "]): it has ", tensor->rank(), " axes");
  std::vector<int> leading(shape.size() - tensor->rank());
  std::iota(leading.begin(), leading.end(), 0);
  tensor = unsqueeze(tensor, leading);
  Shape result = tensor->shape();
  for (int i = 0; i < count(shape); ++i) {
    if (result[i] == 1) result[i] = sizes.extent(shape[i]);
    FUSER_CHECK(sizes.isEqual(result[i], shape[i]), "expand(", tensor->name(), ", axis ", i,
                "): its extent is ", result[i], ", not 1 or ", shape[i]);
  }
  return result == tensor->shape() ? tensor : view(OpKind::Expand, tensor, result);
}

Tensor* reshape(Tensor* tensor, const Shape& shape) {
  Fusion& fusion = tensor->fusion;
  Sizes& sizes = fusion.sizes;
  Shape target;
  for (const Expr& size : shape) target.push_back(sizes.extent(size));
  if (target == tensor->shape()) return tensor;
  FUSER_CHECK(
      std::ranges::none_of(target, [](const Expr& size) { return size.range().high < 0; }) &&
          sizes.isEqual(product(target), product(tensor->shape())),
      "reshape(", tensor->name(), ", [", join(shape), "]): its shape is [", join(tensor->shape()),
      "]");
  if (isEmpty(tensor)) return full(fusion, target, false, tensor->dtype());

  // Axes of extent 1 play no part: the old ones are dropped, and the new ones are added last.
  Shape from;
  std::vector<int> axes;
  for (const Expr& extent : tensor->shape()) {
    axes.push_back(extent == 1 ? -1 : count(from));
    if (extent != 1) from.push_back(extent);
  }
  Shape to = target;
  std::erase(to, Expr(1));
  Tensor* result = view(OpKind::Reshape, tensor, from, axes);

  Domain logical;
  for (auto i = result->root.begin(); i != result->root.end();) {
    Domain run = {*i++};
    Shape extents = {to[logical.size()]};
    for (Expr have = run[0]->extent; !sizes.isEqual(have, product(extents));) {
      if (sizes.isLess(have, product(extents))) {
        run.push_back(*i++);
        have = have * run.back()->extent;
      } else {
        extents.push_back(to[logical.size() + extents.size()]);
      }
    }
    appendAll(logical, regroup(*result, run, extents));
  }
  for (int i = 0; i < count(target); ++i) {
    if (target[i] != 1) continue;
    result->root.push_back(fusion.ids.make(1, IdKind::Broadcast));
    logical.insert(logical.begin() + i, result->root.back());
  }
  result->logical = result->loop = logical;
  return result;
}

Tensor* slice(Tensor* tensor, int axis, const Expr& start, const Expr& length, int64_t step) {
  requireAxis("slice", tensor, axis);
  Sizes& sizes = tensor->fusion.sizes;
  const Expr extent = sizes.extent(length);
  const Expr whole = tensor->extent(axis);
  if (extent == 0) {
    return full(tensor->fusion, withExtent(tensor->shape(), axis, 0), false, tensor->dtype());
  }
  FUSER_CHECK(
      step != 0 && extent.range().high > 0 &&
          sizes.holds(both(inRange(start, whole), inRange(start + (extent - 1) * step, whole))),
      "slice(", tensor->name(), ", axis ", axis, "): ", length, " elements from ", start,
      " in steps of ", step, " do not fit in ", whole);
  if (extent == whole && (step == 1 || whole == 1)) return tensor;
  return resize({.kind = OpKind::Slice, .position = axis}, tensor, extent, start,
                extent == 1 ? 1 : step);
}

Tensor* flip(Tensor* tensor, int axis) {
  requireAxis("flip", tensor, axis);
  return slice(tensor, axis, tensor->extent(axis) - 1, tensor->extent(axis), -1);
}

Tensor* pad(Tensor* tensor, int axis, const Expr& before, const Expr& after, Number value) {
  requireAxis("pad", tensor, axis);
  if (before == 0 && after == 0) return tensor;
  const Expr extent = tensor->fusion.sizes.extent(tensor->extent(axis) + before + after);
  FUSER_CHECK(extent.range().high >= 0, "pad(", tensor->name(), ", axis ", axis, "): ", before,
              " and ", after, " crop more than its ", tensor->extent(axis), " elements");
  if (isEmpty(tensor) || extent == 0) {
    return full(tensor->fusion, withExtent(tensor->shape(), axis, extent), value, tensor->dtype());
  }
  return resize({.kind = OpKind::Pad, .value = value, .position = axis}, tensor, extent, -before,
                1);
}

Tensor* cat(const std::vector<Tensor*>& tensors, int axis) {
  FUSER_CHECK(!tensors.empty(), "cat: there are no tensors");
  Tensor* first = tensors[0];
  Fusion& fusion = first->fusion;
  requireAxis("cat", first, axis);
  std::vector<Tensor*> parts;
  Expr total = 0;
  for (Tensor* tensor : tensors) {
    bool fits = tensor->type == first->type && tensor->rank() == first->rank();
    for (int i = 0; fits && i < first->rank(); ++i) {
      fits = i == axis || fusion.sizes.isEqual(tensor->extent(i), first->extent(i));
    }
    FUSER_CHECK(fits, "cat(axis ", axis, "): ", tensor->name(), " and ", first->name(),
                " differ in type, or in another axis");
    total = total + tensor->extent(axis);
    if (!isEmpty(tensor)) parts.push_back(tensor);
  }
  const Shape shape = withExtent(first->shape(), axis, total);
  if (parts.empty()) return full(fusion, shape, false, first->dtype());
  if (parts.size() == 1) return parts[0];
  return fusion.make(first->type, {.kind = OpKind::Cat, .position = axis}, parts, shape);
}

Tensor* repeat(Tensor* tensor, int axis, const Expr& times, Repeat how) {
  requireAxis("repeat", tensor, axis);
  if (times == 1) return tensor;
  const int copies = how == Repeat::Tile ? axis : axis + 1;
  Tensor* wide = unsqueeze(tensor, {copies});
  wide = expand(wide, withExtent(wide->shape(), copies, times));
  return reshape(wide, withExtent(tensor->shape(), axis, tensor->extent(axis) * times));
}

Tensor* gather(Tensor* source, const Shape& shape, const std::vector<GatherAxis>& axes) {
  Fusion& fusion = source->fusion;
  FUSER_CHECK(count(axes) == source->rank(), "gather: ", source->name(), " has ", source->rank(),
              " axes, but ", axes.size(), " are addressed");
  Op op{.kind = OpKind::Gather};
  std::vector<Tensor*> operands = {source};
  for (int i = 0; i < count(axes); ++i) {
    const auto [index, axis] = axes[i];
    op.axes.push_back(index != nullptr ? -1 : axis);
    if (index != nullptr) {
      FUSER_CHECK(index->type == DType::Int64, "gather: ", index->name(), " is not int64");
      operands.push_back(expand(index, shape));
    } else {
      FUSER_CHECK(axis >= 0 && axis < count(shape), "gather: the result has no axis ", axis);
      if (source->extent(i) != 1) operands[0] = slice(operands[0], i, 0, shape[axis]);
    }
  }
  Tensor* result = fusion.make(source->type, std::move(op), std::move(operands), shape);
  FUSER_SUPPORTED(isEmpty(result) || !isEmpty(source), "a gather from an empty tensor");
  return result;
}

Tensor* scatter(Tensor* base, Tensor* source, const std::vector<GatherAxis>& axes, StoreMode mode) {
  Fusion& fusion = base->fusion;
  FUSER_CHECK(count(axes) == base->rank(), "scatter: ", base->name(), " has ", base->rank(),
              " axes, but ", axes.size(), " are addressed");
  FUSER_CHECK(source->type == base->type && canStore(mode, base->type), "scatter: it cannot ",
              info(mode).name, " ", toString(base->type), " with ", toString(source->type));
  if (isEmpty(source)) return base;
  FUSER_SUPPORTED(!isEmpty(base), "a scatter to an empty tensor");
  const Shape shape = source->shape();
  std::vector<Tensor*> operands = {source};
  for (const GatherAxis& each : axes) {
    const auto ownIndex = [&](const std::vector<Expr>& at) { return at.at(each.axis); };
    operands.push_back(each.index ? expand(each.index, shape) : iota(fusion, shape, ownIndex));
  }
  Tensor* write = fusion.make(base->type, {.kind = OpKind::Write, .mode = mode}, operands, shape);
  return fusion.make(base->type, {.kind = OpKind::Scatter}, {base, write}, base->shape());
}

}  // namespace fuser
