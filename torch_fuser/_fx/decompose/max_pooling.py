"""Max pooling over small windows as pointwise ops, which fuse with the norm before it.

Forward saves each maximum's place in its window, in one byte where eager's index takes eight. In
backward each pixel asks the few windows that cover it, so nothing is scattered.
"""

import functools
import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from torch_fuser._fx.decompose.windows import Axis, add_all, axes_of, setting
from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import argument, aten, numel, value
from torch_fuser._fx.graph.rewrite import Rewriter, downcast, upcast

_FORWARD = aten.max_pool2d_with_indices.default
_BACKWARD = aten.max_pool2d_with_indices_backward.default
_LONGEST_SIDE = 3
_NOWHERE = 100  # added to a place past the end of a row, it gives one that no window has


def _pool(x: Tensor, axes: list[tuple[int, ...]]) -> tuple[Tensor, Tensor]:
    """As in eager, the first of equal maxima wins, and the last NaN."""
    rows, columns = (Axis(*axis) for axis in axes)
    padded = F.pad(x, (*columns.margins(), *rows.margins()), value=-math.inf)
    parts = [
        padded[..., rows.at(row), columns.at(column)]
        for row, column in itertools.product(range(rows.side), range(columns.side))
    ]
    largest = functools.reduce(torch.maximum, parts)
    result, places = largest, torch.zeros_like(largest, dtype=torch.int32)
    for place, part in reversed(list(enumerate(parts))):
        wins = part == largest
        result, places = part.where(wins, result), places.masked_fill(wins, place)
    for place, part in enumerate(parts):
        places = places.masked_fill(part.isnan(), place)
    first = rows.first_places(x.device)[:, None] * columns.side + columns.first_places(x.device)
    return result, places.where(largest != -math.inf, first.int()).to(torch.uint8)


def _pool_backward(grad: Tensor, places: Tensor, axes: list[tuple[int, ...]]) -> Tensor:
    rows, columns = (Axis(*axis) for axis in axes)

    def repeated(windows: Tensor) -> Tensor:
        return windows.repeat_interleave(rows.stride, -2).repeat_interleave(columns.stride, -1)

    def covers(axis: Axis) -> list[tuple[tuple[int, int], Tensor]]:
        return [(pads, at + at // axis.side * _NOWHERE) for pads, at in axis.covers(grad.device)]

    grads, places, shares = repeated(upcast(grad)), repeated(places), []
    for (row_margins, row), (column_margins, column) in itertools.product(
        covers(rows), covers(columns)
    ):
        margins, own = (*column_margins, *row_margins), (row[:, None] * columns.side + column).int()
        shares.append(F.pad(grads, margins).where(F.pad(places, margins) == own, 0))
    return downcast(add_all(shares), grad.dtype)


def _axes(node: Node) -> list[tuple[int, ...]] | None:
    """Of either op, if its windows are small and its sizes constant."""
    small = value(node)[0] if node.target is _FORWARD else value(node.args[0])
    axes = axes_of(node, value(argument(node, "self")).shape[-2:], small.shape[-2:])
    fits = max(setting(node, "kernel_size", 2)) <= _LONGEST_SIDE
    return axes if fits and setting(node, "dilation", 2) == [1, 1] else None


def rewrite_max_pooling(rewriter: Rewriter) -> None:
    for node in rewriter.graph.find_nodes(op="call_function", target=_FORWARD):
        x, axes = value(node.args[0]), _axes(node)
        if refusal(node, rewriter.options) or not (axes and numel(x) and x.is_floating_point()):
            continue
        indices = [user for user in node.users if user.args[1] == 1]
        backwards = [user for each in indices for user in each.users]
        if any(user.target is not _BACKWARD or _axes(user) != axes for user in backwards):
            continue  # the user wants the indices
        result, places = rewriter.call(node, _pool, node.args[0], axes)
        # The partitioner would take it for as cheap to compute again as any pointwise op.
        places.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        for user in backwards:
            rewriter.replace(user, rewriter.call(user, _pool_backward, user.args[0], places, axes))
        for each in indices:
            rewriter.graph.erase_node(each)
        rewriter.replace(node, [result, None])
