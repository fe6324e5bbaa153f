"""Replaces composite ops, and ops that the table lacks, by ops that it has."""

import functools
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._ops import OpOverload
from torch.fx import Graph, Node

from torch_fuser._fx.decompose.losses import LOSSES
from torch_fuser._fx.decompose.norms import NORMS
from torch_fuser._fx.decompose.random import dropout_backward
from torch_fuser._fx.decompose.resampling import takes_shortcut
from torch_fuser._fx.graph.buffers import has_effects
from torch_fuser._fx.graph.fusibility import DTYPES, in_table, refusal
from torch_fuser._fx.graph.nodes import (
    HALF_DTYPES,
    aten,
    is_random,
    is_tensor,
    is_view,
    numel,
    tensors_of,
    value,
)
from torch_fuser._fx.graph.rewrite import CONVERT, Function, Rewriter, unrounded
from torch_fuser._fx.patches.upsampling import UPSAMPLING


def _eye(rows: int, columns: int | None = None, **settings: Any) -> torch.Tensor:
    arange = functools.partial(torch.arange, device=settings.get("device"))
    is_diagonal = arange(rows)[:, None] == arange(rows if columns is None else columns)
    return is_diagonal.to(settings["dtype"])


_OURS: dict[Any, Function] = {
    **NORMS,
    **LOSSES,
    aten.native_dropout_backward.default: dropout_backward,
    aten.eye.default: _eye,
    aten.eye.m: _eye,
}
_STATISTICS = ("mean", "rstd", "save_mean", "save_invstd", "total_weight")
# PyTorch can decompose these, but its own kernels for them are better.
_LIBRARY_OPS = (
    *(aten.addr, aten.baddbmm, aten.dot, aten.vdot, aten.mv, aten._euclidean_dist),
    *(aten._scaled_dot_product_flash_attention_for_cpu, aten._embedding_bag, aten.isin),
    *(aten.embedding_dense_backward, aten.im2col, aten.col2im, aten.avg_pool2d_backward),
    aten.unfold_backward,
)
_MORE_OPS = (
    *(aten.linalg_vector_norm, aten.threshold, aten.hardtanh, aten.elu, aten.full_like),
    aten.grid_sampler_2d,
    *UPSAMPLING,
)


@functools.cache
def _stock() -> dict[Any, Function]:
    table = {**_core_aten_decompositions_post_autograd(), **get_decompositions(_MORE_OPS)}
    return {
        op: function
        for op, function in table.items()
        if isinstance(op, OpOverload)
        and op.overloadpacket not in _LIBRARY_OPS
        and not in_table(op)
        and not op._schema.is_mutable
    }


def _is_fully_supported(traced: Graph) -> bool:
    for node in traced.nodes:
        if node.op == "get_attr":
            return False
        if isinstance(node.target, OpOverload) and not in_table(node.target):
            return False
        # Some compute in a dtype that neither we nor PyTorch's own kernels take.
        if any(tensor.dtype not in DTYPES for tensor in tensors_of(node)):
            return False
    return True


def _relax_casts(traced: Graph) -> None:
    """PyTorch's decompositions end with a cast that would round where the op itself need not."""
    for node in traced.find_nodes(op="call_function", target=aten._to_copy.default):
        if set(node.kwargs) == {"dtype"} and value(node).dtype in HALF_DTYPES:
            node.target, node.args, node.kwargs = CONVERT, (node.args[0], value(node).dtype), {}


def _apply_stock(rewriter: Rewriter, node: Node) -> None:
    assert isinstance(node.target, OpOverload)
    traced, inputs = rewriter.trace(node.target, node.args, node.kwargs, _stock())
    if _is_fully_supported(traced):
        _relax_casts(traced)
        rewriter.replace(node, rewriter.insert(node, traced, inputs))


def _is_candidate(node: Node, rewriter: Rewriter) -> bool:
    return (
        isinstance(node.target, OpOverload)
        and not (is_view(node) or has_effects(node) or is_random(node))
        and all(numel(tensor) > 0 for tensor in tensors_of(node)[:1])
        and all(is_tensor(user) or value(user) is None for user in _getitems(node))
        and not refusal(node, rewriter.options)
    )


def _getitems(node: Node) -> list[Node]:
    return [] if is_tensor(node) else list(node.users)


def _ours(target: Any) -> Function | None:
    # Dynamo writes some in-place ops with it. It exists only once Inductor has been imported.
    is_fma = isinstance(target, OpOverload) and target._schema.name == "prims::fma"
    return (lambda a, b, c: a * b + c) if is_fma else _OURS.get(target)


def decompose(rewriter: Rewriter) -> None:
    for node in rewriter.graph.nodes:
        if (function := _ours(node.target)) and _is_candidate(node, rewriter):
            named = zip(node.target._schema.arguments, node.args)
            args = [unrounded(arg) if each.name in _STATISTICS else arg for each, arg in named]
            results = rewriter.call(node, function, *args, **node.kwargs)
            rewriter.replace(node, results)
    for node in rewriter.graph.nodes:
        if node.target in _stock() and _is_candidate(node, rewriter) and not takes_shortcut(node):
            _apply_stock(rewriter, node)
