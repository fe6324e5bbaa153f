"""Turns a batch of tiny matmuls, such as a rotation for each point, into a product and a sum.

cuBLAS gives each a tile far larger than it is, and its operands and result must be in memory.
"""

import math

from torch import Tensor

from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import aten, value
from torch_fuser._fx.graph.rewrite import Rewriter, downcast, upcast

_SHORTEST_SIDE = 4  # so that no element is used often enough for arithmetic to count
_MOST_MULTIPLICATIONS = 512  # for one pair of matrices


def _multiply_and_sum(a: Tensor, b: Tensor) -> Tensor:
    return downcast((upcast(a)[..., None] * upcast(b)[:, None]).sum(2), a.dtype)


def _is_tiny(a: Tensor, b: Tensor) -> bool:
    sides = (*a.shape[1:], b.shape[2])
    if not a.is_floating_point() or not all(isinstance(side, int) for side in sides):
        return False
    return 0 < min(sides) <= _SHORTEST_SIDE and math.prod(sides) < _MOST_MULTIPLICATIONS


def rewrite_tiny_products(rewriter: Rewriter) -> None:
    for node in rewriter.graph.find_nodes(op="call_function", target=aten.bmm.default):
        if _is_tiny(*map(value, node.args)) and not refusal(node, rewriter.options):
            rewriter.replace(node, rewriter.call(node, _multiply_and_sum, *node.args))
