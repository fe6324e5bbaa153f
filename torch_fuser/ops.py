"""Ready fused ops. Each is also `torch.ops.fuser.<name>`."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_fuser._op.op import define, op
from torch_fuser._options import Options

__all__ = [
    "add_rms_norm",
    "cross_entropy",
    "layer_norm",
    "linear_cross_entropy",
    "rms_norm",
    "rope",
    "softmax",
    "swiglu",
]


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    h = _at_least_float32(x)
    return weight * (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


@op
def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """RMS normalization of the last axis."""
    return _rms_norm(x, weight, eps)


@op
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """The RMS normalization of `x + residual`, and that sum."""
    total = x + residual
    return _rms_norm(total, weight, eps), total


@op
def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Layer normalization of the last axis."""
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


@op
def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. Without `up`, the two are the halves of the last axis of `gate`."""
    if up is None:
        gate, up = gate.chunk(2, dim=-1)
    return F.silu(gate) * up


@op
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding that pairs the two halves of the last axis. The tables broadcast to `x`."""
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


@op
def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Softmax along `dim`."""
    return torch.softmax(x, dim)


@op
def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """As `F.cross_entropy(logits.float(), ...)`, but it never stores the float32 logits."""
    logits = _at_least_float32(logits)
    return F.cross_entropy(
        logits,
        target,
        None if weight is None else weight.to(logits.dtype),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


@functools.partial(define, options=Options(chunk_losses=True), autocast=("x", "weight", "bias"))
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    soft_cap: float | None = None,
) -> Tensor:
    """The cross-entropy of `F.linear(x, weight, bias)`, whose logits exist a chunk at a time.

    `target` holds a class for each row of `x`. With `soft_cap`, the logits are first replaced by
    `soft_cap * tanh(logits / soft_cap)`.
    """
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or x.shape[:-1] != target.shape:
        raise ValueError(
            "linear_cross_entropy takes x [..., width], weight [classes, width] and target [...], "
            f"not {list(x.shape)}, {list(weight.shape)} and {list(target.shape)}"
        )
    if soft_cap is not None and not soft_cap > 0:
        raise ValueError(f"linear_cross_entropy: soft_cap must be positive, not {soft_cap}")
    logits = _at_least_float32(F.linear(x.reshape(target.numel(), x.shape[-1]), weight, bias))
    losses = F.cross_entropy(
        logits if soft_cap is None else soft_cap * torch.tanh(logits / soft_cap),
        target.reshape(-1),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return losses.view(target.shape) if reduction == "none" else losses
