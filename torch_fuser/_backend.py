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
    from torch._dynamo.utils import flatten_graph_inputs

    from torch_fuser._fx.autograd import compile_graph, trace_and_compile
    from torch_fuser._fx.optimize.attention import simplify_masks

    settings = parse_options(mode, options)
    if any(isinstance(item, list | tuple | dict) for item in inputs):  # from compiled autograd
        flat: Callable[..., Any] = flatten_graph_inputs(
            module, inputs, lambda *args: backend(*args, mode=mode, options=options)
        )
        return flat
    cuda_graphs = None
    if settings.cuda_graphs and torch.cuda.is_available():
        from torch_fuser._fx.execute.cuda_graphs import CudaGraphs

        cuda_graphs = CudaGraphs()

    def finish(fused: Any, owner: Any, kind: str) -> Any:
        run = compile_graph(fused, owner, settings)
        return cuda_graphs.wrap(run, owner, kind) if cuda_graphs else run

    simplify_masks(module)
    return trace_and_compile(module, inputs, settings, finish)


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
