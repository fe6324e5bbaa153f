#include "ir/fusion.h"

#include <numeric>

#include "ir/indices.h"
#include "ir/ops.h"
#include "support/containers.h"
#include "support/error.h"

namespace fuser {
namespace {

// The layout whose address function is `address`, if that is linear in `indices`.
std::optional<Layout> linearLayout(int buffer, const Expr& address, const Indices& indices) {
  const Indices zeros(indices.size(), 0);
  Layout layout{.buffer = buffer, .offset = substitute(address, indices, zeros)};
  for (int i = 0; i < count(indices); ++i) {
    Indices unit = zeros;
    unit[i] = 1;
    layout.strides.push_back(substitute(address, indices, unit) - layout.offset);
  }
  return addressOf(layout, indices) == address ? std::optional(layout) : std::nullopt;
}

}  // namespace

Expr Buffer::span() const {
  Expr last = 0;
  for (int i = 0; i < count(sizes); ++i) {
    if (sizes[i] == 0) return 0;
    last = last + (sizes[i] - 1) * strides[i];
  }
  return last + 1;
}

Tensor* Fusion::make(Type type, Op op, std::vector<Tensor*> operands, const Shape& shape) {
  Tensor& tensor = tensors_.emplace_back(*this, tensorCount());
  tensor.type = type;
  tensor.op = std::move(op);
  tensor.operands = std::move(operands);
  tensor.statement = statement;
  for (const Expr& size : shape) {
    const Expr extent = sizes.extent(size);
    FUSER_CHECK(extent.range().high >= 0, "a tensor cannot have the shape [", join(shape), "]");
    tensor.logical.push_back(ids.make(extent, extent == 1 ? IdKind::Broadcast : IdKind::Iteration));
  }
  tensor.root = tensor.loop = tensor.logical;
  return &tensor;
}

Tensor* Fusion::addInput(const Buffer& buffer) {
  Tensor* tensor = make(buffer.type, {.kind = OpKind::Input}, {}, buffer.sizes);
  tensor->memory = Memory::Global;
  tensor->layout = {.buffer = count(buffers), .strides = buffer.strides};
  buffers.push_back(buffer);
  return tensor;
}

void Fusion::addOutput(Tensor* tensor, const std::vector<int>& order) {
  const Shape shape = tensor->shape();
  buffers.push_back({.role = Buffer::Role::Output,
                     .position = outputCount_++,
                     .type = tensor->type,
                     .sizes = shape,
                     .strides = denseStrides(shape, order)});
  if (isEmpty(tensor)) return;
  stores.push_back({tensor, {.buffer = count(buffers) - 1, .strides = buffers.back().strides}});
}

void Fusion::addWrite(Tensor* value, Tensor* destination) {
  if (isEmpty(destination)) return;
  std::vector<const Tensor*> views;
  const Tensor* base = destination;
  for (; isView(base->op.kind); base = base->operands[0]) views.push_back(base);
  FUSER_SUPPORTED(base->op.kind == OpKind::Input, "only an input can be written to");
  std::optional<Layout> layout = base->layout;
  for (auto view = views.rbegin(); layout && view != views.rend(); ++view) {
    layout = layoutOfView(**view, *layout);
  }
  if (!layout) throw Unsupported("strides cannot express the view that is written to");
  for (int i = 0; i < destination->rank(); ++i) {
    FUSER_SUPPORTED(destination->extent(i) == 1 || layout->strides[i] != 0,
                    "elements of the tensor that is written to share memory");
  }
  stores.push_back({expand(cast(value, destination->dtype()), destination->shape()), *layout});
}

std::vector<Tensor*> Fusion::sorted() const {
  std::vector<Tensor*> order;
  std::vector<bool> seen(tensors_.size());
  std::vector<std::pair<Tensor*, size_t>> stack;  // each with its next operand
  const auto enter = [&](Tensor* tensor) {
    if (!seen[tensor->number]) stack.emplace_back(tensor, 0);
    seen[tensor->number] = true;
  };
  for (const Store& store : stores) {
    enter(store.tensor);
    while (!stack.empty()) {
      auto& [tensor, next] = stack.back();
      if (next < tensor->operands.size()) {
        enter(tensor->operands[next++]);
      } else {
        order.push_back(tensor);
        stack.pop_back();
      }
    }
  }
  // The order of creation is the user's, and is right unless a pass has rewired something.
  const bool inOrder = std::ranges::all_of(order, [](const Tensor* tensor) {
    return std::ranges::all_of(
        tensor->operands, [&](const Tensor* operand) { return operand->number < tensor->number; });
  });
  if (inOrder) std::ranges::sort(order, {}, &Tensor::number);
  return order;
}

std::vector<std::vector<Tensor*>> consumersOf(const Fusion& fusion) {
  std::vector<std::vector<Tensor*>> consumers(fusion.tensorCount());
  for (Tensor* tensor : fusion.sorted()) {
    for (const Tensor* operand : tensor->operands) {
      std::vector<Tensor*>& list = consumers[operand->number];
      if (list.empty() || list.back() != tensor) list.push_back(tensor);
    }
  }
  return consumers;
}

void replaceUses(Fusion& fusion, const std::unordered_map<const Tensor*, Tensor*>& replacements) {
  const auto replace = [&](Tensor*& use) {
    for (auto found = replacements.find(use); found != replacements.end();) {
      use = found->second;
      found = replacements.find(use);
    }
  };
  for (Tensor& tensor : fusion.tensors()) std::ranges::for_each(tensor.operands, replace);
  for (Store& store : fusion.stores) replace(store.tensor);
}

Shape denseStrides(const Shape& sizes, const std::vector<int>& order) {
  FUSER_ASSERT(order.empty() || order.size() == sizes.size(), "the order [", join(order),
               "] does not fit the shape [", join(sizes), "]");
  Shape strides(sizes.size());
  Expr stride = 1;
  for (int i = count(sizes) - 1; i >= 0; --i) {
    const int axis = order.empty() ? i : order[i];
    strides[axis] = stride;
    if (sizes[axis] != 0) stride = stride * sizes[axis];
  }
  return strides;
}

std::optional<Layout> layoutOfView(const Tensor& view, const Layout& ofOperand) {
  const Indices indices = indexSymbols(view.shape());
  const Expr address = addressOf(ofOperand, operandElement(view, 0, indices).indices);
  return linearLayout(ofOperand.buffer, address, indices);
}

std::optional<Layout> layoutOfOperand(const Tensor& view, const Layout& ofView) {
  if (!has(view.op.kind, kRearranges)) return std::nullopt;
  const Indices indices = indexSymbols(view.operands[0]->shape());
  return linearLayout(ofView.buffer, addressOf(ofView, viewElement(view, indices)), indices);
}

}  // namespace fuser
