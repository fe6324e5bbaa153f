"""The torch.compile backend. Importing it loads neither Dynamo nor the passes."""

import importlib.metadata
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_fuser._options import parse_options


def backend(
    module: "torch.fx.GraphModule",
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    from torch_fuser._fx.dynamo import compile_dynamo_graph

    return compile_dynamo_graph(module, inputs, parse_options(mode, options))


def _reset() -> None:
    """torch.compiler.reset() calls this."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


backend.reset = _reset  # type: ignore[attr-defined]


def register() -> None:
    """An installed package is found through its entry point, which spares importing Dynamo."""
    if not importlib.metadata.entry_points(group="torch_dynamo_backends", name="fuser"):
        from torch._dynamo import register_backend

        register_backend(backend, name="fuser")
