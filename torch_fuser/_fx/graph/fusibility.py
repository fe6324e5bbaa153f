"""Which nodes a kernel may compute."""

import functools
import operator
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fuser._fx.graph.buffers import strides_are_seen
from torch_fuser._fx.graph.limits import stays_within
from torch_fuser._fx.graph.nodes import (
    argument,
    aten,
    hint,
    is_dense,
    is_float8,
    is_view,
    tensors_of,
    value,
)
from torch_fuser._library import native
from torch_fuser._options import Options, short_name

DTYPES = frozenset(getattr(torch, name) for name in native.supported_dtypes())
# Keys of a node's meta. The last holds why cuBLAS keeps a product.
SMALL_PRODUCT, LARGE_PRODUCT, KEPT_PRODUCT = "small_product", "large_product", "kept_product"
STARTS_SPAN = "starts_span"  # no earlier node shares a region with this one, or with a later one


@functools.cache
def _table() -> dict[str, dict[str, Any]]:
    """Each op's traits, by its name."""
    return dict(native.op_traits())


def in_table(target: Any) -> bool:
    """Whether kernels take the op at any size. A product must be marked to be taken."""
    return family_of(target) not in ("", "product")


def family_of(target: Any) -> str:
    is_listed = isinstance(target, OpOverload) and str(target) in _table()
    return str(_table()[str(target)]["family"]) if is_listed else ""


def is_reduction(node: Node) -> bool:
    """Whether an element of the result depends on a whole axis, as a sum's or a softmax's does."""
    return in_table(node.target) and bool(_table()[str(node.target)]["reduces"])


def _takes_float8(target: Any) -> bool:
    if in_table(target):
        return bool(_table()[str(target)]["takes_float8"])
    return target is aten.copy_.default or not isinstance(target, OpOverload)


def _sort_refusal(node: Node) -> str:
    x, axis = value(node.args[0]), argument(node, "dim")
    length = x.shape[axis] if x.dim() else 1
    gives_positions = any(user.args[1:] != (0,) for user in node.users)
    if gives_positions and x.element_size() == 8:
        return "kernels give the positions of elements of up to 32 bits"
    takes_all = node.target in (aten.sort.default, aten.sort.stable)
    if not takes_all and statically_known_true(value(node.args[1]) <= native.MOST_SELECTED):
        return ""
    # A vector's length is often a batch's, for which a guard would compile everything again.
    limit = native.LONGEST_SORT
    is_short = (
        statically_known_true(length <= limit) if x.dim() == 1 else stays_within(length, limit)
    )
    return "" if is_short else "PyTorch's own kernels are faster for so long a sort"


def _family_refusal(node: Node) -> str:
    family = family_of(node.target)
    if family == "scatter" and torch.are_deterministic_algorithms_enabled():
        return "use_deterministic_algorithms is on"
    return _sort_refusal(node) if family == "sort" else ""


def refusal(node: Node, options: Options) -> str:
    """Why no kernel may compute this node whatever its op is, or "" if one may."""
    if options.exclude and short_name(node.target) in options.exclude:
        return "the option 'exclude' names it"
    if node.meta.get("inductors"):
        return "Inductor compiles it"
    results = tensors_of(node)
    operands = [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]
    for tensor in results + operands:
        if tensor.dtype not in DTYPES:
            return f"{tensor.dtype} is not supported"
        if is_float8(tensor.dtype) and not _takes_float8(node.target):
            return "kernels only move and convert float8"
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
            return "only plain strided tensors are supported"
    if not results:
        return ""
    if node.meta.get("unbacked_bindings"):
        return "the size of its result depends on data"
    is_packed = all(is_dense(result) and not hint(result.storage_offset()) for result in results)
    if not (is_packed or is_view(node)) and strides_are_seen(node):
        return "its result has gaps in memory"
    device = results[0].device
    for tensor in operands:
        is_host_scalar = tensor.device.type == "cpu" and tensor.dim() == 0
        if tensor.device != device and not (is_host_scalar and len(operands) > 1):
            return "it moves data between devices"
    return device_refusal(device, options) or _family_refusal(node)


def _is_taken(product: Node) -> bool:
    return SMALL_PRODUCT in product.meta or LARGE_PRODUCT in product.meta


def library_refusal(node: Node) -> str:
    """Why cuBLAS keeps this node, if it is a product."""
    if family_of(node.target) != "product" or _is_taken(node):
        return ""
    usual = "kernels take only products of a few tokens, in inference"
    return str(node.meta.get(KEPT_PRODUCT, usual))


def device_refusal(device: torch.device, options: Options) -> str:
    if options.offline and device.type in ("cuda", "cpu", "meta"):
        return ""
    if device.type == "cuda":
        return str(native.gpu_refusal(device.index))
    if device.type == "cpu" and native.emulation_enabled():
        return ""
    return f"its tensors are on the {device.type} device"


def has_wide_products(device: torch.device, options: Options) -> bool:
    """Whether PyTorch can give the product of 16-bit matrices in float32."""
    return device.type == "cuda" or bool(options.offline)


def is_fusible(node: Node, options: Options) -> bool:
    if node.target is operator.getitem:
        return is_fusible(node.all_input_nodes[0], options)
    return (in_table(node.target) or _is_taken(node)) and not refusal(node, options)
