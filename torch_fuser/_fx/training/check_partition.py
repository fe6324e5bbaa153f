"""The partition's side of the contract, and of the option "check"."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch import partitioners
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._pytree import tree_leaves

from torch_fuser._fx.execute.check_passes import History, snapshot
from torch_fuser._fx.graph.contract import describe, require_same
from torch_fuser._fx.graph.nodes import is_tensor, value
from torch_fuser._library import native


def _results(module: GraphModule) -> list[Any]:
    return tree_leaves(module.graph.output_node().args)


def _verify(joint: GraphModule, forward: GraphModule, backward: GraphModule, count: int) -> None:
    split = _results(forward)[:count] + _results(backward)
    facts = (
        {f"result {i}": describe(n) for i, n in enumerate(r)} for r in (_results(joint), split)
    )
    require_same("the partition", *facts)


def _gradient(tangent: Any, sizes: dict[Any, int]) -> torch.Tensor:
    """Some values for it, in the sizes of this call."""

    def evaluate(number: Any) -> int:
        return number if type(number) is int else int(number.node.expr.xreplace(sizes))

    shape, strides = [*map(evaluate, tangent.shape)], [*map(evaluate, tangent.stride())]
    extent = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides))
    values = torch.arange(extent, device=tangent.device).cos().to(tangent.dtype)
    return values.as_strided(shape, strides)


def check_partition(
    joint: GraphModule, forward: GraphModule, backward: GraphModule, count: int, history: History
) -> list[Callable[[Sequence[Any]], None]]:
    """Returns the check of all passes so far, if there is one. It takes forward's inputs."""
    if native.strict_enabled():
        _verify(joint, forward, backward, count)
    inputs = joint.graph.find_nodes(op="placeholder")
    primals = [node for node in inputs if not partitioners._is_tangent(node)]
    tangents, saved = inputs[len(primals) :], _results(forward)[count:]
    symbols = {
        value(node).node.expr: index
        for index, node in enumerate(primals)
        if isinstance(value(node), torch.SymInt)
    }
    # A generator's state is an input of neither graph, and a size may depend on data.
    is_plain = len(forward.graph.find_nodes(op="placeholder")) == len(primals) and all(
        is_tensor(node) and set(free_symbols(value(node))) <= symbols.keys() for node in tangents
    )
    if not (history.is_kept and is_plain):
        return []
    run_forward, run_backward = (snapshot(module, module.graph) for module in (forward, backward))
    order = sorted(range(len(saved)), key=lambda index: is_tensor(saved[index]))  # sizes first

    def run_both(values: Sequence[Any]) -> Any:
        results = run_forward(values[: len(primals)])
        operands = [results[count + index] for index in order]
        return [*results[:count], *run_backward([*operands, *values[len(primals) :]])]

    history.record_function("partition", run_both)

    def check(values: Sequence[Any]) -> None:
        sizes = {symbol: values[index] for symbol, index in symbols.items()}
        history.check([*values, *(_gradient(value(node), sizes) for node in tangents)])

    return [check]
