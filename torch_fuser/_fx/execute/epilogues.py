"""Finds the fused ops after a large matmul that could run inside it."""

import operator

from torch.fx import Graph, Node

from torch_fuser._fx.graph.fusibility import STARTS_SPAN, family_of, is_fusible
from torch_fuser._fx.graph.nodes import (
    RESHAPES,
    argument,
    aten,
    base_of,
    hint,
    is_lookup,
    is_size_query,
    is_tensor,
    is_view,
    numel,
    readers,
    tensors_of,
    value,
)
from torch_fuser._options import Options

_SLICES = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default)
POINTWISE = ("pointwise", "activation", "cast")
# Those whose partial results are small beside the elements that they stand for.
_OF_ROWS = (
    *(aten.sum.dim_IntList, aten.mean.dim, aten.amax.default, aten.amin.default),
    *(aten.logsumexp.default, aten.linalg_vector_norm.default),
)


class KeptError(Exception):
    """Why cuBLAS is the better choice."""


def library_depths(graph: Graph, options: Options) -> dict[Node, int]:
    """How many ops of PyTorch's come before each value, on the longest path. A span counts too."""
    depths: dict[Node, int] = {}
    least = 0
    for node in graph.nodes:
        least = max(depths.values()) + 1 if STARTS_SPAN in node.meta else least
        is_free = is_view(node) or node.target is operator.getitem or not tensors_of(node)
        is_call = node.op == "call_function" and not (is_free or is_fusible(node, options))
        depths[node] = max([least, *map(depths.__getitem__, node.all_input_nodes)]) + is_call
    return depths


def _joins_columns(node: Node) -> bool:
    """As the gradients of a gated activation's two halves are."""
    is_pair = node.target is aten.cat.default and len(node.all_input_nodes) == 2
    return is_pair and argument(node, "dim") in (-1, value(node).dim() - 1)


def _reduced_axes(node: Node) -> list[int]:
    """The last is -1."""
    rank = value(node.args[0]).dim()
    return sorted(axis % rank - rank for axis in argument(node, "dim") or ())


def _sums_columns(node: Node) -> bool:
    is_sum = node.target is aten.sum.dim_IntList
    return is_sum and _reduced_axes(node) == list(range(-value(node.args[0]).dim(), -1))


def reduces_rows(node: Node) -> bool:
    return node.target in _OF_ROWS and _reduced_axes(node) == [-1]


def sums_exponentials(shifted: Node) -> bool:
    """Whether it is the x - max(x) of a sum(exp(x - max(x))), which kernels compute in one pass."""
    if shifted.target is not aten.sub.Tensor or shifted.kwargs or len(shifted.users) != 1:
        return False
    (x, *_), largest = shifted.args, shifted.all_input_nodes[-1]
    (exp,) = shifted.users
    return (
        largest.target is aten.amax.default
        and largest.args[0] is x
        and argument(largest, "keepdim")
        and exp.target is aten.exp.default
        and all(user.target is aten.sum.dim_IntList and reduces_rows(user) for user in exp.users)
    )


class Epilogue:
    """The fused ops after a product that need no further op of PyTorch's.

    Each of their operands has the product's rows, and all its columns or half of them.
    """

    def __init__(self, product: Node, depths: dict[Node, int], options: Options) -> None:
        self.product, self._depths, self._options = product, depths, options
        self.ops: set[Node] = set()
        self.stores_product = False
        self._is_gathered = False
        pending, seen = [product], set[Node]()
        while pending:
            source = pending.pop()
            for user in source.users.keys() - seen:
                if self._follows(user, source):
                    seen.add(user)
                    pending.append(user)
        self.reduces_rows = any(map(reduces_rows, self.ops))
        if not self._needs_one_pass():
            raise KeptError("the kernel that reads its result is needed anyway")
        if not self.ops:
            raise KeptError("no fused op follows it")

    def _is_later(self, node: Node) -> bool:
        is_deeper = self._depths[node] > self._depths[self.product]
        return is_deeper or not is_fusible(node, self._options)

    def _keeps_places(self, view: Node) -> bool:
        if view.target is operator.getitem or view.target in (*RESHAPES, *_SLICES):
            m, n = map(hint, value(self.product).shape)
            widths = [(hint(x.shape[-1]), numel(x)) for x in tensors_of(view) if x.dim()]
            return bool(widths) and all(w in (n, n / 2) and size == m * w for w, size in widths)
        return False

    def _picks_from_rows(self, node: Node) -> bool:
        """As a loss picks each row's target."""
        return is_lookup(node) and numel(value(node)) <= hint(value(self.product).shape[0])

    def _follows(self, node: Node, source: Node) -> bool:
        """Whether the node's readers may belong to the epilogue too."""
        if is_size_query(node):
            return False
        if is_view(node) and self._keeps_places(node):
            return True
        reading = [*readers(node)] if is_view(node) else [node]
        if all(map(self._is_later, reading)):
            self.stores_product |= base_of(source) is self.product
            return False
        if all(map(self._picks_from_rows, reading)):
            self.stores_product = self._is_gathered = True
            return False
        is_pointwise = family_of(node.target) in POINTWISE and not is_view(node)
        if (is_pointwise and numel(value(node)) == numel(value(source))) or _joins_columns(node):
            self.ops.add(node)
            return True
        if not (_sums_columns(node) or reduces_rows(node)):
            raise KeptError("the kernel that reads its result is needed anyway")
        self.ops.add(node)
        return False

    def _needs_one_pass(self) -> bool:
        """No block has a whole row, so nothing of the epilogue may wait for one."""
        if not self.reduces_rows:
            return not self._is_gathered
        pending = [*filter(reduces_rows, self.ops)]
        seen = set(pending)
        while pending:
            for user in pending.pop().users.keys() - seen:
                seen.add(user)
                if user in self.ops and not sums_exponentials(user):
                    return False
                if user not in self.ops and self._depths[user] <= self._depths[self.product]:
                    pending.append(user)
        return not any(_sums_columns(op) or self._loads_rows(op) for op in self.ops)

    def _loads_rows(self, op: Node) -> bool:
        """Where rows are reduced, too few of such loads would be under way."""
        pending = list({*map(base_of, op.all_input_nodes)} - {self.product, *self.ops})
        for node in pending:
            if is_tensor(node) and 2 * numel(value(node)) >= numel(value(self.product)):
                if not (is_fusible(node, self._options) and family_of(node.target) in POINTWISE):
                    return True
                pending += {*map(base_of, node.all_input_nodes)} - {*pending}
        return False
