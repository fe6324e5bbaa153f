"""Puts our own formulas in the place of some of PyTorch's, for as long as we trace."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch._C import DispatchKey
from torch._ops import OpOverload

from torch_fuser._fx.graph.nodes import aten
from torch_fuser._fx.patches.circular import pad_circular
from torch_fuser._fx.patches.cumprod import cumprod_backward
from torch_fuser._fx.patches.upsampling import patch_upsampling

_is_tracing = contextvars.ContextVar("our_formulas", default=False)


def _install(op: OpOverload, key: DispatchKey, ours: Callable[..., Any]) -> None:
    """Other threads, and other compilers, still get what PyTorch has for that key."""
    theirs = op.py_kernels.get(key) or functools.partial(op._op_dk, key)

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return (ours if _is_tracing.get() else theirs)(*args, **kwargs)

    op.py_kernels[key] = kernel
    op._dispatch_cache.clear()


@functools.cache
def _install_kernels() -> None:
    patch_upsampling(_install)
    _install(aten.cumprod_backward.default, DispatchKey.CompositeImplicitAutograd, cumprod_backward)
    _install(aten._pad_circular.default, DispatchKey.CompositeImplicitAutograd, pad_circular)


@contextlib.contextmanager
def our_formulas() -> Iterator[None]:
    """It holds for this thread's traces."""
    _install_kernels()
    token = _is_tracing.set(True)
    try:
        yield
    finally:
        _is_tracing.reset(token)
