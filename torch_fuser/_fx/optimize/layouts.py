"""Keeps images channels-last from one convolution to the next.

Tensor cores want that order, so around a convolution of row-major tensors cuDNN transposes every
operand and the result. Nobody sees the strides of a value inside a graph, and a fused kernel can
store any. The graph's results, and the operands of other library calls, keep eager's strides.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch_fuser._fx.graph.buffers import has_effects
from torch_fuser._fx.graph.fusibility import is_fusible, refusal
from torch_fuser._fx.graph.nodes import (
    HALF_DTYPES,
    RESHAPES,
    aten,
    axis_order,
    base_of,
    has_order,
    hint,
    is_dense,
    is_size_query,
    is_tensor,
    is_view,
    tensors_of,
    value,
)
from torch_fuser._fx.graph.rewrite import Rewriter, copy_in_order
from torch_fuser._library import native

_ROW_MAJOR, _CHANNELS_LAST = [0, 1, 2, 3], [0, 2, 3, 1]
# For each op, how many images come before the weight.
_CONVOLUTIONS: dict[Any, int] = {aten.convolution.default: 1, aten.convolution_backward.default: 2}
_POOLS = (aten.max_pool2d_with_indices.default, aten.max_pool2d_with_indices_backward.default)
CHANNELS_LAST_OPS = (*_CONVOLUTIONS, *_POOLS)
_VIEWS_THAT_KEEP_AXES = (
    *(aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default, aten.expand.default),
    operator.getitem,
)


def _has_four_axes(node: Node) -> bool:
    return any(tensor.dim() == 4 for tensor in tensors_of(node))


def _lies_in(tensor: Tensor, order: list[int]) -> bool:
    """With one channel or one pixel a tensor has both orders, and so it counts as neither."""
    orders = [each for each in (_ROW_MAJOR, _CHANNELS_LAST) if has_order(tensor, each)]
    return orders == [order]


def _channels_last(image: Tensor) -> Tensor:
    return image.clone(memory_format=torch.channels_last)


def _strides(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return [_strides(item) for item in result]
    return [hint(step) for step in result.stride()] if isinstance(result, Tensor) else None


def _operands(convolution: Node) -> tuple[list[Any], Any]:
    """Its images, the last of which is forward's input, and its weight."""
    count = _CONVOLUTIONS[convolution.target]
    return list(convolution.args[:count]), convolution.args[count]


def _choose_convolutions(rewriter: Rewriter) -> list[Node]:
    """Those that are channels-last already, and the 16-bit ones if converting them pays.

    In float32 the other order could pick a kernel with TF32 where eager's has none.
    """
    options = rewriter.options
    candidates = [
        node
        for node in rewriter.graph.nodes
        if node.target in _CONVOLUTIONS
        and value(node.args[0]).dim() == 4
        and not refusal(node, options)
    ]
    halves = [node for node in candidates if value(node.args[0]).dtype in HALF_DTYPES]
    # A lone one, or a stem with its three channels, has no neighbour to hand a result to.
    gaining = [
        node
        for node in halves
        if node.target is aten.convolution.default
        and _lies_in(value(node), _ROW_MAJOR)
        and hint(value(node.args[0]).shape[1]) % 8 == 0
    ]
    converted = set(halves if len(gaining) >= 2 and not options.eager_rounding else ())

    def is_channels_last(node: Node) -> bool:
        images, weight = _operands(node)
        return any(_lies_in(value(each), _CHANNELS_LAST) for each in (images[-1], weight))

    return [node for node in candidates if node in converted or is_channels_last(node)]


