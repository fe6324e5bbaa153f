"""The passes over a traced ATen graph, in order. `graph/contract.py` says what each must keep."""

import logging
from collections.abc import Sequence

from torch._guards import detect_fake_mode
from torch.fx import GraphModule

from torch_fuser._fx.chunks.accumulate import accumulate_in_place
from torch_fuser._fx.chunks.losses import chunk_losses
from torch_fuser._fx.decompose.associative_scan import rewrite_associative_scans
from torch_fuser._fx.decompose.average_pooling import rewrite_average_pooling
from torch_fuser._fx.decompose.bags import rewrite_bags
from torch_fuser._fx.decompose.borders import rewrite_borders
from torch_fuser._fx.decompose.complex_numbers import rewrite_complex_products
from torch_fuser._fx.decompose.decompose import decompose
from torch_fuser._fx.decompose.dtypes import name_dtypes
from torch_fuser._fx.decompose.foreach import split_lists
from torch_fuser._fx.decompose.losses import rewrite_cross_entropy
from torch_fuser._fx.decompose.max_pooling import rewrite_max_pooling
from torch_fuser._fx.decompose.random import rewrite_random_ops
from torch_fuser._fx.decompose.resampling import rewrite_linear_gradients, rewrite_windows
from torch_fuser._fx.decompose.scatters import rewrite_scatters
from torch_fuser._fx.decompose.small_products import take_small_products
from torch_fuser._fx.decompose.sorted_sums import rewrite_sorted_sums
from torch_fuser._fx.decompose.strided import rewrite_strided
from torch_fuser._fx.decompose.tiny_products import rewrite_tiny_products
from torch_fuser._fx.execute.check_passes import History
from torch_fuser._fx.execute.custom_ops import (
    WantsContiguous,
    give_contiguous_operands,
    write_in_place,
)
from torch_fuser._fx.execute.inductor_ops import leave_flex_gradients
from torch_fuser._fx.execute.large_products import take_large_products
from torch_fuser._fx.execute.lists import batch_lists
from torch_fuser._fx.execute.mutation import restore_writes, scatter_into_matmuls
from torch_fuser._fx.execute.regions import FusedGraph, fuse_regions
from torch_fuser._fx.execute.waits import delay_waits
from torch_fuser._fx.execute.weight_casts import list_weight_casts, widen_products
from torch_fuser._fx.graph.buffers import written_operands
from torch_fuser._fx.graph.contract import Pass, Verifier, describe_interface, require_same
from torch_fuser._fx.graph.nodes import tensors_of
from torch_fuser._fx.graph.rewrite import Rewriter
from torch_fuser._fx.graph.simplify import (
    merge_duplicates,
    remove_dead_code,
    remove_identities,
    remove_idle_copies,
    shorten_views,
)
from torch_fuser._fx.graph.sizes import compute_sizes_from_inputs
from torch_fuser._fx.optimize.cudnn_attention import CUDNN_BACKWARD, isolate_cudnn_plans
from torch_fuser._fx.optimize.layouts import CHANNELS_LAST_OPS, keep_channels_last
from torch_fuser._fx.optimize.library_ops import (
    POOLING_GRADIENTS,
    forget_pooled_inputs,
    pad_products,
    split_biases,
)
from torch_fuser._fx.optimize.projections import merge_projections
from torch_fuser._fx.optimize.shared_inputs import MATMULS, merge_backward_matmuls
from torch_fuser._library import native
from torch_fuser._options import Options

_UNFUSED_LOG = logging.getLogger("torch_fuser._unfused")  # which the tests read

REWRITES = [
    Pass(remove_identities),
    Pass(remove_dead_code),
    Pass(name_dtypes),
    Pass(rewrite_random_ops, redraws=True),
    Pass(rewrite_cross_entropy),
    Pass(rewrite_windows),
    Pass(rewrite_linear_gradients),
    Pass(rewrite_average_pooling),
    Pass(rewrite_borders),
    Pass(rewrite_complex_products),
    Pass(rewrite_scatters),
    Pass(rewrite_bags),
    Pass(rewrite_sorted_sums),
    Pass(rewrite_associative_scans),
    Pass(split_lists),
    Pass(rewrite_tiny_products),
    Pass(take_small_products),
    Pass(decompose),
    Pass(name_dtypes),  # for what PyTorch's decompositions left unnamed
    Pass(rewrite_strided),
    Pass(remove_dead_code),
    Pass(keep_channels_last, restrides=CHANNELS_LAST_OPS),
    Pass(rewrite_max_pooling),
    Pass(forget_pooled_inputs, restrides=POOLING_GRADIENTS),
    Pass(remove_dead_code),
    Pass(pad_products),
    Pass(split_biases),
    Pass(isolate_cudnn_plans, restrides=[CUDNN_BACKWARD]),
    Pass(give_contiguous_operands, restrides=WantsContiguous()),
    Pass(compute_sizes_from_inputs),
    Pass(remove_idle_copies),
    Pass(shorten_views),
    Pass(merge_duplicates),
    Pass(remove_dead_code),
    Pass(chunk_losses),  # after merge_duplicates, which would undo it
    Pass(remove_dead_code),
    Pass(merge_projections),
    Pass(merge_backward_matmuls, restrides=MATMULS),
    Pass(remove_dead_code),
]
# After these the graph is no longer functional.
WRITES = [
    Pass(write_in_place),
    Pass(widen_products),
    Pass(list_weight_casts),
    Pass(batch_lists),
    Pass(restore_writes),
    Pass(scatter_into_matmuls),
    Pass(leave_flex_gradients),
    Pass(accumulate_in_place),
    Pass(delay_waits),
    Pass(take_large_products),
]


def _run(passes: Sequence[Pass], module: GraphModule, options: Options, history: History) -> None:
    tensors = (tensor for node in module.graph.nodes for tensor in tensors_of(node))
    fake_mode = detect_fake_mode(next(tensors, None))
    if fake_mode is None:
        return
    rewriter = Rewriter(module.graph, fake_mode, options)
    verifier = Verifier(rewriter) if native.strict_enabled() or options.check else None
    for each in passes:
        each.function(rewriter)
        if verifier and verifier.verify(each):
            history.record(each.name, module.graph, each.redraws)


def rewrite(module: GraphModule, options: Options) -> History:
    """For an inference graph, or the joint graph of forward and backward before its partition."""
    history = History(module, options)
    _run(REWRITES, module, options, history)
    return history


def fuse_graph(module: GraphModule, options: Options, history: History | None = None) -> FusedGraph:
    """For each graph that will run: inference, forward or backward."""
    history = history or History(module, options)
    _run(WRITES, module, options, history)
    fused = fuse_regions(module.graph, options)
    if native.strict_enabled():
        require_same("fuse_regions", *map(describe_interface, (module.graph, fused.graph)))
    for node, reason in () if options.offline else fused.unfused:
        if (tensors_of(node) or written_operands(node)) and not node.meta.get("inductors"):
            _UNFUSED_LOG.debug("%s is left to PyTorch: %s", node.target, reason)
    history.record("fuse_regions", fused.graph)
    return fused
