"""Who else may read or write a value's memory.

Every pass that merges, folds, recomputes, reorders or overwrites asks here. The answers come from
the ops' schemas and never from version counters, which `.data` and list ops bypass. A call that has
no schema, and that we do not know, is taken to write, keep and return all its operands.

Two inputs count as two buffers. A call in which they are one is caught by `guards.py`.
"""

import operator
from collections.abc import Iterator
from typing import Any

from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import Node

from torch_fuser._fx.graph.nodes import aten, is_size_query, is_view, tensors_of

# Once functionalized, these write to no operand and return none.
_FUNCTIONAL = frozenset(
    """associative_scan auto_functionalized auto_functionalized_v2 cond flex_attention
    flex_attention_backward graphsafe_run_with_rng_state invoke_subgraph map_impl
    run_and_save_rng_state run_with_rng_state scan triton_kernel_wrapper_functional while_loop
    while_loop_stack_output with_effects""".split()  # noqa: SIM905
)
_WAIT = "_c10d_functional::wait_tensor"
# These return their first operand's memory, although their schemas do not say so.
_UNDECLARED_VIEWS = frozenset({"aten::unsafe_split", "aten::unsafe_split_with_sizes", _WAIT})
_OURS = ("fuser::run", "fuser::run_", "fuser::_run_each", "fuser::uniform")


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    """The tensors, or the nodes, that a call writes to."""
    written = []
    for position, parameter in enumerate(op._schema.arguments):
        if parameter.alias_info and parameter.alias_info.is_write:
            given = args[position] if position < len(args) else kwargs.get(parameter.name)
            items = given if isinstance(given, list | tuple) else [given]
            written += [item for item in items if item is not None]
    return written


def _is_unknown(node: Node) -> bool:
    if node.op in ("placeholder", "get_attr", "output") or node.target is operator.getitem:
        return False
    if isinstance(node.target, HigherOrderOperator):
        return node.target.name() not in _FUNCTIONAL
    return not isinstance(node.target, OpOverload)


def _tensor_operands(node: Node) -> list[Node]:
    return [source for source in node.all_input_nodes if tensors_of(source)]


def written_operands(node: Node) -> list[Node]:
    if isinstance(node.target, OpOverload):
        is_mutable = node.target._schema.is_mutable
        return written_arguments(node.target, node.args, node.kwargs) if is_mutable else []
    if "written" in node.meta:  # a Triton kernel, whose code PyTorch has read
        operands: Any = node.kwargs["kwargs"]
        return [operands[name] for name in node.meta["written"]]
    return _tensor_operands(node) if _is_unknown(node) else []


def _shared_operands(node: Node) -> list[Node]:
    """The operands whose memory the result may be."""
    if is_view(node):
        return node.all_input_nodes[:1]
    if node.target is operator.getitem:
        return [source for source in node.all_input_nodes if _shared_operands(source)]
    if isinstance(node.target, OpOverload):
        if node.target._schema.name in _UNDECLARED_VIEWS:
            return node.all_input_nodes[:1]
        returns_alias = any(result.alias_info for result in node.target._schema.returns)
        return written_operands(node) if returns_alias else []
    return _tensor_operands(node) if _is_unknown(node) and tensors_of(node) else []


def aliases(node: Node) -> list[Node]:
    """All values that may share the node's memory, or that of any of its several results."""
    found = {node: None} | {user: None for user in node.users if user.target is operator.getitem}
    pending = list(found)
    while pending:
        current = pending.pop()
        near = _shared_operands(current)
        near += [user for user in current.users if current in _shared_operands(user)]
        if current.target is operator.getitem:  # one result may be taken out twice
            near += [user for user in current.all_input_nodes[0].users if user.args == current.args]
        for other in near:
            if other not in found:
                found[other] = None
                pending.append(other)
    return list(found)


def _uses(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each call that touches the memory, and the alias that it is given."""
    for alias in aliases(node):
        for user in alias.users:
            if not (is_view(user) or is_size_query(user) or user.target is operator.getitem):
                yield user, alias


def accesses(node: Node) -> list[Node]:
    """The calls that read or write the memory through any alias, and the output if it has one."""
    return list(dict.fromkeys(user for user, _ in _uses(node)))


def is_written(node: Node) -> bool:
    return any(alias in written_operands(user) for user, alias in _uses(node))


def replaces_data(op: Any) -> bool:
    """Whether it is `x.data = y`, for which newer releases have an op of its own."""
    return isinstance(op, OpOverload) and op._schema.name in (
        "aten::set_",
        "aten::shallow_copy_data_",
    )


def _keeps_operands(node: Node) -> bool:
    """`x.data = y` does, and so may another library's op that writes, such as accumulate_grad_."""
    if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
        return replaces_data(node.target) or not is_pytorchs_or_ours(node)
    return node.op == "output" or _is_unknown(node)


def is_kept(node: Node) -> bool:
    """Whether somebody may hold the memory after the graph has run."""
    return any(_keeps_operands(user) for user in accesses(node))


def is_input(node: Node) -> bool:
    return any(alias.op in ("placeholder", "get_attr") for alias in aliases(node))


def is_pytorchs_or_ours(node: Node) -> bool:
    """Such an op works on the current stream, takes any strides, and remembers no address."""
    if node.target is operator.getitem:
        return is_pytorchs_or_ours(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and (
        node.target.namespace in ("aten", "prims") or node.target._schema.name in _OURS
    )


def is_private(node: Node, saved: frozenset[Node] = frozenset()) -> bool:
    """Whether our own steps allocated the memory, and it never leaves them.

    Only such memory may be overwritten: any other may still be read on another stream. Forward's
    output may hold the `saved` values, and the inputs of backward that they become are marked.
    """
    return all(
        alias.meta.get("private") if alias.op == "placeholder" else is_pytorchs_or_ours(alias)
        for alias in aliases(node)
    ) and all(
        alias in saved
        if user.op == "output"
        else is_pytorchs_or_ours(user) and not _keeps_operands(user)
        for user, alias in _uses(node)
    )


def strides_are_seen(node: Node) -> bool:
    """Whether the caller, another library's op or `as_strided` can tell the value's strides."""
    by_strides = (aten.as_strided.default, aten.as_strided_scatter.default, aten.sym_stride.int)
    # The results of these have the strides of their first operand, gaps included.
    alike = (aten.copy.default, aten.slice_scatter.default, aten.select_scatter.default)
    return any(
        user.target in by_strides
        or not is_pytorchs_or_ours(user)
        or (
            (is_view(user) or (user.target in alike and user.args[0] is node))
            and strides_are_seen(user)
        )
        for user in node.users
    )


def is_higher_order(node: Node, *names: str) -> bool:
    return isinstance(node.target, HigherOrderOperator) and node.target.name() in names


def is_wait(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.name == _WAIT


def is_collective(node: Node) -> bool:
    """One outside c10d, such as DTensor's all-to-all, is known by naming a process group."""
    if not isinstance(node.target, OpOverload) or is_wait(node):
        return False
    names_group = any(each.name == "group_name" for each in node.target._schema.arguments)
    return names_group or node.target.namespace.endswith("c10d_functional")


def has_effects(node: Node) -> bool:
    if is_collective(node) or is_wait(node):
        return True  # every rank must make the same calls in the same order
    if isinstance(node.target, OpOverload) and node.target._schema.name == "fuser::_run_each":
        return bool(node.args[1])  # its list of written tensors
    is_writing = isinstance(node.target, HigherOrderOperator) and bool(written_operands(node))
    return is_writing or node.is_impure(impure_random=False)
