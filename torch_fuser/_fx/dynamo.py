"""Compiles one of Dynamo's graphs."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.utils import flatten_graph_inputs
from torch.fx import GraphModule

from torch_fuser._artifacts import carry_entries
from torch_fuser._fx.autograd import Compilation, compile_graph
from torch_fuser._fx.execute.check_passes import History
from torch_fuser._fx.execute.regions import FusedGraph
from torch_fuser._fx.graph.fusibility import device_refusal
from torch_fuser._fx.guards import guard_calls, integers_fit
from torch_fuser._fx.optimize.attention import has_attention_dropout, keep_for_eager, simplify_masks
from torch_fuser._fx.optimize.constants import example_of
from torch_fuser._options import Options

# What eager may run and AOTAutograd cannot trace, by the words of its error. It traces the backward
# of every result, where eager only runs that of the results which are used.
_UNTRACEABLE = {
    "does not yet handle": "it writes to one of two inputs that overlap",
    "modified by an inplace operation": "it overwrites a tensor that a result's backward reads",
    "a set_ on a graph input": "it both replaces an input's `.data` and writes to it",
}


def _refusal(module: GraphModule, options: Options) -> str:
    """Why the graph is better off in eager, if it is."""
    examples = map(example_of, module.graph.nodes)
    gpus = {x.device for x in examples if isinstance(x, torch.Tensor) and x.is_cuda}
    reasons = [device_refusal(gpu, options) for gpu in gpus]
    if reasons and all(reasons):
        return reasons[0]
    return "" if integers_fit(module.graph) else "its integer arithmetic needs more than 64 bits"


def _left_to_eager(module: GraphModule, reason: str) -> Callable[..., Any]:
    warnings.warn(f"torch_fuser leaves a graph to eager, since {reason}", stacklevel=1)
    return module.forward


def _checking_masks(compiled: Callable[..., Any], history: History) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        history.check(inputs)
        return compiled(*inputs)

    return call


def _without_wrapped_numbers(inputs: list[Any]) -> list[Any]:
    """Eager saves the 3 of `x * 3` for backward as a tensor that a dispatch mode turns back into a
    number, which a list of tensors cannot hold. A view of it stays a tensor."""
    for position, x in enumerate(inputs):
        if isinstance(x, torch.Tensor) and not x.dim() and x.is_cpu and not x.requires_grad:
            inputs[position] = x.view(())
    return inputs


def compile_dynamo_graph(
    module: GraphModule, inputs: Sequence[Any], options: Options
) -> Callable[..., Any]:
    carry_entries()
    if reason := _refusal(module, options):
        return _left_to_eager(module, reason)

    @functools.cache
    def cuda_graphs() -> Any:
        # This imports most of Inductor, which takes about as long as our kernels do to compile.
        from torch_fuser._fx.execute.cuda_graphs import CudaGraphs

        return CudaGraphs()

    def finish(fused: FusedGraph, owner: GraphModule, kind: str) -> Any:
        if not (options.cuda_graphs and torch.cuda.is_available()):
            return compile_graph(fused, owner, options)
        run = compile_graph(fused, owner, options, meanwhile=cuda_graphs)
        return cuda_graphs().wrap(run, owner, kind)

    def compile_flat(flat: torch.nn.Module, values: Sequence[Any]) -> Any:
        compiled = Compilation(values, options, finish).run(flat) or (lambda given: flat(*given))
        return lambda given: compiled(_without_wrapped_numbers(given))

    if any(isinstance(item, list | tuple | dict) for item in inputs):  # from compiled autograd
        return flatten_graph_inputs(module, inputs, compile_flat)
    history, original = History(module, options), keep_for_eager(module)
    has_changed = simplify_masks(module)
    compilation = Compilation(inputs, options, finish)
    try:
        compiled = compilation.run_cached(module)
    except (AssertionError, RuntimeError) as error:
        for words, reason in _UNTRACEABLE.items():
            if words in str(error):
                return _left_to_eager(original, f"{reason}: {error}")
        raise
    if compiled is None:
        return original.forward
    if has_changed and history.is_kept:
        history.record("simplify_masks", module.graph, redraws=has_attention_dropout(module))
        compiled = _checking_masks(compiled, history)
    guarded = guard_calls(compiled, original, inputs, compilation.findings.written)
    if torch._dynamo.compiled_autograd.in_compiled_autograd_region:  # after a graph break
        return lambda *given: guarded(*_without_wrapped_numbers(list(given)))
    return guarded
