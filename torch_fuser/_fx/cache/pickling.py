"""Pickles what means the same in another process, and refuses the rest."""

import functools
import io
import pickle
import types
from typing import Any

import torch
from torch._functorch._aot_autograd.functional_utils import ViewMetaSequence
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from torch_fuser._fx.cache.key import Uncacheable, require
from torch_fuser._fx.graph.nodes import SYMBOLIC
from torch_fuser._library import native

_OF_THIS_PROCESS = (
    *(FakeTensor, torch.fx.Node, torch.nn.Module, torch.Generator, HigherOrderOperator),
    *SYMBOLIC,
)
# The key covers the code of these.
_PACKAGES = ("torch", "torch_fuser", *("_operator", "builtins", "collections", "copyreg", "math"))
# PyTorch pickles the sizes of these from memory that it has freed.
_UNSAFE_VIEWS = ("_unsafe_view_ViewMeta", "resize__ViewMeta")


def _find_op(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def _slot(number: int) -> Any:
    return native.Slot(number)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, native.Slot):
            return _slot, (item.number,)
        if isinstance(item, OpOverload):
            return _find_op, (str(item),)
        views = item.sequence if isinstance(item, ViewMetaSequence) else ()
        if any(type(view).__name__ in _UNSAFE_VIEWS for view in views):
            return type(None), ()  # the result is then made by as_strided
        require(not isinstance(item, _OF_THIS_PROCESS), f"it holds a {type(item).__name__}")
        if isinstance(item, types.FunctionType | types.BuiltinFunctionType):
            package = str(item.__module__).partition(".")[0]
            require(package in _PACKAGES, f"it holds the function {item.__name__}")
        return NotImplemented


def dumps(item: Any) -> bytes:
    stream = io.BytesIO()
    try:
        with unset_fake_temporarily(), _disable_current_modes():
            _Pickler(stream).dump(item)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise Uncacheable(str(error)) from None
    return stream.getvalue()


def loads(content: bytes) -> Any:
    """Only for what comes from the cache folder, which nobody but its user can write to."""
    with unset_fake_temporarily(), _disable_current_modes():
        return pickle.loads(content)
