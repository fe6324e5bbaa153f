"""Calls the function of a @torch_fuser.op, and reports what a trace of it would get wrong."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from torch_fuser._fx.graph.buffers import written_arguments

# During a trace these would read memory that holds nothing, even for a captured tensor.
_EXPORTS = (Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_DETACHING = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class _Watcher(TorchFunctionMode):
    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORTS:
            raise RuntimeError(
                f"@torch_fuser.op: {self._name} hands a tensor to another library, through "
                f"{func.__name__}. Only PyTorch's ops can be traced."
            )
        result = func(*args, **(kwargs or {}))
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if (
            func not in _DETACHING
            and any(isinstance(leaf, Tensor) for leaf in tree_leaves(result))
            and any(tensor.requires_grad and not is_fake(tensor) for tensor in tensors)
        ):
            warnings.warn(
                f"@torch_fuser.op: {self._name} uses a tensor that requires grad but is not an "
                "argument, so it gets no gradient. Pass it as an argument, or detach it.",
                stacklevel=1,
            )
        return result


class _CapturedTensors(TorchDispatchMode):
    """A trace would really write to a tensor that is no argument, unknown to the schema."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self._views = name, WeakIdKeyDictionary()

    def holds(self, value: Any) -> bool:
        return isinstance(value, Tensor) and (not is_fake(value) or value in self._views)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(self.holds, written_arguments(op, args, kwargs or {}))):
            raise RuntimeError(
                f"@torch_fuser.op: {self._name} writes to a tensor that it captured. An op must "
                "have no side effects: return the new value, and store it outside the op."
            )
        result = op(*args, **(kwargs or {}))
        is_literal = op is torch.ops.aten.lift_fresh.default  # torch.tensor([1, 2])
        if op.is_view and not is_literal and self.holds(args[0]):
            self._views.update(dict.fromkeys(tree_leaves(result), True))
        return result


def checked_call(function: Callable[..., Any], args: Sequence[Any], count: int) -> Sequence[Tensor]:
    """The `count` tensors that `function` returns."""
    name, is_traced = function.__name__, any(map(is_fake, args))
    captured = _CapturedTensors(name)
    try:
        with contextlib.ExitStack() as watchers:
            if is_traced:
                watchers.enter_context(_Watcher(name))
                watchers.enter_context(captured)
            returned = function(*args)
    except GuardOnDataDependentSymNode as error:
        raise RuntimeError(
            f"@torch_fuser.op: {name} must not branch on a tensor's values. Use torch.where."
        ) from error
    is_sequence = isinstance(returned, tuple | list)
    results = returned if is_sequence and count > 1 else [returned]
    if len(results) != count or not all(isinstance(result, Tensor) for result in results):
        kinds = ", ".join(
            "Tensor" if isinstance(value, Tensor) else type(value).__name__
            for value in (returned if is_sequence else [returned])
        )
        raise TypeError(
            f"@torch_fuser.op: {name} is annotated to return "
            f"{'a Tensor' if count == 1 else f'{count} Tensors'}, but returned "
            f"{f'({kinds})' if is_sequence else kinds}"
        )
    return [
        result.clone() if is_traced and captured.holds(result) else result for result in results
    ]
