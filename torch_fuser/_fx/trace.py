"""Traces a function into a functional ATen graph, without Dynamo."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from torch_fuser._op import inlining_ops


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(duck_shape=False), allow_non_fake_inputs=True)


def fake_like(mode: FakeTensorMode, tensor: torch.Tensor, name: str, symbolic: bool) -> Any:
    """A fake leaf of its own, with a symbol for each size over 1 if `symbolic`."""
    sizes = [DimDynamic.DYNAMIC if symbolic else DimDynamic.STATIC] * tensor.dim()
    empty = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    assert mode.shape_env is not None
    shape: Any = tensor.shape
    strides: Any = tensor.stride()
    if symbolic:
        shape, strides, _ = mode.shape_env.create_symbolic_sizes_strides_storage_offset(
            empty, ConstantSource(name), symbolic_context=StatelessSymbolicContext(sizes)
        )
    with mode:
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)


def trace(function: Callable[..., Any], fakes: Sequence[Any], mode: FakeTensorMode) -> GraphModule:
    """`function` takes the fakes and returns a list. Writes to them come last, as copies."""
    with mode, enable_python_dispatcher(), torch.no_grad(), inlining_ops():
        module: GraphModule = make_fx(torch.func.functionalize(function))(*fakes)
    return module
