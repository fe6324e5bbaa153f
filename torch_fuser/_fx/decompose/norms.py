"""Normalizations, forward and backward, in terms of reductions and pointwise ops.

This shows the partitioner their float32 statistics, so that it can save those and the input, and
compute the output again for whatever follows it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fuser._fx.graph.nodes import aten
from torch_fuser._fx.graph.rewrite import Function, downcast, upcast

Results = tuple[Tensor | None, ...]


def _count(x: Tensor, axes: Sequence[int]) -> Any:
    return math.prod(x.shape[axis] for axis in axes)


def _sum(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.sum(list(axes), keepdim=True) if axes else x


def _scale(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * upcast(weight)
    return x if bias is None else x + upcast(bias)


def _per_channel(vector: Any, x: Tensor) -> Any:
    return None if vector is None else vector.view(-1, *[1] * (x.dim() - 2))


def _parameter_gradient(total: Tensor, parameter: Tensor) -> Tensor:
    return downcast(total.reshape(parameter.shape), parameter.dtype)


def _row_axes(x: Tensor, shape: Sequence[int]) -> tuple[list[int], list[int]]:
    axes, outer = list(range(x.dim())), x.dim() - len(shape)
    return axes[:outer], axes[outer:]


def layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Results:
    wide = upcast(x)
    variance, mean = torch.var_mean(wide, _row_axes(x, shape)[1], correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    return downcast(_scale((wide - mean) * rstd, weight, bias), x.dtype), mean, rstd


def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Any,
    bias: Any,
    wanted: list[bool],
) -> Results:
    outer, inner = _row_axes(x, shape)
    grad, rstd = upcast(grad), upcast(rstd)
    normalized = (upcast(x) - upcast(mean)) * rstd
    scaled = _scale(grad, weight)
    along = (scaled * normalized).mean(inner, keepdim=True)
    dx = (scaled - scaled.mean(inner, keepdim=True) - normalized * along) * rstd
    return (
        downcast(dx, x.dtype) if wanted[0] else None,
        _parameter_gradient(_sum(grad * normalized, outer), weight) if wanted[1] else None,
        _parameter_gradient(_sum(grad, outer), bias) if wanted[2] else None,
    )


def rms_norm(x: Tensor, shape: list[int], weight: Any, eps: float | None) -> Results:
    wide = upcast(x)
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = ((wide * wide).mean(_row_axes(x, shape)[1], keepdim=True) + eps).rsqrt()
    return downcast(_scale(wide * rstd, weight), x.dtype), rstd


def rms_norm_backward(
    grad: Tensor, x: Tensor, shape: list[int], rstd: Tensor, weight: Any, wanted: list[bool]
) -> Results:
    outer, inner = _row_axes(x, shape)
    grad, rstd = upcast(grad), upcast(rstd)
    normalized = upcast(x) * rstd
    scaled = _scale(grad, weight)
    dx = (scaled - normalized * (scaled * normalized).mean(inner, keepdim=True)) * rstd
    return (
        downcast(dx, x.dtype) if wanted[0] else None,
        _parameter_gradient(_sum(grad * normalized, outer), weight) if wanted[1] else None,
    )


def _grouped(x: Tensor, groups: int) -> Tensor:
    """[N, C, ...] as [N, groups, C / groups, ...], in float32."""
    return upcast(x).unflatten(1, (groups, -1))


def _per_group_channel(vector: Any, grouped: Tensor) -> Any:
    return None if vector is None else vector.view(*grouped.shape[1:3], *[1] * (grouped.dim() - 3))


def group_norm(
    x: Tensor, weight: Any, bias: Any, _n: int, _c: int, _hw: int, groups: int, eps: float
) -> Results:
    wide = _grouped(x, groups)
    variance, mean = torch.var_mean(wide, list(range(2, wide.dim())), correction=0, keepdim=True)
    rstd = (variance + eps).rsqrt()
    weight, bias = _per_group_channel(weight, wide), _per_group_channel(bias, wide)
    y = _scale((wide - mean) * rstd, weight, bias).flatten(1, 2)
    return downcast(y, x.dtype), mean.flatten(1), rstd.flatten(1)


def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Any,
    _n: int,
    _c: int,
    _hw: int,
    groups: int,
    wanted: list[bool],
) -> Results:
    wide, grad = _grouped(x, groups), _grouped(grad, groups)
    pixels = list(range(3, wide.dim()))
    mean, rstd = (upcast(t).view(*t.shape, *[1] * (wide.dim() - 2)) for t in (mean, rstd))
    normalized = (wide - mean) * rstd
    # Both sums over the pixels serve the input's gradient and a parameter's.
    total, moment = _sum(grad, pixels), _sum(grad * normalized, pixels)
    gain, count = _per_group_channel(weight, wide), _count(wide, [2, *pixels])
    shift, along = (_sum(_scale(t, gain), [2]) / count for t in (total, moment))
    dx = (_scale(grad, gain) - shift - normalized * along) * rstd
    return (
        downcast(dx.flatten(1, 2), x.dtype) if wanted[0] else None,
        moment.sum(0).flatten() if wanted[1] else None,
        total.sum(0).flatten() if wanted[2] else None,
    )


def _batch_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    """Returns the output, the batch's mean and rstd, and the new running statistics."""
    wide, axes = upcast(x), _batch_axes(x)
    if training:
        variance, mean = torch.var_mean(wide, axes, correction=0)
    else:
        variance, mean = upcast(running_var), upcast(running_mean)
    rstd = (variance + eps).rsqrt()
    normalized = (wide - _per_channel(mean, x)) * _per_channel(rstd, x)
    y = downcast(_scale(normalized, _per_channel(weight, x), _per_channel(bias, x)), x.dtype)
    if not training:
        return y, None, None, running_mean, running_var
    if running_mean is None:
        return y, mean, rstd, None, None

    def update(running: Tensor, batch: Tensor) -> Tensor:
        return downcast(upcast(running) * (1 - momentum) + batch * momentum, running.dtype)

    count = _count(x, axes)
    unbiased = variance * (count / (count - 1))
    return y, mean, rstd, update(running_mean, mean), update(running_var, unbiased)


