"""Removes what a graph computes twice, or for nothing."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node

from torch_fuser._fx.graph.buffers import has_effects, is_input, is_kept, is_written
from torch_fuser._fx.graph.nodes import RESHAPES, aten, is_random, is_view, value
from torch_fuser._fx.graph.rewrite import Rewriter, erase_unused

_IDENTITIES = (aten.detach.default, aten.alias.default)
_PLAIN_VIEWS = (*RESHAPES, aten.expand.default, aten.slice.Tensor, aten.t.default)


def remove_dead_code(rewriter: Rewriter) -> None:
    erase_unused(rewriter.graph)


def remove_identities(rewriter: Rewriter) -> None:
    """Only for a graph that autograd is done with, where `detach` means nothing."""
    for node in () if rewriter.options.keeps_autograd else rewriter.graph.nodes:
        if node.target in _IDENTITIES:
            node.replace_all_uses_with(node.all_input_nodes[0], _is_not_output)


def shorten_views(rewriter: Rewriter) -> None:
    """Skips a view that changes nothing or undoes the last. Each costs the host a microsecond."""
    for node in rewriter.graph.nodes:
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


def remove_idle_copies(rewriter: Rewriter) -> None:
    """A dropout that does nothing leaves one, and forward would save both it and its source."""
    for node in rewriter.graph.find_nodes(op="call_function", target=aten.clone.default):
        source = node.all_input_nodes[0]
        is_alike = str(value(node).stride()) == str(value(source).stride())
        is_alike &= node.meta.get("recompute") is source.meta.get("recompute")
        # The caller may edit a result, and backward may need the copy as it was.
        is_ours = not (is_view(source) or is_input(source) or is_kept(source))
        if is_alike and is_ours and _may_share(source, node):
            node.replace_all_uses_with(source)


def _may_share(staying: Node, going: Node) -> bool:
    """Whether nobody could tell that two equal values have become one buffer."""
    return not is_kept(going) and (is_view(going) or not (is_written(staying) or is_written(going)))


def _has_same_shape(node: Node, other: Node) -> bool:
    """For all sizes. Comparing symbolic sizes themselves would add a guard."""
    return str(value(node).shape) == str(value(other).shape)


def _is_not_output(user: Node) -> bool:
    return user.op != "output"


def merge_duplicates(rewriter: Rewriter) -> None:
    """Computes equal calls once: each layer of a model converts the same mask, for example."""
    seen: dict[Any, Node] = {}
    for node in rewriter.graph.nodes:
        if node.op != "call_function":
            continue
        if has_effects(node):
            seen.clear()
        elif _is_repeatable(node):
            # A checkpointed call must not stand in for one whose result is kept, or the reverse.
            checkpoint = node.meta.get("recompute"), node.meta.get("ac_graph_id")
            key = node.target, _freeze(node.args), _freeze(tuple(node.kwargs.items())), checkpoint
            first = seen.setdefault(key, node)
            if first is not node and _may_share(first, node):
                node.replace_all_uses_with(first)
                rewriter.graph.erase_node(node)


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