class _Converter:
    def __init__(self, rewriter: Rewriter, convolutions: list[Node]) -> None:
        self._rewriter, self._convolutions = rewriter, set(convolutions)
        self._images = self._find_images(convolutions)
        self._eagers: dict[Node, Any] = {}  # for a node whose strides changed, its result before
        self._restored: dict[Node, Node] = {}

    def run(self) -> None:
        for node in list(self._rewriter.graph.nodes):
            if node in self._convolutions:
                self._convert_operands(node)
                self._evaluate(node)
            elif any(source in self._eagers for source in node.all_input_nodes):
                self._follow(node)
            if node in self._images and is_tensor(node) and self._is_computed(node):
                self._convert(node)

    def _is_computed(self, node: Node) -> bool:
        return not is_view(node) and is_fusible(node, self._rewriter.options)

    def _takes_any_strides(self, node: Node) -> bool:
        if node.target is operator.getitem or is_size_query(node):
            return node.target is not aten.sym_stride.int
        if node.target not in _POOLS and not is_fusible(node, self._rewriter.options):
            return False
        return not has_effects(node) and (is_view(node) or all(map(is_dense, tensors_of(node))))

    def _find_images(self, convolutions: list[Node]) -> set[Node]:
        """All that ops which keep the meaning of the axes connect with the convolutions."""
        neighbours: dict[Node, list[Node]] = defaultdict(list)
        for node in filter(_has_four_axes, self._rewriter.graph.nodes):
            keeps_axes = not is_view(node) or node.target in _VIEWS_THAT_KEEP_AXES
            is_weight = node.target is operator.getitem and node.args[1] == 1
            if is_weight and node.args[0] in self._convolutions:
                continue  # its gradient, that is
            if keeps_axes and self._takes_any_strides(node):
                for source in filter(_has_four_axes, node.all_input_nodes):
                    neighbours[node].append(source)
                    neighbours[source].append(node)
        pending = [image for node in convolutions for image in (node, *_operands(node)[0])]
        images: set[Node] = set()
        while pending:
            if (node := pending.pop()) not in images:
                images.add(node)
                pending += neighbours[node]
        return images

    def _evaluate(self, node: Node) -> None:
        result = self._rewriter.evaluate(node)
        if _strides(result) != _strides(value(node)):
            self._eagers.setdefault(node, value(node))
            node.meta["val"] = result

    def _follow(self, node: Node) -> None:
        """Brings a node up to date with the new strides of its operands."""
        if self._takes_any_strides(node) and self._is_still_possible(node):
            self._evaluate(node)
        else:
            for source in node.all_input_nodes:
                node.replace_input_with(source, self._restore(source))

    def _is_still_possible(self, node: Node) -> bool:
        if node.target not in RESHAPES:
            return True
        reshaped = self._rewriter.evaluate(node, aten.reshape.default)
        return reshaped.untyped_storage() is value(node.args[0]).untyped_storage()

    def _restore(self, node: Node) -> Node:
        """The same values with eager's strides. A view stays a view, of its restored base."""
        if node in self._eagers and node not in self._restored:
            if is_view(node):
                sources = {source: self._restore(source) for source in node.all_input_nodes}
                with node.graph.inserting_after(node):
                    restored = node.graph.node_copy(node, sources.__getitem__)
                restored.meta["val"] = self._eagers[node]
            else:
                order = axis_order(self._eagers[node])
                restored = self._rewriter.call_after(node, copy_in_order, node, order)
            self._restored[node] = restored
        return self._restored.get(node, node)

    def _convert(self, node: Node) -> None:
        if has_order(value(node), _CHANNELS_LAST) or not is_dense(value(node)):
            return
        if node.target is aten.clone.default:  # group norm asks for one, and so does contiguous()
            node.kwargs = {"memory_format": torch.channels_last}
            self._evaluate(node)
            return
        users = set(node.users)
        converted = self._rewriter.call_after(node, _channels_last, node)
        node.replace_all_uses_with(converted, users.__contains__)
        self._eagers[converted] = self._eagers.get(node, value(node))
        if node not in self._eagers:
            self._restored[converted] = node

    def _convert_operands(self, convolution: Node) -> None:
        """A weight that is in memory already is PyTorch's to copy, so that forward saves none."""
        images, weight = _operands(convolution)
        for operand in (*images, *[weight] * self._is_computed(base_of(weight))):
            if not has_order(value(operand), _CHANNELS_LAST):
                converted = self._rewriter.call_after(operand, _channels_last, operand)
                convolution.replace_input_with(operand, converted)


def keep_channels_last(rewriter: Rewriter) -> None:
    is_enabled = native.optimization_enabled("channels_last")
    convolutions = _choose_convolutions(rewriter) if is_enabled else []
    # The strides of such sizes cannot be compared.
    if convolutions and not any(
        has_free_unbacked_symbols(tensor)
        for node in rewriter.graph.nodes
        for tensor in tensors_of(node)
    ):
        _Converter(rewriter, convolutions).run()
