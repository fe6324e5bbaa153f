"""The public functions whose work is in modules that take seconds to import."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_fuser._report import Report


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
    from torch_fuser._fx.explain import explain

    check_traceable(function, "explain")
    return explain(function, args, kwargs, options, gpu)


def fuse(
    graph_module: "torch.fx.GraphModule | torch.export.ExportedProgram",
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
) -> torch.fx.GraphModule:
    """Returns a module in which calls of `torch.ops.fuser.run` replace the ops that fuse.

    An exported program's keyword arguments come last in `example_inputs`, in the order of the
    export. The result shares the original's parameters and buffers, and can be saved with
    `torch.save`.
    """
    from torch_fuser._fx.fuse import fuse

    return fuse(graph_module, example_inputs, options)
