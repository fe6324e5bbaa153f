"""Assertions of what a trace assumed, so that other inputs raise instead of going wrong."""

import itertools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch_fuser._fx.graph.nodes import aten, is_tensor, readers

_ADVICE = "Call torch_fuser.fuse again with inputs like these."
_MOST_PAIRS = 64  # an optimizer's step has thousands, and every call would check them


def assert_like_examples(graph: Graph, leaves: list[Node], fakes: list[Any], shapes: Any) -> None:
    tracer = GraphAppendingTracer(graph)

    def require(condition: Any, what: str) -> None:
        message = f"This fused module needs {what}. {_ADVICE}"
        graph.call_function(torch._assert, (condition.node, message))

    symbols: dict[Any, Proxy] = {}
    sizes = []
    for node, fake in zip(leaves, fakes):
        given = Proxy(node, tracer)
        if not isinstance(fake, torch.Tensor):
            require(given == fake, f"{node.name} to be {fake!r}")
            continue
        require(given.dtype == fake.dtype, f"{node.name} to be {fake.dtype}")
        require(given.dim() == fake.dim(), f"{node.name} to have {fake.dim()} axes")
        for axis, size in enumerate(fake.shape):
            formula = shapes.replace(size.node.expr) if isinstance(size, torch.SymInt) else size
            if getattr(formula, "is_Symbol", False) and formula not in symbols:
                symbols[formula] = given.size(axis)
            else:
                sizes.append((given.size(axis), formula, f"size {axis} of {node.name}"))

    def evaluate(formula: Any) -> Any:
        if isinstance(formula, int) or formula.is_Integer:
            return int(formula)
        return sympy_interp(PythonReferenceAnalysis, symbols, formula)

    for size, formula, name in sizes:
        described = (
            "what it was, or in step with the others" if not str(formula).isdigit() else formula
        )
        require(size == evaluate(formula), f"{name} to be {described}")
    for condition in dict.fromkeys(shapes.replace(guard.expr) for guard in shapes.guards):
        if condition.free_symbols and condition.free_symbols <= symbols.keys():
            require(evaluate(condition), f"sizes for which {condition}")


def reads_after_writes(traced: Graph) -> list[tuple[int, int]]:
    """The first few pairs of inputs of which the second is read after the first is written."""
    inputs = traced.find_nodes(op="placeholder")
    position = {node: index for index, node in enumerate(traced.nodes)}
    writes = dict.fromkeys(traced.find_nodes(op="call_function", target=aten.copy_.default))
    # Every write is made at the graph's end, so its place is where its value is computed.
    places = {write.args[0]: position[write.args[1]] for write in writes}
    last_reads = {
        node: max((position[r] for r in readers(node) if r not in writes), default=0)
        for node in inputs
        if writes and is_tensor(node)
    }
    number = {node: index for index, node in enumerate(inputs)}
    pairs = (
        (number[written], number[other])
        for written, place in places.items()
        for other, last_read in last_reads.items()
        if other is not written and last_read > place
    )
    return list(itertools.islice(pairs, _MOST_PAIRS))


def assert_distinct(graph: Graph, written: Node, other: Node) -> None:
    message = f"This fused module writes to {written.name}, so {other.name} must be another tensor."
    differ = graph.call_function(operator.is_not, (written, other))
    graph.call_function(torch._assert, (differ, message))
