"""Keeps an upsampling whole while it is traced.

Left to itself, PyTorch traces one as gathers. Their gradients are accumulating scatters, which sort
their indices and take many times as long as eager's backward.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from torch_fuser._fx.graph.nodes import aten

NEAREST = [
    getattr(aten, f"{kind}{rank}d")
    for kind in ("upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
]
LINEAR = [aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d]
UPSAMPLING = [*NEAREST, *LINEAR, aten.upsample_bicubic2d]
_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


def _with_sizes(op: Any, x: Tensor, sizes: Any, *rest: Any) -> Any:
    """The `vec` overload in terms of the default one. PyTorch's own needs constant sizes."""
    *corners, scales = rest
    sizes = upsample_compute_output_size(x.shape, sizes, scales)
    result = op.default(x, sizes, *corners, *(scales or ()))
    return result.contiguous(memory_format=suggest_memory_format(x))  # as eager's is


def _undecomposed(op: OpOverload, x: Tensor, *rest: Any, **named: Any) -> Any:
    if has_free_unbacked_symbols(x):  # the op's meta kernel would ask whether x is empty
        return decomposition_table[op](x, *rest, **named)
    return op._op_dk(DispatchKey.Autograd, x, *rest, **named)


def _blank_gradient(op: Any, grad: Tensor, _: Any, sizes: Any, *rest: Any) -> Tensor:
    """A meta kernel. Most of PyTorch's need constant sizes too."""
    is_plain = op is aten.upsample_bicubic2d
    order = torch.contiguous_format if is_plain else suggest_memory_format(grad)
    return torch.empty(sizes, dtype=grad.dtype, device=grad.device, memory_format=order)


def backward_of(packet: Any) -> Any:
    return getattr(aten, f"{packet.__name__}_backward").default


def patch_upsampling(install: Callable[[OpOverload, DispatchKey, Any], None]) -> None:
    for packet in UPSAMPLING:
        for key in _KEYS:
            install(packet.vec, key, functools.partial(_with_sizes, packet))
        forward, (autograd, composite) = packet.default, _KEYS
        if autograd in forward.py_kernels:
            install(forward, autograd, functools.partial(_undecomposed, forward))
        if composite in forward.py_kernels:
            install(forward, composite, lambda *_, **__: NotImplemented)
        install(backward_of(packet), DispatchKey.Meta, functools.partial(_blank_gradient, packet))
