"""Average pooling over windows that overlap or leave gaps, and the backward of `unfold`.

Each is done one axis at a time. In backward a pixel asks the few windows that cover it.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.decompose.windows import Axis, add_all, axes_of, pad_axis
from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import argument, aten, numel, value
from torch_fuser._fx.graph.rewrite import Rewriter, downcast, upcast

_SLIDING = {
    getattr(aten, f"avg_pool{rank}d{direction}").default: rank
    for rank in (2, 3)
    for direction in ("", "_backward")
}
_ADAPTIVE = {
    getattr(aten, f"_adaptive_avg_pool{rank}d{direction}").default: rank
    for rank in (2, 3)
    for direction in ("", "_backward")
}
_MOST_TERMS = 11  # along one axis


def _along(line: Tensor, dim: int) -> Tensor:
    """Here and below, `dim` counts from the end."""
    return line.view(*line.shape, *[1] * (-1 - dim))


def _averaged(sums: Tensor, axes: list[Axis], counts_padding: bool, divisor: int | None) -> Tensor:
    if divisor is not None:
        return sums / divisor
    whole = 1
    for dim, axis in enumerate(axes, -len(axes)):
        slack = axis.padding if counts_padding else 0
        if max(axis.margins()) <= slack:
            whole *= axis.side
            continue
        windows = torch.arange(axis.windows, device=sums.device, dtype=torch.int32)
        starts = windows * axis.stride - axis.padding
        lengths = (starts + axis.side).clamp(max=axis.pixels + slack) - starts.clamp(min=-slack)
        sums = sums * _along(lengths.to(sums.dtype).reciprocal(), dim)
    return sums if whole == 1 else sums * (1 / whole)


def _slide(
    x: Tensor, fields: list[tuple[int, ...]], counts_padding: bool, divisor: int | None
) -> Tensor:
    sums, axes = upcast(x), [Axis(*each) for each in fields]
    for dim, axis in enumerate(axes, -len(axes)):
        padded, places = pad_axis(sums, dim, axis.margins()), map(axis.at, range(axis.side))
        sums = add_all([aten.slice(padded, dim, at.start, at.stop, at.step) for at in places])
    return downcast(_averaged(sums, axes, counts_padding, divisor), x.dtype)


def _slide_backward(
    grad: Tensor, fields: list[tuple[int, ...]], counts_padding: bool, divisor: int | None
) -> Tensor:
    axes = [Axis(*each) for each in fields]
    result = _averaged(upcast(grad), axes, counts_padding, divisor)
    for dim, axis in enumerate(axes, -len(axes)):
        repeated = result.repeat_interleave(axis.stride, dim) if axis.stride > 1 else result
        shares = []
        for back, (margins, places) in enumerate(axis.covers(grad.device)):
            share, covers_all = (
                pad_axis(repeated, dim, margins),
                (back + 1) * axis.stride <= axis.side,
            )
            shares.append(share if covers_all else share.where(_along(places < axis.side, dim), 0))
        result = add_all(shares)
    return downcast(result, grad.dtype)


def _bounds(window: Tensor, pixels: int, windows: int) -> tuple[Tensor, Tensor]:
    return window * pixels // windows, ((window + 1) * pixels + (windows - 1)) // windows


def _adapt(x: Tensor, sizes: list[int]) -> Tensor:
    result, arange = upcast(x), functools.partial(torch.arange, device=x.device, dtype=torch.int32)
    for dim, windows in enumerate(sizes, -len(sizes)):
        pixels = result.shape[dim]
        if windows == pixels:
            continue
        start, end = _bounds(arange(windows)[:, None], pixels, windows)
        longest = (pixels + 2 * windows - math.gcd(pixels, windows) - 1) // windows
        places = start + arange(longest)
        near = result.index_select(dim, places.clamp(max=pixels - 1).flatten())
        near = near.unflatten(dim, places.shape).where(_along(places < end, dim), 0)
        result = near.sum(dim) / _along((end - start).flatten(), dim)
    return downcast(result, x.dtype)


def _adapt_backward(grad: Tensor, sizes: list[int]) -> Tensor:
    """With no more windows than pixels, at most two cover a pixel."""
    result = upcast(grad)
    arange = functools.partial(torch.arange, device=grad.device, dtype=torch.int32)
    for dim, pixels in enumerate(sizes, -len(sizes)):
        windows = result.shape[dim]
        if windows == pixels:
            continue
        start, end = _bounds(arange(windows), pixels, windows)
        shares = result / _along(end - start, dim)
        first, end = _bounds(arange(pixels), windows, pixels)
        second = shares.index_select(dim, end - 1).where(_along(end - 1 > first, dim), 0)
        result = shares.index_select(dim, first) + second
    return downcast(result, grad.dtype)


def _fold(grad: Tensor, length: int, dim: int, step: int) -> Tensor:
    """Windows are cut into pieces of one step, and like pieces lie end to end."""
    pieces = F.pad(upcast(grad), [0, -grad.shape[-1] % step]).movedim(-1, dim).split(step, dim)
    lines = [piece.flatten(dim - 1, dim) for piece in pieces]
    spare = length - lines[0].shape[dim]
    shares = [pad_axis(line, dim, [i * step, spare - i * step]) for i, line in enumerate(lines)]
    return downcast(add_all(shares), grad.dtype)


def _replacement(rewriter: Rewriter, node: Node) -> Node | None:
    source, result = value(node.args[0]), value(node)
    if node.target is aten.unfold_backward.default:
        dim, size, step = node.args[2:]
        is_short = type(size) is type(step) is int and size <= _MOST_TERMS * step
        if not (is_short and result.dim()):
            return None
        dim = dim % result.dim() - result.dim()
        length = result.shape[dim]
        fits = type(length) is int
        return rewriter.call(node, _fold, node.args[0], length, dim, step) if fits else None
    is_backward = "backward" in str(node.target)
    rank = (_SLIDING | _ADAPTIVE)[node.target]
    images = (result, source) if is_backward else (source, result)
    pixels, windows = (image.shape[-rank:] for image in images)
    if node.target in _ADAPTIVE:
        if all(type(a) is type(b) is int and b <= a < 2**15 for a, b in zip(pixels, windows)):
            adapt = _adapt_backward if is_backward else _adapt
            return rewriter.call(node, adapt, node.args[0], list(result.shape[-rank:]))
        return None
    axes = axes_of(node, pixels, windows)
    if not axes or any(Axis(*axis).side > _MOST_TERMS for axis in axes):
        return None
    settings = (argument(node, name) for name in ("count_include_pad", "divisor_override"))
    slide = _slide_backward if is_backward else _slide
    return rewriter.call(node, slide, node.args[0], axes, *settings)


def rewrite_average_pooling(rewriter: Rewriter) -> None:
    targets = {*_SLIDING, *_ADAPTIVE, aten.unfold_backward.default}
    for node in rewriter.graph.nodes:
        if node.target not in targets or refusal(node, rewriter.options):
            continue
        source = value(node.args[0])
        is_usable = source.is_floating_point() and numel(source) and numel(value(node))
        if is_usable and (new := _replacement(rewriter, node)):
            rewriter.replace(node, new)
