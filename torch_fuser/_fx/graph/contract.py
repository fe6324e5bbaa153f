"""What every pass must keep, and the verifier that strict mode runs after each.

A pass keeps, for each value that anything but our own kernels can see, its dtype, device, shape and
strides, and which other such values it aliases. Those values are the graph's inputs and results,
and the operands of the ops that we do not generate. It writes to the same inputs, so their version
counters move alike, and it leaves other side effects in their order. Only the wait for a collective
may come later.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from torch_fuser._fx.graph.buffers import (
    aliases,
    has_effects,
    is_wait,
    is_written,
    replaces_data,
    written_operands,
)
from torch_fuser._fx.graph.fusibility import is_fusible
from torch_fuser._fx.graph.nodes import aten, hint, is_view, tensors_of, value
from torch_fuser._fx.graph.rewrite import Rewriter


@dataclass(frozen=True)
class Pass:
    """A rewrite, and the liberties that it takes beyond the contract."""

    function: Callable[..., None]
    """It takes a Rewriter."""
    restrides: Container[Any] = ()
    """The ops whose operands it may give other strides."""
    redraws: bool = False
    """Whether it changes which random numbers are drawn."""

    @property
    def name(self) -> str:
        return self.function.__name__


class ContractError(Exception):
    pass


def describe(item: Any, with_strides: bool = True) -> str:
    tensor = value(item)
    if not isinstance(tensor, torch.Tensor) or tensor.is_nested:
        return "no plain tensor"
    sizes = [*map(hint, tensor.shape)]
    text = f"{tensor.dtype}{sizes} on {tensor.device}"
    if not with_strides or tensor.layout != torch.strided or 0 in sizes:
        return text
    strides = [hint(step) if size > 1 else "any" for step, size in zip(tensor.stride(), sizes)]
    return f"{text} with strides {strides}"


def _alias_groups(named: dict[str, Any]) -> dict[str, str]:
    """For each name, the first that may share its memory."""
    first: dict[Node, str] = {}
    for name, node in named.items():
        if node not in first:
            first.update(dict.fromkeys(aliases(node), name))
    return {name: first[node] for name, node in named.items()}


def describe_interface(graph: Graph) -> dict[str, str]:
    """What the graph's caller can see, as facts that compare as text."""
    inputs = graph.find_nodes(op="placeholder")
    named = {f"input {index}": node for index, node in enumerate(inputs)}
    named |= {f"result {i}": n for i, n in enumerate(tree_leaves(graph.output_node().args))}
    adopting = [node for node in graph.nodes if replaces_data(node.target) and len(node.args) == 2]
    named |= {f"assigned value {index}": node.args[1] for index, node in enumerate(adopting)}
    named = {name: n for name, n in named.items() if isinstance(n, Node) and tensors_of(n)}
    facts = {name: describe(node) for name, node in named.items()}
    facts |= {f"the memory of {n}": f"that of {m}" for n, m in _alias_groups(named).items()}
    for index, node in enumerate(inputs):
        facts[f"the access to input {index}"] = "a write" if is_written(node) else "a read"
    effects = [n for n in graph.nodes if n.op == "call_function" and has_effects(n)]
    effects = [n for n in effects if n.target is not aten._assert_tensor_metadata.default]
    ordered = [n for n in effects if not (written_operands(n) or is_wait(n))]
    facts["the side effects"] = str([str(n.target) for n in ordered])
    facts["the number of waits for collectives"] = str(sum(map(is_wait, effects)))
    return facts


def require_same(step: str, before: dict[str, str], after: dict[str, str]) -> None:
    for subject in {**before, **after}:
        if before.get(subject) != after.get(subject):
            raise ContractError(
                f"torch_fuser: {step} changed {subject} from {before.get(subject)} to "
                f"{after.get(subject)}"
            )


class Verifier:
    """Follows one graph through its passes. It looks again only at the nodes that have changed."""

    def __init__(self, rewriter: Rewriter) -> None:
        self._rewriter = rewriter
        self._interface = describe_interface(rewriter.graph)
        self._calls = self._current_calls()

    def _current_calls(self) -> dict[Node, list[Any]]:
        return {
            node: [node.target, node.args, node.kwargs, value(node), *map(value, node._input_nodes)]
            for node in self._rewriter.graph.nodes
        }

    def verify(self, done: Pass) -> bool:
        """Returns whether the pass has changed the graph."""
        step, graph = f"the pass {done.name}", self._rewriter.graph
        before, self._calls = self._calls, self._current_calls()
        changed = [
            node
            for node, call in self._calls.items()
            if [*map(id, call)] != [*map(id, before.get(node, ()))]
        ]
        if not changed and list(before) == list(self._calls):
            return False
        try:
            graph.lint()
        except RuntimeError as error:
            raise ContractError(f"torch_fuser: {step} left a malformed graph: {error}") from error
        for node in changed:
            if isinstance(node.target, OpOverload) and not written_operands(node):
                self._propagate(step, node)
            if node.op == "call_function" and node in before and before[node][0] is node.target:
                self._compare_operands(step, node, before, node.target not in done.restrides)
        require_same(step, self._interface, describe_interface(graph))
        return True

    def _propagate(self, step: str, node: Node) -> None:
        """The result that the node claims must be the one that its op gives."""
        if "unbacked_bindings" in node.meta or not tensors_of(node):
            return
        try:
            with self._rewriter.without_guards():
                results = tree_leaves(self._rewriter.evaluate(node))
        except Exception as error:
            raise ContractError(f"torch_fuser: after {step}, {node} fails: {error}") from error
        # A kernel stores whatever strides are claimed, but a view has no choice.
        for claimed, found in zip(tree_leaves(value(node)), results):
            said, truth = (describe(each, is_view(node)) for each in (claimed, found))
            if claimed is not None and said != truth:
                raise ContractError(f"torch_fuser: after {step}, {node} is {truth}, not {said}")

    def _compare_operands(
        self, step: str, node: Node, before: dict[Node, list[Any]], with_strides: bool
    ) -> None:
        if is_view(node) or is_fusible(node, self._rewriter.options) or not tensors_of(node):
            return
        old = [before[n][3] for n in tree_leaves(before[node][1:3]) if isinstance(n, Node)]
        new = [n for n in tree_leaves((node.args, node.kwargs)) if isinstance(n, Node)]
        if len(old) == len(new):
            facts = (
                {f"operand {i} of {node}": describe(n, with_strides) for i, n in enumerate(nodes)}
                for nodes in (old, new)
            )
            require_same(step, *facts)
