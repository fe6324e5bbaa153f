"""Lets custom ops and Triton kernels write in place, and gives them the strides that they ask for.

Functionalization has each of them write to a copy:

    new = auto_functionalized(append_row, cache, row)       append_row(cache, row)
    total = sum(new)                                   =>   total = sum(cache)
    copy_(cache, new)
"""

import operator
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map

from torch_fuser._fx.graph.buffers import accesses, aliases, is_higher_order, is_input
from torch_fuser._fx.graph.nodes import (
    SYMBOLIC,
    aten,
    hint,
    is_dense,
    is_expanded,
    is_tensor,
    value,
)
from torch_fuser._fx.graph.rewrite import Rewriter


class WantsContiguous:
    """Holds the ops that are tagged so."""

    def __contains__(self, op: object) -> bool:
        return torch.Tag.needs_contiguous_strides in getattr(op, "tags", ())


def give_contiguous_operands(rewriter: Rewriter) -> None:
    """Any other op gets eager's strides, which no pass changes."""
    for node in rewriter.graph.nodes:
        if node.target in WantsContiguous():
            for source in filter(is_tensor, node.all_input_nodes):
                if not value(source).is_contiguous():
                    copy = rewriter.call(node, torch.Tensor.contiguous, source)
                    node.replace_input_with(source, copy)


def _results(call: Node, key: Any) -> list[Node]:
    return [user for user in call.users if user.target is operator.getitem and user.args[1] == key]


def _can_write(call: Node, operand: Node, key: Any, position: dict[Node, int]) -> bool:
    """Whether the call may leave its result `key` in the operand's own memory."""
    shared = set(aliases(operand))
    given = [node for node in tree_leaves(call.kwargs) if isinstance(node, Node) and node in shared]
    later = [user for user in accesses(operand) if position.get(user, 0) > position[call]]
    if len(given) > 1 or is_expanded(value(operand)):
        return False
    if not is_input(operand):
        return not later
    # An input's old value may go only if the graph replaces it anyway, and not too early.
    if len(later) != 1 or later[0].target is not aten.copy_.default:
        return False
    uses = [user for result in _results(call, key) for user in accesses(result)]
    is_replaced = later[0].args[0] is operand and later[0].args[1] not in shared
    return is_replaced and all(position[user] <= position[later[0]] for user in uses)


def _copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone() if is_dense(x) else aten.copy(x.new_empty_strided(x.shape, x.stride()), x)


def _call_op(op: OpOverload, offsets: list[Any], **named: Any) -> Any:
    """The op's own results, and then the bases of the views that it writes to.

    PyTorch recorded where each view starts in the storage, and each base at its traced offset. But
    no guard covers an input's offset, so the views are taken relative to their bases.
    """
    bases = named.pop("_all_bases")
    names, types = auto_functionalize.get_mutable_args(op)

    def take(view: Any) -> Any:
        if not isinstance(view, auto_functionalize.AsStridedViewInfo):
            return view and view.regenerate_view(bases)
        start = view.storage_offset - offsets[view.base_index]
        first = bases[view.base_index].as_strided([start + 1], [1])[start]
        return first.as_strided(view.size, view.stride)

    views = auto_functionalize.read_view_information_from_args(names, types, named, bases)
    results = op(**named, **tree_map(take, views))
    return *(results if isinstance(results, tuple) else [results]), *bases


def _traced_offset(base: Node) -> Any:
    """An integer, or the node that has the same symbol."""
    offset = value(base).storage_offset()
    if not isinstance(offset, torch.SymInt):
        return offset
    numbers = (node for node in base.graph.nodes if isinstance(value(node), torch.SymInt))
    return next((node for node in numbers if str(value(node)) == str(offset)), hint(offset))


def _inline_op(rewriter: Rewriter, call: Node, position: dict[Node, int]) -> Any:
    named: dict[str, Any] = dict(call.kwargs)
    bases = named["_all_bases"]
    named["_all_bases"] = [
        base if _can_write(call, base, key, position) else rewriter.call(call, _copy, base)
        for key, base in enumerate(bases, len(value(call)) - len(bases))
    ]
    offsets = [*map(_traced_offset, bases)]
    return rewriter.insert(call, *rewriter.trace(_call_op, (call.args[0], offsets), named))


def _inline_kernel(rewriter: Rewriter, call: Node, position: dict[Node, int]) -> Any:
    settings: dict[str, Any] = dict(call.kwargs)
    names, operands = settings.pop("tensors_to_clone"), dict(settings["kwargs"])
    for name in [name for name in names if not _can_write(call, operands[name], name, position)]:
        operands[name] = rewriter.call(call, _copy, operands[name])
    with rewriter.graph.inserting_before(call):
        launch = rewriter.graph.call_function(
            triton_kernel_wrapper_mutation, (), settings | {"kwargs": operands}
        )
    launch.meta = call.meta | {"val": None, "written": list(names)}
    return operands


def _can_trace(call: Node) -> bool:
    """Tracing it again must make no new symbols, and has no stand-in for an object."""
    kinds = (torch.Tensor, int, float, *SYMBOLIC)
    return (
        isinstance(call.args[0], OpOverload)
        and not call.meta.get("unbacked_bindings")
        and all(isinstance(value(source), kinds) for source in call.all_input_nodes)
    )


def write_in_place(rewriter: Rewriter) -> None:
    graph = rewriter.graph
    position = {node: index for index, node in enumerate(graph.nodes)}
    for call in position:
        if is_higher_order(call, "triton_kernel_wrapper_functional"):
            results = _inline_kernel(rewriter, call, position)
        elif is_higher_order(call, "auto_functionalized_v2") and _can_trace(call):
            results = _inline_op(rewriter, call, position)
        else:
            continue
        for user in list(call.users):
            if results[user.args[1]] is not None:
                user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        graph.erase_node(call)
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if write.args[0] is write.args[1]:
            write.replace_all_uses_with(write.all_input_nodes[0])
            graph.erase_node(write)
