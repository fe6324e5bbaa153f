"""Chooses the large matmuls that our kernels compute, with what follows each as its epilogue.

Our mainloop only matches cuBLAS. So a matmul is taken where its epilogue would otherwise be a
kernel of its own, and where its tiles fill the GPU. The choice comes after the partition, to which
every large matmul is a library call.
"""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from torch_fuser._fx.graph.fusibility import (
    KEPT_PRODUCT,
    LARGE_PRODUCT,
    family_of,
    is_fusible,
    refusal,
)
from torch_fuser._fx.graph.limits import stays_within
from torch_fuser._fx.graph.nodes import (
    HALF_DTYPES,
    RESHAPES,
    argument,
    aten,
    base_of,
    hint,
    is_size_query,
    is_view,
    layout_of,
    numel,
    readers,
    tensors_of,
    value,
)
from torch_fuser._fx.graph.rewrite import Rewriter
from torch_fuser._library import native
from torch_fuser._options import Options

_TILE, _STEP, _ALIGNMENT = 256, 64, 8  # elements, as in csrc/codegen/device/matmul.cuh
_SHORTEST_SIDE, _LONGEST_SIDE = 33, (1 << 22) - 1  # as in csrc/passes/large_products.cpp
LEAST_FILL = 0.9
# The bytes saved for each element must take 3% of the time of its products, which we may lose.
_DEPTH_PER_SAVED_BYTE = 3600
# Up to here, one wave takes so little time that zeroing its counter costs what it saves.
SHORT_DEPTH = 1024
_SLICES = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default)
_POINTWISE = ("pointwise", "activation", "cast")
_PRODUCTS = (aten.mm.default, aten.addmm.default)


class _KeptError(Exception):
    """Why cuBLAS is the better choice."""


def _matmul_clusters(device: Any, options: Options) -> int:
    gpu = device.index if device.type == "cuda" else None
    return int(native.matmul_clusters(options.offline, gpu))


def _is_aligned(matrix: Tensor) -> bool:
    inner, outer = sorted(matrix.stride(), key=hint)
    steps = (outer, matrix.storage_offset())
    return hint(inner) == 1 and hint(outer) > 0 and all(hint(n) % _ALIGNMENT == 0 for n in steps)


def _check_operands(product: Node, options: Options) -> None:
    if reason := refusal(product, options):
        raise _KeptError(reason)
    *bias, a, b = map(value, product.args)
    if a.dtype not in HALF_DTYPES:
        raise _KeptError("kernels take large matmuls only in bfloat16 and float16")
    if not _matmul_clusters(a.device, options):
        raise _KeptError("kernels take large matmuls only on Hopper")
    if product.kwargs or any(each.dim() != 1 for each in bias):
        raise _KeptError("cuBLAS does more than multiply and add a bias")
    if not all(isinstance(size, int) for size in b.shape):
        raise _KeptError("the sizes of its weight may change")
    if not (_is_aligned(a) and _is_aligned(b)) or b.shape[1] % _ALIGNMENT:
        raise _KeptError("its matrices' rows do not start at multiples of 16 bytes")


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _fills_gpu(m: Any, n: int, k: int, clusters: int) -> bool:
    """Whether the products that are needed are most of those that the last wave ends with."""
    if not _SHORTEST_SIDE <= min(hint(m), n) <= max(hint(m), n, k) <= _LONGEST_SIDE:
        return False
    across = _round_up(n, _TILE) // _TILE
    used = n * k / (across * _TILE * _round_up(k, _STEP))
    if isinstance(m, int):
        tiles = _round_up(m, _TILE) // _TILE * across
        return used * m / _TILE * across >= LEAST_FILL * _round_up(tiles, clusters)
    if used <= LEAST_FILL:
        return False
    # From here on even a last wave of one tile, with one row, leaves that much.
    least = int(LEAST_FILL / (used - LEAST_FILL) * _TILE * (clusters / across + 1))
    is_large = stays_within(-m, -max(least, _SHORTEST_SIDE))
    return is_large and stays_within(m, _LONGEST_SIDE)


def _library_depths(graph: Graph, options: Options) -> dict[Node, int]:
    """How many ops of PyTorch's come before each value, on the longest path."""
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        is_free = is_view(node) or node.target is operator.getitem or not tensors_of(node)
        is_call = node.op == "call_function" and not (is_free or is_fusible(node, options))
        depths[node] = max((depths[source] for source in node.all_input_nodes), default=0) + is_call
    return depths


