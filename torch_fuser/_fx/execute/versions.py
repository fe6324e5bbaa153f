"""Gives results that share memory one version counter, as views have in eager.

The runner takes its views below autograd. Without this, a caller could edit the view that it was
given, and backward would read the edited buffer that forward saved, with no error.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_fuser._fx.execute.runner import BoxedFunction, boxed
from torch_fuser._fx.graph.buffers import aliases
from torch_fuser._fx.graph.nodes import is_tensor


def _with_counter_of(owner: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    shared = owner.detach()
    shared.data = view
    return shared


@dataclass
class SharedCounters:
    """Pairs of a result's position, and that of the input or the result whose counter it gets."""

    of_inputs: list[tuple[int, int]]
    of_results: list[tuple[int, int]]

    def around(self, run: BoxedFunction) -> BoxedFunction:
        of_inputs, of_results = self.of_inputs, self.of_results
        if not (of_inputs or of_results):
            return run

        def call(values: list[Any]) -> Any:
            owners = [(index, values[position]) for index, position in of_inputs]
            results = run(values)
            if not torch.is_inference_mode_enabled():
                for index, owner in owners + [
                    (index, results[other]) for index, other in of_results
                ]:
                    results[index] = _with_counter_of(owner, results[index])
            return results

        return boxed(call)


def find_shared_counters(graph: Graph, returned: int | None) -> SharedCounters:
    """The caller gets the first `returned` results, or all. The others are saved for backward."""
    inputs = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    results: Any = graph.output_node().args[0]
    returned = len(results) if returned is None else returned
    first: dict[Node, int] = {}
    of_inputs, of_results = [], []
    for index, node in enumerate(results):
        if not is_tensor(node) or node in inputs:
            continue
        shared = aliases(node)
        if owner := next((alias for alias in shared if alias in inputs), None):
            if index >= returned:  # AOTAutograd takes the caller's views of inputs again
                of_inputs.append((index, inputs[owner]))
        elif node not in first:
            first.update(dict.fromkeys(shared, index))
        elif first[node] < returned and results[first[node]] is not node:
            of_results.append((index, first[node]))
    return SharedCounters(of_inputs, of_results)
