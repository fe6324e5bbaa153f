"""Makes sure that backward finds in each saved tensor what forward left there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._functorch import partitioners
from torch.fx import Graph, Node

from torch_fuser._fx.execute.runner import strides_matter
from torch_fuser._fx.graph.buffers import accesses, aliases, is_private, is_written
from torch_fuser._fx.graph.fusibility import in_table
from torch_fuser._fx.graph.nodes import (
    argument,
    aten,
    axis_order,
    is_dense,
    is_lookup,
    is_tensor,
    readers,
    value,
)
from torch_fuser._library import native


def _described(graph: Graph, field: str) -> set[Any]:
    """The inputs that AOTAutograd's descriptions of the results name in that field."""
    descriptions = map(_outermost, graph.output_node().meta.get("desc", ()))
    return {getattr(description, field, None) for description in descriptions} - {None}


def _outermost(description: Any) -> Any:
    """For a tensor inside a subclass, that of the subclass."""
    while hasattr(description, "base"):
        description = description.base
    return description


def _reads_in_backward(user: Node, node: Node) -> bool:
    if user.target is aten.native_layer_norm_backward.default and argument(user, "bias") is node:
        return False  # it is passed only to say that there is one
    return user.meta.get("partitioner_tag") == "is_backward" or partitioners.must_recompute(user)


def mark_volatile_inputs(joint: Graph, static: list[int]) -> None:
    """Marks the inputs that may have changed by the time of backward, unnoticed by autograd.

    Forward may write to one. And parameters, buffers and tables are updated through `.data`, which
    is harmless in eager if its backward does not read them. So this runs before any pass does.
    """
    written, differentiated = _described(joint, "mutated_input"), _described(joint, "grad_of")
    for index, node in enumerate(joint.find_nodes(op="placeholder")):
        if not is_tensor(node) or partitioners._is_tangent(node):
            continue
        description, users = _outermost(node.meta.get("desc")), accesses(node)
        is_table = any(map(is_lookup, users))
        is_state = index in static or description not in differentiated or is_table
        is_saved_by_eager = any(_reads_in_backward(user, node) for user in users)
        node.meta["volatile"] = (
            description in written or is_written(node) or (is_state and not is_saved_by_eager)
        )


def protect_saved(forward: Graph, backward: Graph, returned: int) -> None:
    """Saves a copy of each volatile input, and marks what backward may overwrite."""
    results: list[Any] = list(forward.output_node().args[0])  # type: ignore[arg-type]
    in_backward = {node.name: node for node in backward.find_nodes(op="placeholder")}
    start = next(node for node in forward.nodes if node.op != "placeholder")
    saved = frozenset(results[returned:]) - frozenset(results[:returned])
    for index, node in enumerate(results):
        twin = in_backward.get(node.name) if index >= returned and is_tensor(node) else None
        if twin is None or is_written(twin):
            continue
        twin.meta = twin.meta | {"private": is_private(node, saved)}
        is_write = node.target is aten.copy_.default
        if not is_write and any(alias.meta.get("volatile") for alias in aliases(node)):
            with forward.inserting_before(start if node.op == "placeholder" else node.next):
                results[index] = forward.call_function(aten.clone.default, (node,))
            with value(node).fake_mode:
                results[index].meta = node.meta | {"val": value(node).clone(), "volatile": False}
    forward.output_node().args = (tuple(results),)


class InputLayouts:
    """Gives backward's inputs the strides that they were traced with.

    A gradient can come with any, and so can what a saved-tensor hook returns, as an offloader does.
    """

    def __init__(self, backward: Graph) -> None:
        self._strides: dict[int, tuple[int, ...]] = {}
        self._orders: list[tuple[int, list[int]]] = []  # where sizes are symbolic
        for index, node in enumerate(backward.find_nodes(op="placeholder")):
            if not is_tensor(node) or value(node).layout != torch.strided:
                continue
            tensor, is_tangent = value(node), partitioners._is_tangent(node)
            if not is_tangent and (is_written(node) or not self._is_relied_on(node)):
                continue
            if not tensor._has_symbolic_sizes_strides:
                self._strides[index] = tensor.stride()
            elif is_dense(tensor) and not is_tangent:  # AOTAutograd sees to that
                self._orders.append((index, axis_order(tensor)))

    @staticmethod
    def _is_relied_on(node: Node) -> bool:
        """Our kernels take any strides, and so does a matmul."""
        others = (reader.target for reader in readers(node) if not in_table(reader.target))
        return strides_matter(node) or any(target is not aten.mm.default for target in others)

    def make_restorer(self) -> Callable[[list[Any]], None]:
        find_others = native.ExpectedStrides(self._strides).find_others

        def restore(inputs: list[Any]) -> None:
            for index in find_others(inputs):
                inputs[index] = _with_strides(inputs[index], self._strides[index])
            for index, order in self._orders:
                if not (x := inputs[index]).permute(order).is_contiguous():
                    settings = {"dtype": x.dtype, "device": x.device}
                    inputs[index] = torch.empty_permuted(x.shape, order, **settings).copy_(x)

        return restore


def _with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    if all(size == 1 or old == new for size, old, new in zip(x.shape, x.stride(), strides)):
        return x
    result = x.new_empty_strided(x.shape, strides)
    if 0 not in strides:
        return result.copy_(x)
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in strides)
    result[once].copy_(x[once])
    return result
