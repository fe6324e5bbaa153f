"""What a compiled graph assumes beyond Dynamo's guards. A call that differs runs in eager."""

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import free_symbols, is_nested_int

from torch_fuser._fx.optimize.constants import example_of
from torch_fuser._library import native
from torch_fuser._overlaps import true_overlaps

_GROWING = (operator.add, operator.sub, operator.mul, operator.pow, operator.lshift, operator.neg)
_GREATEST_SIZE = 2**31


def integers_fit(graph: Graph) -> bool:
    """Whether Python's integer arithmetic in Dynamo's graph stays within our 64 bits.

    Asking adds guards, so a later call with greater numbers is compiled again.
    """
    sizes = {
        symbol: _GREATEST_SIZE
        for example in map(example_of, graph.find_nodes(op="placeholder"))
        if isinstance(example, Tensor) and not example.is_nested
        for symbol in free_symbols(example.shape)
    }
    for node in graph.nodes:
        number = example_of(node)
        may_be_large = node.target in _GROWING or node.op == "placeholder"
        is_integer = isinstance(number, torch.SymInt) and not is_nested_int(number)
        if may_be_large and is_integer and number.node.has_hint():
            bound = number.node.expr.xreplace(sizes)
            is_safe = not getattr(bound, "free_symbols", None) and abs(bound) < 2**63
            if not is_safe and not -(2**63) <= number < 2**63:
                return False
    return True


def guard_calls(
    compiled: Callable[..., Any], module: Any, examples: Sequence[Any], written: list[bool]
) -> Callable[..., Any]:
    """`module` is Dynamo's graph, and `written` says which of its inputs it writes to."""
    # AOTAutograd has traced for the examples that it knew to be aliases, and no others.
    traced = [
        (first, second, distance)
        for first, second, distance in native.find_overlaps(tuple(examples), written)
        if torch._C._is_alias_of(examples[first], examples[second])  # type: ignore[attr-defined]
    ]
    # It takes those again from their storage, at the offsets that they had.
    offsets = {index: examples[index].storage_offset() for *pair, _ in traced for index in pair}
    writes = any(written)

    def overlaps_as_traced(inputs: tuple[Any, ...]) -> bool:
        found = native.find_overlaps(inputs, written)
        if not traced:
            return not (found and true_overlaps(inputs, found))
        return found == traced and all(
            inputs[i].storage_offset() == at for i, at in offsets.items()
        )

    def call(*inputs: Any) -> Any:
        if writes and torch._C._current_graph_task_id() >= 0 and torch.is_grad_enabled():
            warnings.warn(
                "torch_fuser: a checkpoint runs a compiled graph to its end a second time, so the "
                "graph repeats all its writes, also those that eager would stop before.",
                stacklevel=1,
            )
        if forward_ad._current_level >= 0 and any(map(_has_tangent, inputs)):
            reason = "an input has a forward-mode tangent"
        elif writes and not overlaps_as_traced(inputs):
            reason = "a written input overlaps the others differently than when it was compiled"
        else:
            return compiled(*inputs)
        native.count_declined()
        warnings.warn(f"torch_fuser: a call of a graph runs in eager, since {reason}", stacklevel=1)
        return module(*inputs)

    return call


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None
