"""Turns PyTorch's `associative_scan` into our op, which holds the user's function as a program."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_fuser._fx.graph.buffers import is_higher_order
from torch_fuser._fx.graph.fusibility import family_of, refusal
from torch_fuser._fx.graph.nodes import HALF_DTYPES, aten, value
from torch_fuser._fx.graph.rewrite import Rewriter

_MOST_INPUTS = 4
_CONSTANTS = (aten.scalar_tensor, aten.zeros_like, aten.ones_like, aten.full_like)
_COPIES = (aten.clone, aten.alias, aten.detach)
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format")


def _spell(item: Any) -> str:
    if isinstance(item, Node):
        return f"%{item.name}"
    if item is None or isinstance(item, bool | int | float | torch.dtype):
        return repr(item).removeprefix("torch.")
    raise TypeError(f"a combining function cannot hold {item!r}")


def _statement(node: Node) -> str:
    if node.op == "placeholder":
        return f"%{node.name} = tensor"
    if node.op == "output":
        results: Any = node.args[0]
        return "; ".join(f"return {_spell(result)}" for result in results)
    is_pointwise = family_of(node.target) in ("pointwise", "activation", "cast")
    if not (is_pointwise or getattr(node.target, "overloadpacket", None) in _CONSTANTS + _COPIES):
        raise TypeError(f"{node.target} is not pointwise")
    named = [f"{key}={_spell(it)}" for key, it in node.kwargs.items() if key not in _PLACEMENT]
    return f"%{node.name} = {node.target}({', '.join([*map(_spell, node.args), *named])})"


def _scan(inputs: list[Tensor], program: str) -> list[Tensor]:
    return list(torch.ops.fuser.associative_scan(inputs, 0, program))


def rewrite_associative_scans(rewriter: Rewriter) -> None:
    for node in rewriter.graph.nodes:
        if not is_higher_order(node, "associative_scan") or refusal(node, rewriter.options):
            continue
        function, inputs, captured = node.args
        dtypes = {torch.float32 if x.dtype in HALF_DTYPES else x.dtype for x in map(value, inputs)}
        if captured or len(inputs) > _MOST_INPUTS or len(dtypes - {torch.bool}) > 1:
            continue
        body: GraphModule = getattr(rewriter.graph.owning_module, function.target)
        try:
            program = "; ".join(["fuser 1", *map(_statement, body.graph.nodes)])
        except TypeError:
            continue
        rewriter.replace(node, rewriter.call(node, _scan, list(inputs), program))
