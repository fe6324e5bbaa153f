"""Spares autocast a kernel for each weight that it converts, and one for each gradient."""

from torch import bfloat16, float32
from torch._functorch.partitioners import _is_tangent
from torch.fx import Node

from torch_fuser._fx.graph.fusibility import family_of, has_wide_products, is_fusible, refusal
from torch_fuser._fx.graph.nodes import aten, base_of, byte_size, is_lookup, readers, value
from torch_fuser._fx.graph.rewrite import CASTS, Rewriter
from torch_fuser._options import Options

_TRANSPOSES = (aten.t.default, aten.permute.default, aten.transpose.int)
_MOST_IDLE_BYTES = 1 << 19  # of a copy that is made long before its use


def _is_only_stored(cast: Node, options: Options) -> bool:
    """Whether no fused op would rather read what it is cast from."""
    return all(
        not is_fusible(reader, options)
        or (family_of(reader.target) == "scatter" and base_of(reader.all_input_nodes[0]) is cast)
        for reader in readers(cast)
    )


def _is_lone_cast(node: Node, options: Options) -> bool:
    """Whether it converts an input, in a kernel that would do nothing else."""
    if node.target not in CASTS or "item" in node.meta or not _is_only_stored(node, options):
        return False
    (source,) = node.all_input_nodes
    others = (reader for reader in readers(source) if reader is not node)
    is_given = source.op == "placeholder" and not _is_tangent(source)  # which may come as a batch
    return is_given and all(is_lookup(each) or not is_fusible(each, options) for each in others)


def list_weight_casts(rewriter: Rewriter) -> None:
    """Marks them as one list, which runs first. So each must be small, or be kept anyway."""
    casts = [
        node
        for node in rewriter.graph.nodes
        if _is_lone_cast(node, rewriter.options)
        and (byte_size(node) <= _MOST_IDLE_BYTES or any(n.op == "output" for n in readers(node)))
    ]
    for position, node in enumerate(casts):
        node.meta = node.meta | {"item": (casts[0].name, position)}


def _widen(rewriter: Rewriter, product: Node) -> None:
    chain = [product]
    while chain[-1].target not in CASTS:
        if len(chain[-1].users) != 1 or (len(chain) > 1 and chain[-1].target not in _TRANSPOSES):
            return
        chain += chain[-1].users
    *chain, cast = chain
    old, new = value(chain[-1]), value(cast)
    only_widens = new.dtype == float32 and str(new.stride()) == str(old.stride())
    options = rewriter.options
    if only_widens and is_fusible(cast, options) and _is_only_stored(cast, options):
        product.target, product.args = aten.mm.dtype, (*product.args, float32)
        for node in chain:
            node.meta = node.meta | {"val": rewriter.evaluate(node)}
        cast.replace_all_uses_with(chain[-1])
        rewriter.graph.erase_node(cast)


def widen_products(rewriter: Rewriter) -> None:
    """Has cuBLAS store in float32 what would only be cast to it.

    Not from float16: `GradScaler` waits for such a gradient to overflow.
    """
    options = rewriter.options
    if options.eager_rounding or options.keeps_autograd:
        return
    for node in rewriter.graph.find_nodes(op="call_function", target=aten.mm.default):
        result = value(node)
        is_possible = result.dtype == bfloat16 and has_wide_products(result.device, options)
        if is_possible and not (refusal(node, options) or is_fusible(node, options)):
            _widen(rewriter, node)
