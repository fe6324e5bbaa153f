"""The passes over a traced ATen graph, in order."""

from torch._guards import detect_fake_mode
from torch.fx import GraphModule

from torch_fuser._fx.decompose.average_pooling import rewrite_average_pooling
from torch_fuser._fx.decompose.borders import rewrite_borders
from torch_fuser._fx.decompose.complex_numbers import rewrite_complex_products
from torch_fuser._fx.decompose.decompose import decompose
from torch_fuser._fx.decompose.losses import rewrite_cross_entropy
from torch_fuser._fx.decompose.max_pooling import rewrite_max_pooling
from torch_fuser._fx.decompose.random import rewrite_random_ops
from torch_fuser._fx.decompose.resampling import rewrite_linear_gradients, rewrite_windows
from torch_fuser._fx.decompose.scatters import rewrite_scatters
from torch_fuser._fx.decompose.strided import rewrite_strided
from torch_fuser._fx.execute.mutation import restore_writes
from torch_fuser._fx.execute.regions import FusedGraph, fuse_regions
from torch_fuser._fx.graph.nodes import tensors_of
from torch_fuser._fx.graph.rewrite import Rewriter
from torch_fuser._fx.graph.simplify import (
    merge_duplicates,
    remove_dead_code,
    remove_idle_copies,
    shorten_views,
)
from torch_fuser._fx.graph.sizes import compute_sizes_from_inputs
from torch_fuser._fx.optimize.layouts import keep_channels_last
from torch_fuser._fx.optimize.library_ops import forget_pooled_inputs, pad_products, split_biases
from torch_fuser._options import Options


def rewrite(module: GraphModule, options: Options) -> None:
    """For an inference graph, or the joint graph of forward and backward before its partition."""
    graph = module.graph
    tensors = (tensor for node in graph.nodes for tensor in tensors_of(node))
    fake_mode = detect_fake_mode(next(tensors, None))
    if fake_mode is None:
        return
    rewriter = Rewriter(graph, fake_mode, options)
    remove_dead_code(graph)
    rewrite_random_ops(rewriter)
    rewrite_cross_entropy(rewriter)
    rewrite_windows(rewriter)
    rewrite_linear_gradients(rewriter)
    rewrite_average_pooling(rewriter)
    rewrite_borders(rewriter)
    rewrite_complex_products(rewriter)
    rewrite_scatters(rewriter)
    decompose(rewriter)
    rewrite_strided(rewriter)
    remove_dead_code(graph)
    keep_channels_last(rewriter)
    rewrite_max_pooling(rewriter)
    forget_pooled_inputs(rewriter)
    remove_dead_code(graph)
    if not options.eager_rounding:
        pad_products(rewriter)
        split_biases(rewriter)
    compute_sizes_from_inputs(graph)
    remove_idle_copies(graph)
    shorten_views(graph)
    merge_duplicates(graph)
    remove_dead_code(graph)


def fuse_graph(module: GraphModule, options: Options) -> FusedGraph:
    """For each graph that will run: inference, forward or backward."""
    restore_writes(module.graph)
    return fuse_regions(module.graph, options)
