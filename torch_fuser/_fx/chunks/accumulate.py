"""Sums the matmuls of all chunks into one tensor of at least float32.

Until the partition is done, each is a call of a functional op of ours. PyTorch's own,
`addmm.dtype`, runs neither on fake tensors nor on the CPU.
"""

import torch
from torch import Tensor

from torch_fuser._fx.graph.fusibility import has_wide_products
from torch_fuser._fx.graph.nodes import HALF_DTYPES, aten, value
from torch_fuser._fx.graph.rewrite import Rewriter, upcast


def _add_product(total: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    if a.is_cuda and a.dtype in HALF_DTYPES:
        product = torch.mm(a, b, torch.float32)
    else:
        product = torch.mm(upcast(a), upcast(b))
    return product if total is None else product.add_(total)


_library = torch.library.Library("fuser", "FRAGMENT")
_library.define("_add_product(Tensor? total, Tensor a, Tensor b) -> Tensor")
_library.impl("_add_product", _add_product, "CompositeExplicitAutograd")
torch.library.register_fake("fuser::_add_product", _add_product, lib=_library)
ADD_PRODUCT = torch.ops.fuser._add_product.default


def accumulate_in_place(rewriter: Rewriter) -> None:
    """Has cuBLAS add each product to the sum itself, with no pass over memory for that."""
    for node in rewriter.graph.find_nodes(op="call_function", target=ADD_PRODUCT):
        total, a, b = node.args
        widens = value(a).dtype in HALF_DTYPES
        if widens and not has_wide_products(value(a).device, rewriter.options):
            continue
        dtype = (torch.float32,) if widens else ()
        if total is None:
            node.target, node.args = aten.mm.dtype if widens else aten.mm.default, (a, b, *dtype)
        elif total.op != "placeholder" and len(total.users) == 1:
            node.target = aten.addmm.dtype_out if widens else aten.addmm_.default
            node.args, node.kwargs = (total, a, b, *dtype), {"out": total} if widens else {}