def batch_norm_without_statistics(
    x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float
) -> Results:
    return batch_norm(x, weight, bias, None, None, training, momentum, eps)[:3]


def batch_norm_inference(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Results:
    return batch_norm(x, weight, bias, mean, variance, False, momentum, eps)[:3]


def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    rstd: Any,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Results:
    if not training:
        mean, rstd = running_mean, (upcast(running_var) + eps).rsqrt()
    grad, axes = upcast(grad), _batch_axes(x)
    mean, rstd = _per_channel(upcast(mean), x), _per_channel(upcast(rstd), x)
    normalized = (upcast(x) - mean) * rstd
    total, moment = _sum(grad, axes), _sum(grad * normalized, axes)
    if training:
        count = _count(x, axes)
        grad = grad - total / count - normalized * (moment / count)
    dx = grad * _scale(rstd, _per_channel(weight, x))
    return (
        downcast(dx, x.dtype) if wanted[0] else None,
        moment.flatten() if wanted[1] else None,
        total.flatten() if wanted[2] else None,
    )


NORMS: dict[Any, Function] = {
    aten.native_layer_norm.default: layer_norm,
    aten.native_layer_norm_backward.default: layer_norm_backward,
    aten._fused_rms_norm.default: rms_norm,
    aten._fused_rms_norm_backward.default: rms_norm_backward,
    aten.native_group_norm.default: group_norm,
    aten.native_group_norm_backward.default: group_norm_backward,
    aten._native_batch_norm_legit_functional.default: batch_norm,
    aten._native_batch_norm_legit.no_stats: batch_norm_without_statistics,
    aten._native_batch_norm_legit_no_training.default: batch_norm_inference,
    aten.native_batch_norm_backward.default: batch_norm_backward,
}
