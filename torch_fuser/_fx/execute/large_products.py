"""Chooses the large matmuls that our kernels compute, with what follows each as its epilogue.

Our mainloop only matches cuBLAS. So a matmul is taken where its epilogue would otherwise be a
kernel of its own, and where its tiles fill the GPU. The choice comes after the partition, to which
every large matmul is a library call.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.execute.epilogues import Epilogue, KeptError, library_depths
from torch_fuser._fx.execute.padded_rows import reduce_padded_rows
from torch_fuser._fx.graph.fusibility import (
    KEPT_PRODUCT,
    LARGE_PRODUCT,
    is_fusible,
    refusal,
)
from torch_fuser._fx.graph.limits import stays_within
from torch_fuser._fx.graph.nodes import (
    HALF_DTYPES,
    aten,
    hint,
    layout_of,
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
LEAST_REDUCED = 1 << 24  # elements of a result whose rows are reduced. Fewer are read back from L2.
_PRODUCTS = (aten.mm.default, aten.addmm.default)


def _matmul_clusters(device: Any, options: Options) -> int:
    gpu = device.index if device.type == "cuda" else None
    return int(native.matmul_clusters(options.offline, gpu))


def _is_aligned(matrix: Tensor) -> bool:
    inner, outer = sorted(matrix.stride(), key=hint)
    steps = (outer, matrix.storage_offset())
    return hint(inner) == 1 and hint(outer) > 0 and all(hint(n) % _ALIGNMENT == 0 for n in steps)


def _check_operands(product: Node, options: Options) -> None:
    if reason := refusal(product, options):
        raise KeptError(reason)
    *bias, a, b = map(value, product.args)
    if a.dtype not in HALF_DTYPES:
        raise KeptError("kernels take large matmuls only in bfloat16 and float16")
    if not _matmul_clusters(a.device, options):
        raise KeptError("kernels take large matmuls only on Hopper")
    if product.kwargs or any(each.dim() != 1 for each in bias):
        raise KeptError("cuBLAS does more than multiply and add a bias")
    if not all(isinstance(size, int) for size in b.shape):
        raise KeptError("the sizes of its weight may change")
    if not (_is_aligned(a) and _is_aligned(b)) or b.shape[1] % _ALIGNMENT:
        raise KeptError("its matrices' rows do not start at multiples of 16 bytes")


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


def _can_share_tiles(first: Node, second: Node) -> bool:
    """As the gate and up matmuls of an MLP do."""
    weights = (layout_of(value(product.args[-1])) for product in (first, second))
    return first.args[-2] is second.args[-2] and len(set(weights)) == 1


def _take(epilogues: list[Epilogue], options: Options) -> None:
    a, b = map(value, epilogues[0].product.args[-2:])
    (m, _), (k, n) = a.shape, b.shape
    saved_bytes = min(2 if each.stores_product else 4 for each in epilogues)
    if k > _DEPTH_PER_SAVED_BYTE * saved_bytes:
        raise KeptError("its epilogue is too little beside its products")
    columns, clusters = n * len(epilogues), _matmul_clusters(a.device, options)
    if not _fills_gpu(m, columns, k, clusters):
        raise KeptError(f"tiles of {_TILE} x {_TILE} would leave over a tenth of the GPU idle")
    if k <= SHORT_DEPTH and hint(m) * columns <= clusters * _TILE**2:
        raise KeptError("it is one short wave of tiles, which cannot hide an epilogue")
    if any(each.reduces_rows for each in epilogues) and hint(m) * n < LEAST_REDUCED:
        raise KeptError("reducing its rows gains nothing at this size")
    for each in epilogues:
        each.product.meta[LARGE_PRODUCT] = True


@contextlib.contextmanager
def _noting_reason(product: Node) -> Iterator[None]:
    try:
        yield
    except KeptError as reason:
        product.meta[KEPT_PRODUCT] = str(reason)


def take_large_products(rewriter: Rewriter) -> None:
    options, graph = rewriter.options, rewriter.graph
    if not options.large_matmuls or options.eager_rounding or options.keeps_autograd:
        return
    products, epilogues = [], []
    for node in graph.nodes:
        if node.target in _PRODUCTS and not is_fusible(node, options):
            with _noting_reason(node):
                _check_operands(node, options)
                reduce_padded_rows(rewriter, node)
                products.append(node)
    depths = library_depths(graph, options)
    for node in products:
        with _noting_reason(node):
            epilogues.append(Epilogue(node, depths, options))
    while epilogues:
        last = epilogues.pop()
        rivals = [each for each in epilogues if each.ops & last.ops]
        partners = [each for each in rivals if _can_share_tiles(each.product, last.product)]
        why = "another matmul has taken its epilogue"
        try:
            _take([last, *partners[:1]], options)
        except KeptError as reason:
            why = str(reason)
        for each in (last, *rivals):
            each.product.meta[KEPT_PRODUCT] = why
        epilogues = [each for each in epilogues if each not in rivals]
