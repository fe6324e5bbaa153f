"""Assertions of what a trace assumed, so that other inputs raise instead of going wrong."""

from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

_ADVICE = "Call torch_fuser.fuse again with inputs like these."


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
