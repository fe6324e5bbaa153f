"""The public explain(), apart from its work, whose modules take seconds to import."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_fuser._inspect.report import Report


def check_traceable(function: Any, caller: str) -> None:
    if not callable(function):
        kind = type(function).__name__
        raise TypeError(f"torch_fuser.{caller} takes a function or a module, not {kind}")
    if isinstance(getattr(function, "__self__", function), torch.jit.ScriptModule):
        raise TypeError(
            f"torch_fuser.{caller} goes through torch.compile, which cannot see into a TorchScript "
            "module. Pass the module that it was made from."
        )


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    options: Mapping[str, Any] | None = None,
    gpu: str | None = None,
    **kwargs: Any,
) -> Report:
    """Compiles `function(*args, **kwargs)` and reports its kernels, without running them.

    It needs no GPU, and meta tensors will do. Backward is covered if a result requires grad.
    `options` are those of torch.compile. `gpu` names an architecture, such as "sm_80"; the default
    is this machine's, or else "sm_90".
    """
    from torch_fuser._inspect.explain import explain

    check_traceable(function, "explain")
    return explain(function, args, kwargs, options, gpu)
