"""Upsampling, and average pooling over windows that tile the image, as ops of the table."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_true, statically_known_true

from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import argument, aten, hint, numel, value
from torch_fuser._fx.graph.rewrite import Rewriter, downcast, upcast
from torch_fuser._fx.patches.upsampling import LINEAR, NEAREST, UPSAMPLING, backward_of


def _enlarge(x: Tensor, factors: Sequence[int], averages: bool) -> Tensor:
    """Each element of the last axes becomes a window."""
    y = upcast(x) / math.prod(factors) if averages else x
    for axis, factor in enumerate(factors, x.dim() - len(factors)):
        y = y.repeat_interleave(factor, axis)
    return downcast(y, x.dtype)


def _shrink(x: Tensor, factors: Sequence[int], averages: bool) -> Tensor:
    """Each window of the last axes becomes its sum, or its mean."""
    first, y = x.dim() - len(factors), upcast(x)
    for position, factor in enumerate(factors):
        y = y.unflatten(first + 2 * position, (-1, factor))
    windows = list(range(first + 1, y.dim(), 2))
    return downcast(y.mean(windows) if averages else y.sum(windows), x.dtype)


_POOLS = (aten.avg_pool2d, aten.avg_pool3d, aten._adaptive_avg_pool2d, aten._adaptive_avg_pool3d)
_REWRITES = {
    **{packet.default: (_shrink, True) for packet in _POOLS},
    **{backward_of(packet): (_enlarge, True) for packet in _POOLS},
    **{packet.default: (_enlarge, False) for packet in NEAREST},
    **{backward_of(packet): (_shrink, False) for packet in NEAREST},
}
_UPSAMPLING_GRADIENTS = [backward_of(packet) for packet in UPSAMPLING]
_LINEAR_GRADIENTS = [backward_of(packet) for packet in LINEAR]


def _scales(node: Node, rank: int) -> list[float | None]:
    """An upsampling's last parameters."""
    assert isinstance(node.target, OpOverload)
    return [argument(node, parameter.name) for parameter in node.target._schema.arguments[-rank:]]


def takes_shortcut(node: Node) -> bool:
    """Whether eager may ignore the scale of this upsampling, or of this backward of one.

    Some of its kernels do for an axis that keeps its size or doubles, and they differ in which. So
    an op whose scale is not exactly 1 or 2 there is left to them.
    """
    is_backward = node.target in _UPSAMPLING_GRADIENTS
    if not is_backward and getattr(node.target, "overloadpacket", None) not in UPSAMPLING:
        return False
    images = value(node.args[0]).shape[2:], value(node).shape[2:]
    before, after = images[::-1] if is_backward else images
    return any(
        guard_or_true(new == factor * old)
        for old, new, scale in zip(before, after, map(value, _scales(node, len(before))))
        for factor in (1, 2)
        if scale is not None and 0 < scale - factor < 1
    )


def _factors(node: Node, large: Tensor, small: Tensor) -> list[int] | None:
    """The size of the window, if the op does nothing but tile the large image with it."""
    name = str(node.target)
    rank = next(rank for rank in (1, 2, 3) if f"{rank}d" in name)
    pairs = list(zip(large.shape[-rank:], small.shape[-rank:]))
    factors = [hint(whole) // hint(part) for whole, part in pairs]
    if not all(statically_known_true(a == b * f) for (a, b), f in zip(pairs, factors)):
        return None
    if "adaptive" in name:
        fits = True
    elif "pool" in name:
        kernel, stride, padding = (argument(node, p) for p in ("kernel_size", "stride", "padding"))
        sides = [list(side) * (rank // len(side)) for side in (kernel, stride or kernel)]
        fits = sides == [factors] * 2 and not any(padding or ())
        fits &= argument(node, "divisor_override") is None
    else:
        scales = _scales(node, rank)
        # Eager multiplies by 1 / factor in float32, which for these is never too small.
        fits = all(s in (None, f) and (f <= 8 or f & (f - 1) == 0) for s, f in zip(scales, factors))
    return factors if fits else None


def _spread_back(grad: Tensor, axis: int, size: int, ratio: float, shift: float) -> Tensor:
    """Along one axis, where output j was interpolated at `ratio * (j + shift) - shift`.

    Each input gathers from the outputs that lie within one step of it, so nothing is scattered.
    """
    length, arange = grad.shape[axis], functools.partial(torch.arange, device=grad.device)
    inputs = arange(size, dtype=torch.float32)[:, None]
    first = ((inputs + (shift - 1)) / ratio - shift).floor().long()
    outputs = first.clamp(min=0) + arange(math.ceil(2 / ratio) + 2)
    places = (ratio * (outputs.float() + shift) - shift).clamp(0, size - 1)
    weights = torch.where(outputs < length, 1 - (places - inputs).abs(), 0)
    weights = weights.view(*weights.shape, *[1] * (grad.dim() - axis - 1))
    near = grad.index_select(axis, outputs.clamp(max=length - 1).flatten())
    near = near.unflatten(axis, outputs.shape)
    return torch.where(weights > 0, near * weights, 0).sum(axis + 1)


def _linear_backward(grad: Tensor, sizes: list[int], ratios: list[float], corners: bool) -> Tensor:
    result = upcast(grad)
    for axis, (size, ratio) in enumerate(zip(sizes, ratios), 2):
        if ratio != 1:
            result = _spread_back(result, axis, size, ratio, 0.0 if corners else 0.5)
    return downcast(result, grad.dtype)


def rewrite_linear_gradients(rewriter: Rewriter) -> None:
    """Eager's kernel adds atomically, which is slow and does not repeat bit for bit."""
    for node in rewriter.graph.nodes:
        if node.target not in _LINEAR_GRADIENTS or refusal(node, rewriter.options):
            continue
        grad, result, corners = value(node.args[0]), value(node), argument(node, "align_corners")
        pairs = list(zip(result.shape[2:], grad.shape[2:]))
        enlarges = all(type(a) is type(b) is int and 1 < a <= b for a, b in pairs)
        if not enlarges or grad.dtype == torch.float64 or not numel(grad) or takes_shortcut(node):
            continue
        ratios = [
            (small - 1) / (large - 1) if corners else 1 / (scale or large / small)
            for (small, large), scale in zip(pairs, _scales(node, len(pairs)))
        ]
        operands = node.args[0], list(result.shape[2:]), ratios, corners
        rewriter.replace(node, rewriter.call(node, _linear_backward, *operands))


def rewrite_windows(rewriter: Rewriter) -> None:
    for node in rewriter.graph.nodes:
        if node.target not in _REWRITES or refusal(node, rewriter.options):
            continue
        function, averages = _REWRITES[node.target]
        source, result = value(node.args[0]), value(node)
        if not numel(source) or not numel(result) or not source.is_floating_point():
            continue
        images = (source, result) if function is _shrink else (result, source)
        if factors := _factors(node, *images):
            rewriter.replace(node, rewriter.call(node, function, node.args[0], factors, averages))
