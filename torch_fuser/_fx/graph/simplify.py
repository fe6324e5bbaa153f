"""Removes what a graph computes twice, or for nothing."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Graph, Node

from torch_fuser._fx.graph.nodes import (
    RESHAPES,
    aten,
    base_of,
    has_effects,
    is_random,
    is_view,
    value,
)

_IDENTITIES = (aten.detach.default, aten.alias.default)
_PLAIN_VIEWS = (*RESHAPES, aten.expand.default, aten.slice.Tensor, aten.t.default)


def remove_dead_code(graph: Graph, keep_random: bool = True) -> None:
    """An unused random op still advances the generator, which the next one sees."""
    for node in reversed(graph.nodes):
        was_checked = node.target is aten._assert_tensor_metadata.default  # while tracing
        is_kept = node.users or has_effects(node) or (keep_random and is_random(node))
        if was_checked or not is_kept:
            graph.erase_node(node)


def remove_identities(graph: Graph) -> None:
    """Only for a graph that autograd is done with, where `detach` means nothing."""
    for node in graph.nodes:
        if node.target in _IDENTITIES:
            node.replace_all_uses_with(node.all_input_nodes[0], _is_not_output)


def shorten_views(graph: Graph) -> None:
    """Skips a view that changes nothing or undoes the last. Each costs the host a microsecond."""
    for node in graph.nodes:
        if node.target not in _PLAIN_VIEWS:
            continue
        source = node.all_input_nodes[0]
        if node.target in RESHAPES and source.target in RESHAPES:
            source = source.all_input_nodes[0]
            node.update_arg(0, source)
        elif node.target is aten.t.default and source.target is aten.t.default:
            node.replace_all_uses_with(source.all_input_nodes[0], _is_not_output)
        if node.target is not aten.t.default and _has_same_shape(node, source):
            node.replace_all_uses_with(source, _is_not_output)


def remove_idle_copies(graph: Graph) -> None:
    """A dropout that does nothing leaves one, and forward would save both it and its source."""
    returned = {base_of(node) for node in graph.output_node().all_input_nodes}
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        source = node.all_input_nodes[0]
        is_private = source.op == "call_function" and not (is_view(source) or has_effects(source))
        is_alike = str(value(node).stride()) == str(value(source).stride())
        is_alike &= node.meta.get("recompute") is source.meta.get("recompute")
        if is_private and is_alike and returned.isdisjoint((node, source)):
            node.replace_all_uses_with(source)


def _has_same_shape(node: Node, other: Node) -> bool:
    """For all sizes. Comparing symbolic sizes themselves would add a guard."""
    return str(value(node).shape) == str(value(other).shape)


def _is_not_output(user: Node) -> bool:
    return user.op != "output"


def merge_duplicates(graph: Graph) -> None:
    """Computes equal calls once: each layer of a model converts the same mask, for example."""
    returned = {base_of(node) for node in graph.output_node().all_input_nodes}
    seen: dict[Any, Node] = {}
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if has_effects(node):
            seen.clear()
        elif _is_repeatable(node):
            # A checkpointed call must not stand in for one whose result is kept, or the reverse.
            checkpoint = node.meta.get("recompute"), node.meta.get("ac_graph_id")
            key = node.target, _freeze(node.args), _freeze(tuple(node.kwargs.items())), checkpoint
            first = seen.setdefault(key, node)
            # Two results that the caller gets must not share memory.
            if first is not node and not (returned and base_of(node) in returned):
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _is_repeatable(node: Node) -> bool:
    if not isinstance(node.target, OpOverload):
        return getattr(node.target, "__module__", None) == "_operator"
    return (
        node.target.namespace in ("aten", "prims")
        and "empty" not in node.target.__name__
        and not is_random(node)
        and "unbacked_bindings" not in node.meta
        and value(node) is not None
    )


def _freeze(operand: Any) -> Any:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(operand, list | tuple):
        return tuple(map(_freeze, operand))
    if isinstance(operand, torch.Tensor):
        return id(operand)
    return operand if isinstance(operand, Node) else repr(operand)
