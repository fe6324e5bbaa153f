"""Traces a function into a functional ATen graph, without Dynamo."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import (
    FunctionalTensor,
    FunctionalTensorMode,
    dispatch_functionalize,
)
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from torch_fuser._fx.patches.dispatch import our_formulas
from torch_fuser._fx.patches.inlining import inlining_ops

T = TypeVar("T")


@contextlib.contextmanager
def errors_unlogged() -> Iterator[None]:
    """A fake op that is given bad arguments would log a traceback, and then raise it too."""

    def has_no_traceback(record: logging.LogRecord) -> bool:
        return not record.exc_info

    log = logging.getLogger(FakeTensorMode.__module__)
    log.addFilter(has_no_traceback)
    try:
        yield
    finally:
        log.removeFilter(has_no_traceback)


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


def _functional(function: Callable[..., Any]) -> Callable[..., list[Any]]:
    """torch.func.functionalize would fix symbolic sizes, and refuses an autograd.Function."""

    def run(*inputs: Any) -> list[Any]:
        given = [value for value in inputs if isinstance(value, torch.Tensor)]
        updated = []

        def with_updates(*values: Any) -> list[Any]:
            results = function(*values)
            for value in values:
                if isinstance(value, FunctionalTensor):
                    updated.append(value.from_functional())
            return list(results)

        results: list[Any] = dispatch_functionalize(with_updates, FunctionalTensorMode())(*inputs)
        for old, new in zip(given, updated):
            if new is old:
                continue
            if new.shape != old.shape:
                raise RuntimeError("torch_fuser cannot trace a change to the shape of an input")
            old.copy_(new)
            results = [old if result is new else result for result in results]
        return results

    return run


def trace(function: Callable[..., Any], fakes: Sequence[Any], mode: FakeTensorMode) -> GraphModule:
    """`function` takes the fakes and returns a list. Writes to them come last, as copies."""
    with mode, enable_python_dispatcher(), torch.no_grad(), inlining_ops(), our_formulas():
        # Without a table of decompositions, newer releases drop each `detach`.
        module: GraphModule = make_fx(_functional(function), {})(*fakes)
    return module


def with_symbols_if_possible(attempt: Callable[[bool], T]) -> T:
    """`attempt(True)`, or if that fails, `attempt(False)`.

    Some ops cannot take symbolic sizes, and a caller's error should name sizes, not symbols.
    """
    with contextlib.suppress(Exception):
        return attempt(True)
    return attempt(False)
