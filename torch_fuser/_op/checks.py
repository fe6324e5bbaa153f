"""Calls the function of a @torch_fuser.op, and reports what a trace of it would get wrong."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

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


def checked_call(function: Callable[..., Any], args: Sequence[Any], count: int) -> Sequence[Tensor]:
    """The `count` tensors that `function` returns."""
    name = function.__name__
    try:
        with _Watcher(name) if any(map(is_fake, args)) else contextlib.nullcontext():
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
    return results
