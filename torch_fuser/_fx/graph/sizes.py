"""Computes symbolic sizes from the graph's inputs.

A traced graph asks whichever tensor is at hand for a size. That would keep the tensor alive, or
make a kernel store it, for a number that is known from the start.
"""

import functools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_fuser._fx.graph.nodes import aten, is_size_query, is_tensor, value
from torch_fuser._fx.graph.rewrite import Rewriter


def _formula(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else None


class Sizes:
    """Makes nodes for symbolic sizes, where the graph is inserting."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        inputs = [node for node in graph.find_nodes(op="placeholder") if "tangent" not in node.name]
        self._known: dict[Any, Node] = {_formula(value(node)): node for node in inputs}
        self._axes = {
            _formula(size): (node, axis)
            for node in reversed(inputs)
            if is_tensor(node) and not value(node).is_nested
            for axis, size in enumerate(value(node).shape)
        }

    def _call(self, target: Any, *args: Any) -> Node:
        node = self._graph.call_function(target, args)
        is_size = target is aten.sym_size.int
        node.meta["val"] = value(args[0]).size(args[1]) if is_size else target(*map(value, args))
        return node

    def build(self, formula: Any) -> Any:
        """Raises KeyError for a size that depends on data, or that is not a polynomial."""
        if formula.is_Integer:
            return int(formula)
        if formula not in self._known:
            if formula in self._axes:
                self._known[formula] = self._call(aten.sym_size.int, *self._axes[formula])
            else:
                terms = formula.args
                if formula.is_Pow and terms[1].is_Integer and terms[1] > 0:
                    terms = [terms[0]] * int(terms[1])
                elif not (formula.is_Add or formula.is_Mul):
                    raise KeyError(formula)
                combine = functools.partial(
                    self._call, operator.add if formula.is_Add else operator.mul
                )
                self._known[formula] = functools.reduce(combine, map(self.build, terms))
        return self._known[formula]


def compute_sizes_from_inputs(rewriter: Rewriter) -> None:
    graph = rewriter.graph
    queries = [node for node in graph.nodes if is_size_query(node)]
    if not queries:
        return
    sizes = Sizes(graph)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for query in queries:
            formula = _formula(value(query))
            if formula is None or formula.is_Integer:
                continue
            try:
                query.replace_all_uses_with(sizes.build(formula))
            except KeyError:
                continue
