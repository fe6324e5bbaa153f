"""Makes a graph independent of the default dtype, which may change before backward runs."""

from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.graph.fusibility import is_fusible
from torch_fuser._fx.graph.nodes import is_tensor, reads_default_dtype, value
from torch_fuser._fx.graph.rewrite import Rewriter


def name_dtypes(rewriter: Rewriter) -> None:
    for node in filter(reads_default_dtype, rewriter.graph.nodes):
        dtype = value(node).dtype
        if any(parameter.name == "dtype" for parameter in node.target._schema.arguments):
            node.update_kwarg("dtype", dtype)
        elif is_fusible(node, rewriter.options):  # an integer is promoted, as in `steps / 7`
            first: Node = next(filter(is_tensor, node.all_input_nodes))
            node.replace_input_with(first, rewriter.call(node, Tensor.to, first, dtype))
