"""Dynamo keeps a checkpointed function in a graph of its own. This sees through that call."""

import copy
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx._lazy_graph_module import _LazyGraphModule

from torch_fuser._fx.graph.buffers import is_higher_order


def body_of(call: Node) -> GraphModule | None:
    """The checkpointed function, if the node is its only call."""
    if not is_higher_order(call, "tag_activation_checkpoint"):
        return None
    owner, attribute = call.graph.owning_module, call.all_input_nodes[0]
    namings = call.graph.find_nodes(op="get_attr", target=attribute.target)
    is_only = sum(len(naming.users) for naming in namings) == 1
    return getattr(owner, str(attribute.target)) if is_only else None


def parameters_of(call: Node, body: GraphModule) -> dict[Node, Any]:
    """What the call gives each input of the body."""
    return dict(zip(body.graph.find_nodes(op="placeholder"), call.args[1:], strict=True))


def _bodies(module: GraphModule) -> Iterator[tuple[Node, GraphModule]]:
    for node in module.graph.nodes:
        if (body := body_of(node)) is not None:
            yield node, body
            yield from _bodies(body)


def copy_with_bodies(module: GraphModule) -> GraphModule:
    """It has graphs of its own, shares all else, and generates its code when first called."""
    copied = _LazyGraphModule(module, copy.deepcopy(module.graph))
    copied.meta = module.meta
    for call in module.graph.nodes:
        if (body := body_of(call)) is not None:
            setattr(copied, str(call.all_input_nodes[0].target), copy_with_bodies(body))
    return copied


class Bodies:
    def __init__(self, module: GraphModule) -> None:
        found = list(_bodies(module))
        self.modules = [module, *(body for _, body in found)]
        """Each comes before those that it calls."""
        self._given = {k: v for call, body in found for k, v in parameters_of(call, body).items()}

    def source(self, node: Node) -> Node:
        """The node itself, or for an input of a body, the node that computes it."""
        while isinstance(self._given.get(node), Node):
            node = self._given[node]
        return node
