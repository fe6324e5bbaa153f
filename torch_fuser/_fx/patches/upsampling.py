"""Keeps an upsampling whole while it is traced.

Left to itself, PyTorch traces one as gathers. Their gradients are accumulating scatters, which sort
their indices and take many times as long as eager's backward.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format

from torch_fuser._fx.graph.nodes import aten

NEAREST = [
    getattr(aten, f"{kind}{rank}d")
    for kind in ("upsample_nearest", "_upsample_nearest_exact")
    for rank in (1, 2, 3)
]
LINEAR = [aten.upsample_linear1d, aten.upsample_bilinear2d, aten.upsample_trilinear3d]
UPSAMPLING = [*NEAREST, *LINEAR, aten.upsample_bicubic2d]
_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
_Tables = dict[OpOverload, dict[Any, Any]]


def _with_sizes(op: Any, x: Tensor, sizes: Any, *rest: Any) -> Any:
    """The `vec` overload in terms of the default one. PyTorch's own needs constant sizes."""
    *corners, scales = rest
    sizes = upsample_compute_output_size(x.shape, sizes, scales)
    result = op.default(x, sizes, *corners, *(scales or ()))
    return result.contiguous(memory_format=suggest_memory_format(x))  # as eager's is


def _blank_gradient(op: Any, grad: Tensor, _: Any, sizes: Any, *rest: Any) -> Tensor:
    """A meta kernel. Most of PyTorch's need constant sizes too."""
    is_plain = op is aten.upsample_bicubic2d
    order = torch.contiguous_format if is_plain else suggest_memory_format(grad)
    return torch.empty(sizes, dtype=grad.dtype, device=grad.device, memory_format=order)


def backward_of(packet: Any) -> Any:
    return getattr(aten, f"{packet.__name__}_backward").default


def _set_python_kernels(tables: _Tables) -> None:
    for op, kernels in tables.items():
        op.py_kernels = kernels
        op._dispatch_cache.clear()


@functools.cache
def _python_kernels() -> tuple[_Tables, _Tables]:
    """PyTorch's, and ours."""
    ours: _Tables = {}
    for packet in UPSAMPLING:
        forward, backward = packet.default, backward_of(packet)
        ours[packet.vec] = dict.fromkeys(_KEYS, functools.partial(_with_sizes, packet))
        ours[forward] = {key: f for key, f in forward.py_kernels.items() if key not in _KEYS}
        ours[backward] = {DispatchKey.Meta: functools.partial(_blank_gradient, packet)}
    return {op: op.py_kernels for op in ours}, ours


@contextlib.contextmanager
def upsampling_whole() -> Iterator[None]:
    """While this holds, a trace has each upsampling and its backward as one op."""
    theirs, ours = _python_kernels()
    _set_python_kernels(ours)
    try:
        yield
    finally:
        _set_python_kernels(theirs)
