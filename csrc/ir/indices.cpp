#include "ir/indices.h"

#include <unordered_map>

#include "support/containers.h"
#include "support/device.h"
#include "support/error.h"

namespace fuser {
namespace {

Indices convert(const Tensor& tensor, const Domain& from, const Indices& values, const Domain& to) {
  if (from == to) return values;
  std::unordered_map<const Id*, Expr> known;
  for (int i = 0; i < count(from); ++i) known.emplace(from[i], values[i]);
  const auto valuesOf = [&](const Domain& domain) {
    Indices result;
    for (const Id* id : domain) result.push_back(known.at(id));
    return result;
  };
  for (const Step& step : path(tensor.transforms, from, to)) {
    const Indices carried = carry(step, valuesOf(step.from()));
    for (int i = 0; i < count(carried); ++i) known.emplace(step.to()[i], carried[i]);
  }
  return valuesOf(to);
}

}  // namespace

Indices carry(const Step& step, const Indices& from) {
  const Transform& transform = *step.transform;
  const auto inner = [&] { return (from.size() == 2 ? step.from() : step.to())[1]->extent; };
  switch (transform.kind) {
    case TransformKind::Split:
    case TransformKind::Merge:
      if (from.size() == 2) return {from[0] * inner() + from[1]};
      return {from[0] / inner(), from[0] % inner()};
    case TransformKind::Resize:
      if (!step.forward) return {from[0] * transform.step + transform.offset};
      if (transform.step.range().high < 0) return {(transform.offset - from[0]) / -transform.step};
      return {(from[0] - transform.offset) / transform.step};
    case TransformKind::Swizzle:  // both swizzles undo themselves
      return {from[0], bitXor(from[1], from[0] / transform.factor % inner())};
    case TransformKind::Swizzle2D:
      return {from[0], from[1] + from[0] % 2 * (inner() - 1 - from[1] * 2)};
    case TransformKind::Align:
      break;
  }
  const Expr shift = (from[0] * transform.step + transform.offset) % transform.factor;
  return {from[0], step.forward ? from[1] + shift : from[1] - shift};
}

Expr staysInside(const Step& step, const Indices& to) {
  const Transform& transform = *step.transform;
  if (transform.kind == TransformKind::Align) return inRange(to[1], step.to()[1]->extent);
  // A split that does not divide needs its own predicate. With 6 split by 4 inside a merge,
  // index (1, 2) would otherwise land on the first element of the next row.
  if (transform.kind == TransformKind::Split && !step.forward && !transform.divides()) {
    return less(to[0], step.to()[0]->extent);
  }
  return 1;
}

Indices indexSymbols(const Shape& shape) {
  Indices symbols;
  for (const Expr& extent : shape) {
    symbols.push_back(Expr::index("x" + std::to_string(symbols.size()), extent));
  }
  return symbols;
}

Expr addressOf(const Layout& layout, const Indices& indices) {
  Expr address = layout.offset;
  for (int i = 0; i < count(indices); ++i) address = address + indices[i] * layout.strides[i];
  return address;
}

int vectorWidth(const Expr& address, const Expr& element, Type type, int baseAlignment) {
  if (element.isConstant() || type.tuple != Tuple::None) return 1;
  const int bytes = byteSize(type);
  const int64_t elements = element.range().high + 1;
  for (int width = static_cast<int>(alignment(elements, kVectorBytes / bytes)); width > 1;
       width /= 2) {
    if (width * bytes > baseAlignment) continue;
    const Expr within = Expr::index("within", width);
    const Expr start =
        substitute(address, {element}, {Expr::index("vector", elements / width) * width + within}) -
        within;
    if (!dependsOn(start, within) && alignment(start, width) == width) return width;
  }
  return 1;
}

Element operandElement(const Tensor& consumer, int operand, const Indices& logical) {
  return operandElementFromRoot(consumer, operand,
                                convert(consumer, consumer.logical, logical, consumer.root));
}

Element operandElementFromRoot(const Tensor& consumer, int operand, const Indices& root) {
  const Tensor& producer = *consumer.operands[operand];
  Element element;
  for (const int axis : rootAxes(consumer, operand)) {
    const bool moves = axis >= 0 && producer.extent(count(element.indices)) != 1;
    element.indices.push_back(moves ? root[axis] : 0);
  }
  const OpKind kind = consumer.op.kind;
  if (kind == OpKind::Pad || kind == OpKind::Cat) {
    const int axis = consumer.op.position;
    Expr index = root[axis];
    for (int i = 0; i < operand; ++i) index = index - consumer.operands[i]->extent(axis);
    element.exists = inRange(index, producer.extent(axis));
    if (producer.extent(axis) != 1) element.indices[axis] = index;
  }
  return element;
}

Indices viewElement(const Tensor& view, const Indices& ofOperand) {
  FUSER_ASSERT(has(view.op.kind, kRearranges), view.name(), " drops or repeats elements");
  Indices root(view.root.size(), 0);
  const std::vector<int> axes = rootAxes(view, 0);
  for (int i = 0; i < count(axes); ++i) {
    if (axes[i] >= 0) root[axes[i]] = ofOperand[i];
  }
  return convert(view, view.root, root, view.logical);
}

}  // namespace fuser
