"""Turns the copies that end a functionalized graph back into writes of what changed.

new = slice_scatter(cache, keys, 2, 7, 8)        copy_(slice(cache, 2, 7, 8), keys)
out = attention(q, new)                    =>    out = attention(q, cache)
copy_(cache, new)
"""

from typing import Any

from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from torch_fuser._fx.graph.buffers import accesses, aliases, is_input, is_written
from torch_fuser._fx.graph.fusibility import SMALL_PRODUCT, is_fusible
from torch_fuser._fx.graph.nodes import argument, aten, base_of, is_view, layout_of, numel, value
from torch_fuser._fx.graph.rewrite import Rewriter, erase_unused
from torch_fuser._options import Options

WRITTEN_TO = "written_to"  # in the meta of a scatter into an input, if it still has readers
_COPIES = (aten.clone.default, aten._to_copy.default, aten.mul.Scalar)
_MATMULS = (aten.mm.default, aten.mm.dtype, aten.addmm.default)
_VIEW_OF_SCATTER = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.index_fill.int_Scalar: aten.index_fill_.int_Scalar,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}


def _call(graph: Graph, target: Any, args: Any, kwargs: Any = None) -> Node:
    node = graph.call_function(target, tuple(args), kwargs)
    with value(args[0]).fake_mode:
        is_write = target._schema.is_mutable
        node.meta["val"] = value(args[0]) if is_write else target(*map_arg(args, value))
    return node


def _is_view_of(node: Any, view: Node) -> bool:
    """Whether the node takes the same views of the same tensor."""
    while node is not view:
        if not isinstance(node, Node) or not is_view(view) or node.target is not view.target:
            return False
        if node.args[1:] != view.args[1:]:
            return False
        node, view = node.args[0], view.all_input_nodes[0]
    return True


def _write(graph: Graph, destination: Node, source: Any) -> None:
    """Emits `destination.copy_(source)`, narrowed to the part in which the two differ."""
    while source.args and _is_view_of(source.args[0], destination):
        if source.target in _VIEW_OF_SCATTER and not source.kwargs:
            view = _VIEW_OF_SCATTER[source.target]
            destination = _call(graph, view, (destination, *source.args[2:]))
            source = source.args[1]
        elif source.target is aten.copy.default:
            source = source.args[1]
            break
        else:
            break
    _call(graph, aten.copy_.default, (destination, source))


def _updates(write: Node) -> list[Node]:
    """The chain of partial updates that leads from the destination to the source, if one does."""
    chain: list[Node] = []
    node: Any = write.args[1]
    while node.target in _VIEW_OF_SCATTER or node.target in _IN_PLACE:
        chain.append(node)
        node = node.args[0]
    return chain[::-1] if node is write.args[0] else []


def _can_update_in_place(write: Node, updates: list[Node], position: dict[Node, int]) -> bool:
    """Each version of the tensor must be done with when the next one is made."""
    for old, update in zip([write.all_input_nodes[0], *updates], updates):
        if any(r is not write and position.get(r, 0) > position[update] for r in accesses(old)):
            return False
        operands: list[Node] = []
        map_arg((update.args[1:], update.kwargs), operands.append)
        if not set(aliases(old)).isdisjoint(operands):
            return False
    is_returned = any(user.op == "output" for user in accesses(updates[-1]))
    return not is_returned and value(updates[-1]).stride() == value(write.args[0]).stride()


def _is_kernels_scatter(update: Node, options: Options) -> bool:
    if update.target not in _IN_PLACE or not is_fusible(update, options):
        return False
    if update.target is aten.index_put.default and not _is_plain_put(update):
        return False
    return bool(value(update).is_floating_point() or value(update).element_size() >= 4)  # atomics


def _kernel_updates_in_place(write: Node, updates: list[Node], options: Options) -> bool:
    """A region does, for a lone scatter into a tensor that it reads in no other way."""
    is_alone = len(updates) == 1 and set(accesses(write.all_input_nodes[0])) == {updates[0], write}
    return is_alone and _is_kernels_scatter(updates[0], options)


def _is_plain_put(node: Node) -> bool:
    indices = [value(index) for index in argument(node, "indices") if index is not None]
    return not argument(node, "accumulate") and all(i.element_size() >= 4 for i in indices)


def _feeds_small_products(update: Node, write: Node) -> bool:
    """As a cache does. They can then be in its region, and so in one chain of launches with it."""
    pending, found = [user for user in update.users if user is not write], False
    while pending:
        node = pending.pop()
        if node.target in _COPIES or is_view(node):
            pending += node.users
        elif SMALL_PRODUCT in node.meta:
            found = True
        else:
            return False
    return found


def read_written_tensors(updates: list[Node]) -> None:
    """Their readers, which are in another region after all, read the written tensor instead."""
    for update in updates:
        destination = update.meta.pop(WRITTEN_TO)
        update.replace_all_uses_with(
            destination, lambda user: user.target is not aten.copy_.default
        )


def restore_writes(rewriter: Rewriter) -> None:
    graph = rewriter.graph
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    position = {node: index for index, node in enumerate(graph.nodes)} if writes else {}
    for write in writes:
        destination, source = write.args[:2]
        # The graph's output, being last, sees every write either way.
        others = accesses(destination) + (accesses(source) if is_written(source) else [])
        others = [user for user in others if user is not write and user.op != "output"]
        updates = _updates(write)
        if destination.op != "placeholder" or is_input(source):
            pass
        elif updates and _can_update_in_place(write, updates, position):
            is_fused = _kernel_updates_in_place(write, updates, rewriter.options)
            for update in updates:
                with graph.inserting_before(update):
                    if update.target not in _IN_PLACE:
                        _write(graph, destination, update)
                    elif not is_fused:
                        _call(graph, _IN_PLACE[update.target], update.args, update.kwargs)
                if is_fused and _feeds_small_products(update, write):
                    update.meta[WRITTEN_TO] = destination
                else:
                    update.replace_all_uses_with(destination)
                if is_fused:
                    with graph.inserting_after(update):
                        _call(graph, aten.copy_.default, (destination, update))
            write.replace_all_uses_with(destination)
            graph.erase_node(write)
            continue
        elif all(node in position for node in others):
            # As early as it can be, the write joins the region that computes its value.
            last = max([source, *others], key=position.__getitem__)
            if position[last] < position[write]:
                last.append(write)
                position[write] = position[last]
        write.replace_all_uses_with(destination)
    if writes:
        erase_unused(graph)


def scatter_into_matmuls(rewriter: Rewriter) -> None:
    """A scatter copies its base, but not if that is cuBLAS's result and has no other reader."""
    graph, options = rewriter.graph, rewriter.options
    for update in () if options.keeps_autograd else list(graph.nodes):
        if not _is_kernels_scatter(update, options):
            continue
        base, *others = tree_leaves((update.args, update.kwargs))
        product = base_of(base)
        if (
            product.target in _MATMULS
            and not is_fusible(product, options)
            and accesses(product) == [update]
            and not any(other in aliases(product) for other in others)
            and layout_of(value(base)) == layout_of(value(update))
            and statically_known_true(value(base).storage_offset() == 0)
            and 2 * numel(value(base)) > numel(value(product))
        ):
            update.replace_all_uses_with(base)
            with graph.inserting_after(update):
                _call(graph, aten.copy_.default, (base, update))
