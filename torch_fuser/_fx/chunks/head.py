"""Finds everything that is as large as a matmul's result, and plans a loop over its rows."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torch.fx import Node

from torch_fuser._fx.chunks.rows import (
    FILLS,
    PRODUCTS,
    NotByRowsError,
    Rows,
    Use,
    follow,
    needs_all_rows,
    shape_of,
)
from torch_fuser._fx.graph.fusibility import in_table, is_reduction
from torch_fuser._fx.graph.nodes import is_view, numel, tensors_of, value
from torch_fuser._options import short_name

_WIDE = 8  # a value is wide if the logits are at most so many times as large


def reachable(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += neighbours(node)
    return found


class Head:
    """The logits, the wide values around them, and the ops that make something small of those."""

    def __init__(self, product: Node) -> None:
        self.product = product
        self.products: set[Node] = set()  # with a teacher's, say
        self.wide: set[Node] = set()
        self.exits: set[Node] = set()
        self.is_returned = False
        self._followed: set[Node] = set()
        self._pending = [product]
        while self._pending:
            self._add(self._pending.pop())

    def is_large(self, node: Node) -> bool:
        least = numel(value(self.product)) / _WIDE
        return any(numel(tensor) >= least for tensor in tensors_of(node))

    def has_loss(self) -> bool:
        return any(is_reduction(node) for node in self.wide | self.exits)

    def _add(self, product: Node) -> None:
        self.products.add(product)
        pending = [product]
        while pending:
            if (node := pending.pop()) in self._followed:
                continue
            self._followed.add(node)
            self._add_sources(node)
            for user in node.users:
                if user.op == "output":
                    self.is_returned = True
                elif user.target in PRODUCTS or not (is_view(user) or self.is_large(user)):
                    self.exits.add(user)
                    self._add_sources(user)
                elif in_table(user.target) or user.target is operator.getitem:
                    pending.append(user)
                else:
                    self.exits.add(user)  # for which there is no rule
            self.wide.add(node)

    def _add_sources(self, node: Node) -> None:
        """Masks, zeros and other logits are made a chunk at a time too."""
        for source in () if node.target in PRODUCTS else node.all_input_nodes:
            if source in self.wide or not self.is_large(source):
                continue
            if source.target in PRODUCTS and source not in self.exits:
                self._pending.append(source)
            elif in_table(source.target):
                self.wide.add(source)
                self._add_sources(source)


@dataclass
class Loop:
    head: Head
    exits: list[Node]
    body: dict[Node, dict[Node, Use]]
    """What each chunk computes, products first, and where each op finds the rows."""
    spans: list[list[Node]]
    """The body, in parts that share no kernel. A wide value may be in several."""
    needs_one_tensor: bool
    """Whether a chunk holds only one tensor of its logits' size at a time."""


def _in_spans(head: Head, body: list[Node], gradients: set[Node]) -> tuple[list[list[Node]], bool]:
    """First the logits and all that is made of their rows. Then their gradient, from the logits
    again, in a kernel that can overwrite them since it reduces nothing.
    """
    wide = head.wide.intersection(body) - head.products
    last = {node for node in gradients if node.users.keys().isdisjoint(body)}
    second = reachable(last, lambda node: wide.intersection(node.all_input_nodes))
    if len(head.products) > 1 or any(map(is_reduction, second)):
        return [body], False
    small = set(body) - head.wide - last
    if not (small and second):
        return [body], True
    first = reachable(set(body) - second, lambda node: filter(body.count, node.all_input_nodes))
    return [[node for node in body if node in nodes] for nodes in (first, second)], True


def plan_loop(head: Head, exits: set[Node], backward: set[Node], given: Node | None = None) -> Loop:
    """The loop computes the exits, and whatever lies between them and the products.

    So the small values on the way from a row's maximum to its gradient are computed in it, but
    those that come from other exits, or through `given`, are read from outside.
    """

    def users(node: Node) -> Iterable[Node]:
        return [user for user in node.users if user is not given]

    inner = reachable(exits, users) | head.wide
    body = reachable(exits, lambda node: inner.intersection(node.all_input_nodes))
    rows = dict.fromkeys(sorted(body & head.products), Rows((0,)))
    uses: dict[Node, dict[Node, Use]] = {}
    pending = list(rows)
    while pending:
        known = pending.pop()
        for node in (known, *known.users):
            if node in body and node not in uses and (found := follow(node, known, rows[known])):
                uses[node] = found
                for item in [item for item in found if item in body]:
                    axes = tuple(axis for axis in found[item].axes if axis is not None)
                    pending += [] if item in rows else [item]
                    mine = Rows(axes, found[item].cuts)
                    if rows.setdefault(item, mine) != mine or None in found[item].axes:
                        raise needs_all_rows(node)
    for node in sorted(body):
        if node not in uses:
            raise needs_all_rows(node)
        is_read_unfinished = node not in uses[node] and not body.isdisjoint(node.users)
        # As in `x + x.amax(1)`, where each row reads the maxima of all.
        read_whole = body.intersection(node.all_input_nodes) - uses[node].keys()
        if is_read_unfinished or (read_whole and short_name(node.target) not in FILLS):
            raise needs_all_rows(node)
    if len({str(shape_of(product)[0]) for product in head.products}) > 1:
        raise NotByRowsError("they meet a product with another number of rows")
    first = [node for node in sorted(body & head.products) if body.isdisjoint(node.all_input_nodes)]
    # The weight's gradient is last, so that no chunk is left when its sum is rounded.
    order = sorted(
        body, key=lambda node: (node.target in PRODUCTS and node not in uses[node], node)
    )
    ordered = {node: uses[node] for node in (*first, *order)}
    return Loop(head, sorted(exits), ordered, *_in_spans(head, list(ordered), exits & backward))