def _joins_columns(node: Node) -> bool:
    """As the gradients of a gated activation's two halves are."""
    is_pair = node.target is aten.cat.default and len(node.all_input_nodes) == 2
    return is_pair and argument(node, "dim") in (-1, value(node).dim() - 1)


def _sums_columns(node: Node) -> bool:
    if node.target is not aten.sum.dim_IntList or not argument(node, "dim"):
        return False
    rank = value(node.args[0]).dim()
    return sorted(axis % rank for axis in argument(node, "dim")) == list(range(rank - 1))


class _Epilogue:
    """The fused ops after a product that need no further op of PyTorch's.

    Each of their tensors has the product's rows, and all its columns or half of them.
    """

    def __init__(self, product: Node, depths: dict[Node, int], options: Options) -> None:
        self.product, self._depths, self._options = product, depths, options
        self.ops: set[Node] = set()
        self.stores_product = False
        pending, seen = [product], set[Node]()
        while pending:
            source = pending.pop()
            for user in source.users.keys() - seen:
                if self._follows(user, source):
                    seen.add(user)
                    pending.append(user)
        if not self.ops:
            raise _KeptError("no fused op follows it")

    def _is_later(self, node: Node) -> bool:
        is_deeper = self._depths[node] > self._depths[self.product]
        return is_deeper or not is_fusible(node, self._options)

    def _keeps_places(self, view: Node) -> bool:
        if view.target is operator.getitem or view.target in (*RESHAPES, *_SLICES):
            m, n = map(hint, value(self.product).shape)
            widths = [(hint(x.shape[-1]), numel(x)) for x in tensors_of(view) if x.dim()]
            return bool(widths) and all(w in (n, n / 2) and size == m * w for w, size in widths)
        return False

    def _follows(self, node: Node, source: Node) -> bool:
        """Whether the node's readers may belong to the epilogue too."""
        if is_size_query(node):
            return False
        if is_view(node) and self._keeps_places(node):
            return True
        if all(map(self._is_later, readers(node) if is_view(node) else [node])):
            self.stores_product |= base_of(source) is self.product
            return False
        is_pointwise = family_of(node.target) in _POINTWISE and not is_view(node)
        if (is_pointwise and numel(value(node)) == numel(value(source))) or _joins_columns(node):
            self.ops.add(node)
            return True
        if not _sums_columns(node):
            raise _KeptError("the kernel that reads its result is needed anyway")
        self.ops.add(node)
        return False


def _can_share_tiles(first: Node, second: Node) -> bool:
    """As the gate and up matmuls of an MLP do."""
    weights = (layout_of(value(product.args[-1])) for product in (first, second))
    return first.args[-2] is second.args[-2] and len(set(weights)) == 1


def _take(epilogues: list[_Epilogue], options: Options) -> None:
    a, b = map(value, epilogues[0].product.args[-2:])
    (m, _), (k, n) = a.shape, b.shape
    saved_bytes = min(2 if each.stores_product else 4 for each in epilogues)
    if k > _DEPTH_PER_SAVED_BYTE * saved_bytes:
        raise _KeptError("its epilogue is too little beside its products")
    columns, clusters = n * len(epilogues), _matmul_clusters(a.device, options)
    if not _fills_gpu(m, columns, k, clusters):
        raise _KeptError(f"tiles of {_TILE} x {_TILE} would leave over a tenth of the GPU idle")
    if k <= SHORT_DEPTH and hint(m) * columns <= clusters * _TILE**2:
        raise _KeptError("it is one short wave of tiles, which cannot hide an epilogue")
    for each in epilogues:
        each.product.meta[LARGE_PRODUCT] = True


def take_large_products(rewriter: Rewriter) -> None:
    options, graph = rewriter.options, rewriter.graph
    if not options.large_matmuls or options.eager_rounding or options.keeps_autograd:
        return
    depths = _library_depths(graph, options)
    epilogues = []
    for node in graph.nodes:
        if node.target in _PRODUCTS and not is_fusible(node, options):
            try:
                _check_operands(node, options)
                epilogues.append(_Epilogue(node, depths, options))
            except _KeptError as reason:
                node.meta[KEPT_PRODUCT] = str(reason)
    while epilogues:
        last = epilogues.pop()
        rivals = [each for each in epilogues if each.ops & last.ops]
        partners = [each for each in rivals if _can_share_tiles(each.product, last.product)]
        why = "another matmul has taken its epilogue"
        try:
            _take([last, *partners[:1]], options)
        except _KeptError as reason:
            why = str(reason)
        for each in (last, *rivals):
            each.product.meta[KEPT_PRODUCT] = why
        epilogues = [each for each in epilogues if each not in rivals]
