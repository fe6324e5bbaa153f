"""Chooses the products and the attention that our kernels compute: those of a few tokens.

Their time is that of reading a weight or a cache once, and fusing them saves whole launches. With
more tokens, cuBLAS and PyTorch's attention are faster. Only that upper limit is guarded, since a
program runs any size.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.graph.fusibility import SMALL_PRODUCT, device_refusal, refusal
from torch_fuser._fx.graph.limits import stays_within
from torch_fuser._fx.graph.nodes import HALF_DTYPES, argument, aten, base_of, hint, value
from torch_fuser._fx.graph.rewrite import Rewriter, downcast
from torch_fuser._options import Options, short_name

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
# Each with the name of its additive mask.
_ATTENTION: dict[Any, str | None] = {
    aten._scaled_dot_product_flash_attention.default: None,
    aten._scaled_dot_product_flash_attention_for_cpu.default: "attn_mask",
    aten._scaled_dot_product_efficient_attention.default: "attn_bias",
    aten._scaled_dot_product_cudnn_attention.default: "attn_bias",
}
_SPELLED_OUT = (aten.bmm.default, aten._safe_softmax.default)
_DTYPES = (*HALF_DTYPES, torch.float32)
_LEAST_WEIGHTS = 512  # as in csrc/scheduler/product.cpp
_SMALL_WEIGHTS, _LARGE_WEIGHTS = 1 << 16, 1 << 20
_MOST_QUERIES = 4
_LONGEST_GROUPED_CACHE = 2048
_CUDNN_HIDDEN = -65504.0  # what PyTorch makes of a mask's False for cuDNN, in place of -inf


def _most_tokens(weight: Tensor) -> int:
    """For a weight of [rows, K], or a batch of them."""
    rows, k = map(hint, weight.shape[-2:])
    is_along_k = k == 1 or hint(weight.stride(-1)) == 1
    if k > 1 and rows * k < _LEAST_WEIGHTS:
        return 0
    # Rows of odd length are not loaded in vectors, and a few long ones cannot fill the GPU.
    is_awkward = (k if is_along_k else rows) % 4 != 0 or (weight.dim() == 2 and k > 64 * rows)
    if is_awkward and rows * k > _LARGE_WEIGHTS:
        return 0
    # No tensor core multiplies float32 exactly, and a small matrix gives a block too little to do.
    if weight.dtype == torch.float32 or (weight.dim() == 3 and rows * k < _SMALL_WEIGHTS):
        return 8
    return 32 if is_along_k else 16


def _is_small_product(node: Node) -> bool:
    left, right = (value(operand) for operand in node.args[-2:])
    if left.dtype not in _DTYPES or not hint(left.numel()) or not hint(right.numel()):
        return False
    if hint(left.shape[-2]) <= hint(right.shape[-1]):
        return stays_within(left.shape[-2], _most_tokens(right.mT))
    return stays_within(right.shape[-1], _most_tokens(left))


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Any, is_causal: bool, scale: float) -> Tensor:
    *heads, queries, _ = q.shape

    def per_head(tensor: Tensor) -> Tensor:
        copies = tensor.unsqueeze(-3).expand(-1, -1, heads[1] // tensor.shape[1], -1, -1)
        return copies.flatten(0, 2).float()

    logits = torch.bmm(q.flatten(0, 1).float(), per_head(k).mT).unflatten(0, heads) * scale
    if mask is not None:
        logits = logits + mask.float()
    if is_causal:
        rows, columns = (torch.arange(n, device=q.device) for n in (queries, k.shape[-2]))
        logits = logits.masked_fill(columns > rows[:, None], -math.inf)
    weights = aten._safe_softmax.default(logits, -1)
    return downcast(torch.bmm(weights.flatten(0, 1), per_head(v)).unflatten(0, heads), q.dtype)


def _is_small_attention(node: Node, mask: Any, options: Options) -> bool:
    q, k, v = (value(operand) for operand in node.args[:3])
    if q.dtype not in _DTYPES or q.dim() != 4 or not isinstance(q.shape[-1], int):
        return False
    if argument(node, "dropout_p") or any(user.args[1:] != (0,) for user in node.users):
        return False
    # Not `refusal`, which would mind the types of the unused results.
    if options.exclude & {short_name(op) for op in (node.target, *_SPELLED_OUT)}:
        return False
    if device_refusal(q.device, options) or not hint(k.numel()) or not hint(q.numel()):
        return False
    if any(hint(x.shape[0]) != hint(q.shape[0]) for x in (k, v)):
        return False
    if not stays_within(q.shape[2], _MOST_QUERIES):
        return False
    # Without a mask flash attention runs, whose tensor cores take a head's queries at once.
    sharing = hint(q.shape[2]) * hint(q.shape[1]) // hint(k.shape[1])
    is_light = mask is not None or sharing <= _MOST_QUERIES
    return is_light or stays_within(k.shape[2], _LONGEST_GROUPED_CACHE)


def _restore_infinity(node: Node, mask: Node) -> None:
    """Only -inf lets a kernel skip a position. A user's own -65504 stays a number."""
    choice = base_of(mask)
    call = node.meta.get("source_fn_stack")
    if choice.target is not aten.where.self or choice.meta.get("source_fn_stack", ()) != call:
        return
    for side in choice.all_input_nodes:
        if side.target is aten.scalar_tensor.default and side.args == (_CUDNN_HIDDEN,):
            side.args = (-math.inf,)


def _spell_out_attention(rewriter: Rewriter, node: Node) -> None:
    name = _ATTENTION[node.target]
    mask: Any = argument(node, name) if name else None
    if not _is_small_attention(node, mask, rewriter.options):
        return
    if mask is not None:
        _restore_infinity(node, mask)
    scale: Any = argument(node, "scale")
    scale = value(node.args[0]).shape[-1] ** -0.5 if scale is None else scale
    last = node.prev
    result = rewriter.call(node, _attend, *node.args[:3], mask, argument(node, "is_causal"), scale)
    while (last := last.next) is not node:
        if last.target in _PRODUCTS:
            last.meta[SMALL_PRODUCT] = True
    rewriter.replace(node, [result])


def take_small_products(rewriter: Rewriter) -> None:
    options, graph = rewriter.options, rewriter.graph
    if options.eager_rounding or not options.is_inference:
        return
    for node in graph.nodes:
        if node.target in _ATTENTION:
            _spell_out_attention(rewriter, node)
        elif node.target in _PRODUCTS and not refusal(node, options) and _is_small_product(node):
            node.meta[SMALL_PRODUCT] = True
