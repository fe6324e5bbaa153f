"""Random ops as pure functions of a seed, so that backward can draw again instead of saving.

A graph draws one seed for each device, with PyTorch's generator. Each op reads its own streams.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import aten, axis_order, tensors_of
from torch_fuser._fx.graph.rewrite import Function, Rewriter, downcast, inverse, upcast

UNIFORM = torch.ops.fuser.uniform.default


def _draw_seed(device: torch.device) -> Tensor:
    return torch.randint(-(2**63), 2**63 - 1, (1,), dtype=torch.int64, device=device)


class _Source:
    """Uniform values in [0, 1), in the shape, axis order and dtype of the op's result."""

    def __init__(self, seed: Tensor, shape: Any, order: list[int], dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._seed, self._shape, self._order = seed, shape, order

    def draw(self) -> Tensor:
        # Neighbours in memory then come from one call of the generator.
        values = UNIFORM(self._seed, [self._shape[axis] for axis in self._order], 0)
        return (
            values if self._order == sorted(self._order) else values.permute(inverse(self._order))
        )


def _dropout(source: _Source, x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0.0 if train is False else p
    keep = source.draw() >= p
    return x * keep * (0.0 if p == 1 else 1 / (1 - p)), keep


def _rand(source: _Source, *_: Any) -> Tensor:
    values = source.draw()
    if source.dtype == torch.float32:
        return values
    steps = 2 / torch.finfo(source.dtype).eps  # rounding to nearest could give 1
    return downcast((values * steps).floor() / steps, source.dtype)


def _randn(source: _Source, *_: Any) -> Tensor:
    radius = (-2 * (1 - source.draw()).log()).sqrt()
    return downcast(radius * (2 * math.pi * source.draw()).cos(), source.dtype)


def _bernoulli(source: _Source, _: Tensor, p: float = 0.5) -> Tensor:
    return (source.draw() < p).to(source.dtype)


def dropout_backward(grad: Tensor, keep: Tensor, scale: float) -> Tensor:
    return downcast(upcast(grad) * keep * scale, grad.dtype)


_RULES: dict[Any, Function] = {
    aten.native_dropout.default: _dropout,
    aten.rand.default: _rand,
    aten.rand_like.default: _rand,
    aten.randn.default: _randn,
    aten.randn_like.default: _randn,
    aten.bernoulli.p: _bernoulli,
}


def _apply(rule: Function, seed: Tensor, order: list[int], dtype: torch.dtype, *args: Any) -> Any:
    shape = args[0].shape if isinstance(args[0], Tensor) else args[0]
    return rule(_Source(seed, shape, order, dtype), *args)


def _can_rewrite(node: Node, rewriter: Rewriter) -> bool:
    if node.target not in _RULES or refusal(node, rewriter.options):
        return False
    if (
        node.kwargs.get("generator") is not None
        or node.meta.get("partitioner_tag") == "is_backward"
    ):
        return False
    if any(isinstance(operand, Node) for operand in node.args[1:]):
        return False  # a probability that is not known yet
    # Our values have 24 random bits, which is too few for a float64 result.
    return _RULES[node.target] not in (_rand, _randn) or tensors_of(node)[0].element_size() < 8


def rewrite_random_ops(rewriter: Rewriter) -> None:
    graph = rewriter.graph
    seeds: dict[torch.device, Node] = {}
    for node in graph.nodes:
        if not _can_rewrite(node, rewriter):
            continue
        result = tensors_of(node)[0]
        if result.device not in seeds:
            first = next(other for other in graph.nodes if other.op != "placeholder")
            seed = seeds[result.device] = rewriter.call(first, _draw_seed, result.device)
            seed.meta = {"val": seed.meta["val"], "partitioner_tag": "is_forward"}
        layout = axis_order(result), result.dtype
        rule, seed = _RULES[node.target], seeds[result.device]
        rewriter.replace(node, rewriter.call(node, _apply, rule, seed, *layout, *node.args))
    draws = [user for seed in seeds.values() for user in seed.users]
    for stream, draw in enumerate(draws):
        draw.args = (*draw.args[:2], stream)
