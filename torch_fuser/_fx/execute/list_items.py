"""Finds the items of lists in a graph, and an order in which whole lists can run at once.

`decompose/foreach.py` has left one op for each tensor. The ops that belong to one position of the
lists form a *lane*, which also takes in the elementwise ops around it, such as the casts of a list
comprehension. A lane is cut into *stages* wherever a value leaves it and comes back, as a norm does
in clipping. One stage of one lane is an *item*:

    depth 2    norm(g0)                 norm(g1)                 ...
    depth 1    scale = 1 / norm(stack(...)), which is in no lane
               g0 * scale, adam(p0)     g1 * scale, adam(p1)     ...

The depth counts down to the graph's end, and each op runs as late as it can, so that what does not
wait for the scale is not stored. At one depth the other ops run first, in their old order, and no
item depends on another. Lanes only decide what is fused: any choice of them gives a valid order.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from torch_fuser._fx.graph.buffers import has_effects
from torch_fuser._fx.graph.fusibility import family_of, is_fusible
from torch_fuser._fx.graph.nodes import aten, is_dense, is_tensor, layout_of, numel, value
from torch_fuser._library import native
from torch_fuser._options import Options

_ELEMENTWISE = ("pointwise", "activation", "cast")
_FILLS = (aten.zero, aten.zeros_like, aten.ones_like, aten.full_like, aten.fill)
_TOTALS = (
    *(aten.sum, aten.mean, aten.prod, aten.amax, aten.amin, aten.max, aten.min),
    *(aten.any, aten.all, aten.linalg_vector_norm),
)


def is_vector(node: Node) -> bool:
    """Whether it is a tensor that a list's kernel takes as a flat vector: any but a 0-dim one."""
    return is_tensor(node) and value(node).dim() > 0


def is_total(node: Node) -> bool:
    """Whether it reduces a whole tensor, in words that hold for any rank."""
    op: Any = node.target
    if family_of(op) != "reduction" or op.overloadpacket not in _TOTALS or is_vector(node):
        return False
    given = dict(zip((each.name for each in op._schema.arguments), node.args), **node.kwargs)
    return given.get("dim") in (None, []) and not given.get("keepdim")


def _fits_in_lane(node: Node, options: Options) -> bool:
    family = family_of(node.target)
    is_fill = family == "factory" and node.target.overloadpacket in _FILLS  # type: ignore[union-attr]
    if not (is_tensor(node) and (family in _ELEMENTWISE or is_fill or is_total(node))):
        return False
    sources = node.all_input_nodes
    vectors = [value(each) for each in (node, *sources) if is_vector(each)]
    return (
        all(is_tensor(each) or isinstance(value(each), float | torch.SymFloat) for each in sources)
        and is_fusible(node, options)
        and len(set(map(layout_of, vectors))) <= 1
        and all(is_dense(x) and 0 < numel(x) <= native.LONGEST_LIST_ITEM for x in vectors[:1])
    )


def _is_shared(node: Node) -> bool:
    """Whether two items of one call read it, as they do a learning rate."""
    items = {user.meta["item"] for user in node.users if "item" in user.meta}
    return len(items) > len(dict(items))


class _Lanes:
    """Disjoint sets of nodes. None holds two items of one call."""

    def __init__(self) -> None:
        self._parents: dict[Node, Node] = {}
        self._positions: dict[Node, dict[str, int]] = {}  # of a root, by call

    def __contains__(self, node: Node) -> bool:
        return node in self._parents

    def root(self, node: Node) -> Node:
        while self._parents[node] is not node:
            self._parents[node] = node = self._parents[self._parents[node]]
        return node

    def join(self, node: Node, others: list[Node]) -> bool:
        """Puts the node, which may be new, in one lane with the others, if that is allowed."""
        roots = list(dict.fromkeys(self.root(each) for each in (*others, node) if each in self))
        positions = dict([node.meta["item"]] if "item" in node.meta else [])
        for root in roots:
            for call, position in self._positions[root].items():
                if positions.setdefault(call, position) != position:
                    return False
        first = roots[0] if roots else node
        self._parents.update(dict.fromkeys([*roots, node], first))
        self._positions[first] = positions
        return True


def _find_lanes(graph: Graph, options: Options) -> _Lanes:
    lanes = _Lanes()
    fitting = [n for n in graph.nodes if _fits_in_lane(n, options) and not _is_shared(n)]
    # What the host computes beside a GPU, as from Adagrad's steps, reaches the items as a number.
    fitting = [node for node in fitting if not value(node).is_cpu] or fitting
    for node in fitting:
        earlier = [source for source in node.all_input_nodes if source in lanes]
        if not (earlier and lanes.join(node, earlier)) and "item" in node.meta:
            lanes.join(node, [])
    for node in reversed(fitting):
        if node not in lanes and node.users and all(user in lanes for user in node.users):
            lanes.join(node, list(node.users))
    # Two readers of one tensor share its load, and one may then overwrite it.
    first_readers: dict[Node, Node] = {}
    for node in filter(lanes.__contains__, fitting):
        for source in filter(is_vector, node.all_input_nodes):
            lanes.join(node, [first_readers.setdefault(source, node)])
    return lanes


@dataclass
class Stage:
    """What runs at one depth: `others` in their order, and then the items in any."""

    others: list[Node] = field(default_factory=list)
    items: list[list[Node]] = field(default_factory=list)


def _find_depths(graph: Graph, lanes: _Lanes) -> dict[Node, int]:
    from_totals: set[Node] = set()
    for node in graph.nodes:
        is_element = node in lanes and not is_vector(node)
        if is_element and (is_total(node) or not from_totals.isdisjoint(node.all_input_nodes)):
            from_totals.add(node)

    def shares_kernel(node: Node, user: Node) -> bool:
        waits = node in from_totals and any(map(is_vector, (user, *user.all_input_nodes)))
        return user in lanes and lanes.root(user) is lanes.root(node) and not waits

    depths: dict[Node, int] = {}
    of_others, least, deepest = 0, 1, 0
    for node in reversed(graph.nodes):
        if node.op == "placeholder":
            continue
        if node in lanes:
            needed = (depths[user] + (not shares_kernel(node, user)) for user in node.users)
            depths[node] = max([least, *needed])
        elif has_effects(node):  # nothing moves past it
            depths[node] = of_others = deepest
            least = deepest + 1
        else:
            depths[node] = of_others = max([of_others, *map(depths.__getitem__, node.users)])
        deepest = max(deepest, depths[node])
    return depths


def find_stages(graph: Graph, options: Options) -> list[Stage]:
    """All the nodes but the inputs. The output ends the last stage, which has no items."""
    lanes = _find_lanes(graph, options)
    depths = _find_depths(graph, lanes)
    stages = [Stage() for _ in range(max(depths.values()) + 1)]
    items: dict[tuple[int, Node], list[Node]] = defaultdict(list)
    for node in reversed(depths):
        if node in lanes:
            items[depths[node], lanes.root(node)].append(node)
        else:
            stages[depths[node]].others.append(node)
    for (depth, _), nodes in items.items():
        stages[depth].items.append(nodes)
    return stages[::-1]
