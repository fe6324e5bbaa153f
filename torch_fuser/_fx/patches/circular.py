"""Circular padding as one load for each element.

Left to itself, PyTorch traces it as writes to slices of an empty tensor. A kernel then has a masked
load for each way in which those overlap: sixteen for an image.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fuser._fx.graph.nodes import aten
from torch_fuser._fx.graph.rewrite import downcast, upcast


def _margins(widths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each padded axis, from the end, with its widths before and after."""
    return [(-1 - step, *pair) for step, pair in enumerate(zip(widths[::2], widths[1::2]))]


class _CircularPadding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, widths: Sequence[int]) -> Tensor:
        ctx.widths = widths
        for axis, before, after in _margins(widths):
            size = x.shape[axis]
            positions = torch.arange(
                size - before, 2 * size + after, dtype=torch.int32, device=x.device
            )
            x = x.index_select(axis, positions % size)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        result = upcast(grad)
        for axis, before, after in _margins(ctx.widths):
            size, inner = result.shape[axis] - before - after, [0, 0] * (-1 - axis)
            first, result, last = result.split([before, size, after], axis)
            for margin, around in ((first, [size - before, 0]), (last, [0, size - after])):
                result = result + aten.constant_pad_nd(margin, inner + around)
        return downcast(result, grad.dtype), None


def pad_circular(x: Tensor, widths: Sequence[int]) -> Tensor:
    fits = len(widths) % 2 == 0 and x.dim() - len(widths) // 2 in (1, 2)
    if (
        fits
        and widths
        and all(
            type(width) is int and 0 <= width <= x.shape[axis] and 0 < x.shape[axis] < 2**29
            for axis, *pair in _margins(widths)
            for width in pair
        )
    ):
        return _CircularPadding.apply(x, widths)
    return aten._pad_circular.default._op_dk(
        torch._C.DispatchKey.CompositeImplicitAutograd, x, widths
    )
