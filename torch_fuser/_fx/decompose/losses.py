"""Cross-entropy without a stored copy of the log-probabilities.

    log_p(x)    (x - max) - log(sum(exp(x - max)))
    forward     loss = -log_p(x[target])
    backward    dx = (exp(log_p(x)) - onehot(target)) * g

The maximum and the logarithm stay apart, as their sum would lose the last bits of the smaller.
Eager's backward also sums each row of nll_loss's gradient. That sum is known: the row has one
element that is not zero.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.graph.fusibility import refusal
from torch_fuser._fx.graph.nodes import RESHAPES, argument, aten, is_float8, numel, value
from torch_fuser._fx.graph.rewrite import Function, Rewriter, downcast, unrounded, upcast

_FORWARD = (aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
_BACKWARD = (aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
_COPIES = (aten._to_copy.default, aten.clone.default)
_NONE, _MEAN = 0, 1  # ATen's codes for `reduction`


def _class_axis(scores: Tensor) -> int:
    return min(1, scores.dim() - 1)


def _targets(scores: Tensor, target: Tensor, weight: Any, ignored: int) -> tuple[Any, Any, Any]:
    """Which targets count, their classes and their weights, each with a class axis of size 1."""
    axis = _class_axis(scores)
    target = target.long().reshape(*scores.shape[:axis], 1, *scores.shape[axis + 1 :])
    counts = target != ignored
    classes = torch.where(counts, target, 0)
    return counts, classes, None if weight is None else upcast(weight[classes])


def _nll_loss(
    scores: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int, offsets: Any = None
) -> tuple[Tensor, Tensor]:
    """`scores` are log-probabilities, or logits if their offsets are given."""
    axis = _class_axis(scores)
    counts, classes, weights = _targets(scores, target, weight, ignored)
    picked = upcast(scores.gather(axis, classes))
    losses = -picked if offsets is None else -_log_softmax(picked, offsets)
    losses = torch.where(counts, losses if weights is None else losses * weights, 0)
    total = (counts.to(losses.dtype) if weights is None else torch.where(counts, weights, 0)).sum()
    if reduction == _NONE:
        return losses.squeeze(axis), total
    return losses.sum() / total if reduction == _MEAN else losses.sum(), total


def _gradient_at_targets(
    grad: Tensor,
    scores: Tensor,
    target: Tensor,
    weight: Any,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    counts, _, weights = _targets(scores, target, weight, ignored)
    grad = upcast(grad).reshape(counts.shape) if reduction == _NONE else upcast(grad)
    grad = grad / upcast(total) if reduction == _MEAN else grad
    return torch.where(counts, -grad if weights is None else -grad * weights, 0)


def _nll_loss_backward(grad: Tensor, scores: Tensor, target: Tensor, *rest: Any) -> Tensor:
    at_targets = _gradient_at_targets(grad, scores, target, *rest)
    axis = _class_axis(scores)
    classes = torch.arange(scores.shape[axis], device=scores.device)
    classes = classes.view(-1, *[1] * (scores.dim() - axis - 1))
    is_target = classes == target.reshape(at_targets.shape)
    return downcast(torch.where(is_target, at_targets, 0), scores.dtype)


def _offsets(logits: Tensor, axis: int) -> list[Tensor]:
    wide = upcast(logits)
    largest = wide.amax(axis, keepdim=True)
    return [largest, (wide - largest).exp().sum(axis, keepdim=True).log()]


def _log_softmax(logits: Tensor, offsets: list[Tensor]) -> Tensor:
    return upcast(logits) - offsets[0] - offsets[1]


def _log_softmax_backward(
    terms: list[Tensor], sums: list[Tensor], result: Tensor, axis: int, dtype: torch.dtype
) -> Tensor:
    def add(parts: list[Tensor], shape: Any) -> Tensor:
        return functools.reduce(torch.add, (upcast(part).reshape(shape) for part in parts))

    total = add(sums, [1 if index == axis else size for index, size in enumerate(result.shape)])
    return downcast(add(terms, result.shape) - upcast(result).exp() * total, dtype)


def _row_sum(grad: Tensor, axis: int) -> Tensor:
    return upcast(grad).sum(axis, keepdim=True)


def _source(node: Any, axis: int, may_skip_rounding: bool = True) -> Node:
    """Looks through casts, copies and reshapes that keep the device and the leading axes."""

    def leading(item: Any) -> str:
        return f"{value(item).device} {value(item).shape[: axis + 1]}"

    while node.target in _COPIES + RESHAPES and leading(node) == leading(node.args[0]):
        before, after = value(node.args[0]).dtype, value(node).dtype
        if is_float8(before) or is_float8(after):
            break
        rounds = torch.promote_types(before, after) != after
        if not before.is_floating_point or (rounds and not may_skip_rounding):
            break
        node = node.args[0]
    return node


def _terms(grad: Any, axis: int) -> list[Node]:
    """A gradient as a sum: label smoothing adds a second term to that of nll_loss."""
    grad = _source(grad, axis)
    if grad.target is aten.add.Tensor and not grad.kwargs:
        left, right = (getattr(value(operand), "shape", None) for operand in grad.args)
        if str(left) == str(right):
            return [_source(operand, axis) for operand in grad.args]
    return [grad]


def _axis(node: Node) -> int:
    return int(argument(node, "dim") % max(1, value(node).dim()))


def _rewrite_forward(rewriter: Rewriter, loss: Node) -> None:
    scores = value(loss.args[0])
    axis = _class_axis(scores)
    source = _source(loss.args[0], axis, may_skip_rounding=False)
    if source.target is not aten._log_softmax.default or _axis(source) != axis:
        return
    if refusal(source, rewriter.options) or numel(scores) == 0:
        return
    logits = source.args[0]
    offsets = rewriter.call(source, _offsets, logits, axis)
    results = rewriter.call(loss, _cross_entropy, logits, offsets, *loss.args)
    rewriter.replace(loss, results)
    rewriter.replace(source, rewriter.call(source, _log_softmax, logits, offsets))


def _cross_entropy(logits: Tensor, offsets: list[Tensor], scores: Tensor, *rest: Any) -> Any:
    shape, axis = scores.shape, _class_axis(scores)
    offsets = [each.reshape(*shape[:axis], 1, *shape[axis + 1 :]) for each in offsets]
    target, weight, reduction, ignored = rest
    return _nll_loss(logits.reshape(shape), target, weight, reduction, ignored, offsets)


def _rewrite_backward(rewriter: Rewriter, node: Node) -> None:
    grad, log_probabilities, _, dtype = node.args
    axis = _axis(node)
    terms = _terms(grad, axis)
    known = [term.target in _BACKWARD and _class_axis(value(term)) == axis for term in terms]
    if not any(known):
        return
    sums = [
        rewriter.call(node, _gradient_at_targets, *term.args[:-1], unrounded(term.args[-1]))
        if is_known
        else rewriter.call(node, _row_sum, term, axis)
        for term, is_known in zip(terms, known)
    ]
    operands = terms, sums, unrounded(log_probabilities), axis, dtype
    result = rewriter.call(node, _log_softmax_backward, *operands)
    rewriter.replace(node, result)


def rewrite_cross_entropy(rewriter: Rewriter) -> None:
    for node in rewriter.graph.nodes:
        is_backward = node.target is aten._log_softmax_backward_data.default
        if (is_backward or node.target in _FORWARD) and not refusal(node, rewriter.options):
            (_rewrite_backward if is_backward else _rewrite_forward)(rewriter, node)


LOSSES: dict[Any, Function] = {
    **dict.fromkeys(_FORWARD, _nll_loss),
    **dict.fromkeys(_BACKWARD, _nll_loss_backward),
}
