"""`as_strided` and its scatter as reshapes and slices, which kernels can look through.

Functionalization leaves them behind, as it does for global pooling in channels-last order.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.graph.buffers import strides_are_seen
from torch_fuser._fx.graph.fusibility import is_fusible, refusal
from torch_fuser._fx.graph.nodes import argument, aten, axis_order, base_of, is_dense, numel, value
from torch_fuser._fx.graph.rewrite import Rewriter, inverse

# The base's memory as a grid, a window of that, and the view's axes in the order of the grid's.
Window = tuple[list[int], list[tuple[int, int]], list[int]]


def _find_window(elements: int, sizes: list[int], strides: list[int], offset: int) -> Window | None:
    order = sorted(range(len(sizes)), key=lambda axis: -strides[axis] * (sizes[axis] > 1))
    axes = [(sizes[axis], strides[axis]) for axis in order if sizes[axis] > 1]
    grid, spans, outer = [], [], elements
    for size, stride in [*axes, (1, 1)]:
        if stride == 0 or outer % stride:
            return None
        start, offset = divmod(offset, stride)
        if not 0 <= start <= outer // stride - size:
            return None
        grid.append(outer // stride)
        spans.append((start, start + size))
        outer = stride
    return grid, spans, order


def _as_grid(base: Tensor, grid: list[int]) -> Tensor:
    return base.permute(axis_order(base)).reshape(grid)


def _view(base: Tensor, window: Window, sizes: list[int]) -> Tensor:
    grid, spans, order = window
    part = _as_grid(base, grid)[tuple(slice(*span) for span in spans)]
    return part.reshape([sizes[axis] for axis in order]).permute(inverse(order))


def _scatter(base: Tensor, window: Window, source: Tensor) -> Tensor:
    grid, spans, order = window
    wholes = [_as_grid(base, grid)]
    for axis, (start, end) in enumerate(spans):
        wholes.append(wholes[-1].narrow(axis, start, end - start))
    result = source.permute(order).reshape(wholes.pop().shape)
    for axis, span in reversed(list(enumerate(spans))):
        result = torch.slice_scatter(wholes.pop(), result, axis, *span)
    memory = axis_order(base)
    return result.reshape([base.shape[axis] for axis in memory]).permute(inverse(memory))


def _window_of(node: Node) -> Window | None:
    base = value(node.args[0])
    sizes, strides, offset = (argument(node, name) for name in ("size", "stride", "storage_offset"))
    numbers = [*base.shape, *base.stride(), base.storage_offset(), *sizes, *strides, offset or 0]
    if any(type(number) is not int for number in numbers) or not is_dense(base) or 0 in sizes:
        return None
    offset = 0 if offset is None else offset - base.storage_offset()
    return _find_window(numel(base), sizes, strides, offset)


def rewrite_strided(rewriter: Rewriter) -> None:
    options = rewriter.options
    for node in rewriter.graph.nodes:
        is_view = node.target is aten.as_strided.default
        if not (is_view or node.target is aten.as_strided_scatter.default) or refusal(
            node, options
        ):
            continue
        base: Any = node.args[0]
        # A view of what is in memory anyway costs nothing, and the caller may rely on the aliasing.
        is_stored = not is_fusible(base_of(base), options)
        if is_stored or (is_view and strides_are_seen(node)):
            continue
        if window := _window_of(node):
            function: Any = _view if is_view else _scatter
            rewriter.replace(node, rewriter.call(node, function, base, window, node.args[1]))
