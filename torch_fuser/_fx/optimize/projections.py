"""Runs small linear layers of one input, such as the queries, keys and values, as one matmul.

In inference on a few tokens, a call of cuBLAS takes the host several times as long as it takes the
GPU. Putting the weights side by side and the results apart again costs both less than two calls do.
"""

from collections import defaultdict
from collections.abc import Hashable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.graph.buffers import has_effects
from torch_fuser._fx.graph.fusibility import is_fusible, refusal
from torch_fuser._fx.graph.nodes import aten, byte_size, is_view, value
from torch_fuser._fx.graph.rewrite import CASTS, Rewriter
from torch_fuser._fx.optimize.library_ops import split_bias
from torch_fuser._fx.optimize.unaligned import ALIGNMENT, IN_PHASES
from torch_fuser._options import Options

_FEWEST = 3
_BYTES_PER_CALL = 3 << 20  # whose copy takes a GPU about as long as the shortest matmul does


def _operands(product: Node) -> tuple[Any, ...]:
    """The input, the weight and any bias."""
    is_biased = product.target is aten.addmm.default
    return (*product.args[1:], product.args[0]) if is_biased else product.args[:2]


def _from_input(node: Node) -> list[Node] | None:
    """The views and casts that make the node of an input of the graph, if nothing else does."""
    chain: list[Node] = []
    while (is_view(node) or node.target in CASTS) and len(node.all_input_nodes) == 1:
        chain.insert(0, node)
        (node,) = node.all_input_nodes
    return chain if node.op == "placeholder" else None


def _kind_of(product: Node, options: Options) -> Hashable:
    """Equal for the products that one matmul can stand for. None if it must stay."""
    if product.target not in (aten.mm.default, aten.mm.dtype, aten.addmm.default):
        return None
    if product.kwargs or IN_PHASES in product.meta or is_fusible(product, options):
        return None
    x, weight, *bias = _operands(product)
    if not all(type(size) is int and size for size in (*value(x).shape, *value(weight).shape)):
        return None
    width = value(weight).shape[1]
    if width % ALIGNMENT or any(value(each).shape != (width,) for each in bias):
        return None
    if refusal(product, options) or any(_from_input(each) is None for each in (weight, *bias)):
        return None
    return product.target, value(product).dtype, x


def _join(weights: list[Tensor]) -> Tensor:
    return torch.cat([weight.t() for weight in weights]).t()


def _columns(matrix: Tensor, ends: list[int]) -> list[Tensor]:
    parts = (matrix[:, start:end] for start, end in pairwise([0, *ends]))
    return [part.clone(memory_format=torch.contiguous_format) for part in parts]


def _merge(rewriter: Rewriter, products: list[Node]) -> None:
    first = products[0]
    (x, *_), weights, *biases = map(list, zip(*map(_operands, products)))
    for operand in (*weights, *(bias for each in biases for bias in each)):
        for node in _from_input(operand) or ():
            if node > first:
                first.prepend(node)
    bias = [rewriter.call(first, torch.cat, each) for each in biases]
    operands = *bias, x, rewriter.call(first, _join, weights), *first.args[2 + len(bias) :]
    target: Any = first.target
    whole = rewriter.call(first, target, *operands)
    ends = list(accumulate(value(product).shape[1] for product in products))
    for product, part in zip(products, rewriter.call(first, _columns, whole, ends)):
        rewriter.replace(product, part)
    split_bias(rewriter, whole)


def merge_projections(rewriter: Rewriter) -> None:
    options, kinds, effects = rewriter.options, defaultdict(list), 0
    if options.eager_rounding or options.keeps_autograd or not options.is_inference:
        return
    for node in rewriter.graph.nodes:
        effects += has_effects(node)  # which may write to a weight
        if kind := _kind_of(node, options):
            kinds[kind, effects].append(node)
    for products in kinds.values():
        copied = sum(byte_size(each) + byte_size(_operands(each)[1]) for each in products)
        if len(products) >= _FEWEST and copied <= (len(products) - 1) * _BYTES_PER_CALL:
            _merge(rewriter, products)
