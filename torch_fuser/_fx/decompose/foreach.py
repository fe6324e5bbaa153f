"""Spells each op on a list out as one op for each item.

The other passes then need no case for lists. Every new node is marked with its call and its
position in meta["item"], from which `execute/lists.py` finds the chains that run as one kernel.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import aten, is_dense, is_tensor, layout_of, value
from torch_fuser._fx.graph.rewrite import Rewriter, downcast, upcast

_UNSCALE = aten._amp_foreach_non_finite_check_and_unscale.default


def _for_each(name: str, *args: Any, **kwargs: Any) -> Any:
    """One item's share of a _foreach op."""
    if name in ("addcmul", "addcdiv") and len(args) == 4:
        return getattr(aten, name)(*args[:3], value=args[3])
    if name in ("maximum", "minimum") and not isinstance(args[1], Tensor):
        name = "clamp_min" if name == "maximum" else "clamp_max"
    if name == "norm":
        return aten.linalg_vector_norm(*args[:2], **dict(zip(["dtype"], args[2:])), **kwargs)
    return getattr(aten, name)(*args, **kwargs)


def _without_sizes(node: Node) -> Any:
    item = value(node)
    return (item.dtype, item.device, item.dim() == 0) if is_tensor(node) else type(item)


def _is_elementwise(inputs: list[Node], result: Tensor) -> bool:
    """Whether the operands that are not 0-dim lie as the result does, or it is a total of them."""
    tensors = [*map(value, filter(is_tensor, inputs)), result]
    return is_dense(result) and len({layout_of(x) for x in tensors if x.dim()}) <= 1


def _split_foreach(rewriter: Rewriter, node: Node, name: str) -> None:
    single_ops: dict[str, Graph] = {}  # tracing again for each size would cost most of the time
    results = []
    for index, wanted in enumerate(value(node)):
        args = [arg[index] if isinstance(arg, list | tuple) else arg for arg in node.args]
        inputs: list[Node] = []
        map_arg((args, node.kwargs), inputs.append)
        kind = repr(map_arg(args, _without_sizes)) if _is_elementwise(inputs, wanted) else ""
        traced = single_ops.get(kind) or rewriter.trace(_for_each, (name, *args), node.kwargs)[0]
        node.meta["item"] = node.name, index
        result = rewriter.insert(node, traced, inputs)
        is_single = len(traced.nodes) == len(inputs) + 2 and result not in inputs
        if kind and is_single and value(result).dtype == wanted.dtype:
            single_ops[kind], result.meta["val"] = traced, wanted
        results.append(result)
    rewriter.replace(node, results)


def _unscale(gradient: Tensor, inverse_scale: Tensor) -> tuple[Tensor, Tensor]:
    wide = upcast(gradient)
    return downcast(wide * inverse_scale, gradient.dtype), wide.abs().lt(torch.inf).all()


def _found_inf(found: Tensor, *are_finite: Tensor) -> Tensor:
    return torch.where(torch.stack(are_finite).all(), found, 1)


def _split_unscale(rewriter: Rewriter, node: Node) -> None:
    """GradScaler's op. Its results are the list of gradients, and a flag."""
    operands: Any = node.args
    gradients, found, inverse_scale = operands
    inverse_scale = rewriter.call(node, Tensor.squeeze, inverse_scale)
    results = []
    for index, gradient in enumerate(gradients):
        node.meta["item"] = node.name, index
        results.append(rewriter.call(node, _unscale, gradient, inverse_scale))
    del node.meta["item"]
    unscaled, are_finite = zip(*results)
    for user in list(node.users):
        if user.args[1] == 0:
            rewriter.replace(user, unscaled)
    rewriter.replace(node, [None, rewriter.call(node, _found_inf, found, *are_finite)])


def _is_taken_apart(node: Node) -> bool:
    return all(
        user.target is operator.getitem and _is_taken_apart(user)
        for user in (node.users if isinstance(value(node), list | tuple) else ())
    )


def split_lists(rewriter: Rewriter) -> None:
    for node in rewriter.graph.nodes:
        op = node.target
        if not isinstance(op, OpOverload) or op.namespace != "aten" or op._schema.is_mutable:
            continue
        prefix, _, name = op.overloadpacket.__name__.partition("_foreach_")
        if not (name and isinstance(value(node), list | tuple) and _is_taken_apart(node)):
            continue
        has_scalars_in_tensor = name.startswith("addc") and op._overloadname == "Tensor"
        if refusal(node, rewriter.options) or has_scalars_in_tensor:
            continue
        if op is _UNSCALE and node.args[0]:
            _split_unscale(rewriter, node)
        elif not prefix and hasattr(aten, name):
            _split_foreach(rewriter, node, name)
