"""What each value of a case must be, and how far from that a right kernel may land.

A value is exact if no rounding has touched it, and must then be eager's. Only exact values may feed
a comparison or the like. For the others, the program runs again in float64 with noise the size of a
rounding added at each step, and the spread of the results is the tolerance.
"""

import itertools
import math
from dataclasses import dataclass

import torch

from fuzzing.case import Call, Scalar, make_tensor

_CASTS = ("_to_copy.default", "slice_scatter.default")


class NoReference(Exception):
    """The program is valid, but has no one right result, or is too large."""


def _is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _widen(dtype):
    return torch.float64 if dtype.is_floating_point else dtype


def _magnitudes(tensor):
    return tensor.double().nan_to_num(0, 0, 0).abs()


def largest(tensor):
    return float(_magnitudes(tensor).max()) if tensor.numel() else 0.0


def same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


@dataclass
class Value:
    eager: object
    wide: list  # in float64: plain, and then with noise
    exact: bool


class Reference:
    def __init__(self, most_elements):
        self._most_elements = most_elements
        self.values = {}
        self._generator = torch.Generator().manual_seed(0)

    def add(self, number, node, sizes):
        """Raises eager's error, or NoReference."""
        if isinstance(node, Call):
            self._add_call(number, node)
            return
        if isinstance(node, Scalar):
            value = node.value
        else:
            recipe = node.recipe(sizes, number)
            self._check_size(torch.empty(recipe[0], device="meta"))
            value = make_tensor(*recipe)
        self.values[number] = Value(value, self._versions([value] * 3, value, None), exact=True)

    def _add_call(self, number, call):
        operands = {n: self.values[n] for n in call.operands()}
        floats = [value.eager for value in operands.values() if _is_float(value.eager)]
        exact = all(value.exact for value in operands.values())
        eager = self._evaluate(call, {n: value.eager for n, value in operands.items()})
        if call.needs_exact and not exact:
            raise NoReference
        if call.op == "div.Tensor" and _may_be_zero_over_zero(
            *(operands[r.number] for r in call.args)
        ):
            raise NoReference
        if call.op == "layer_norm.default" and any(t.isinf().any() for t in floats[1:]):
            raise NoReference  # the weight may meet an element that is 0 but for rounding
        is_cast_to_integer = call.op in _CASTS and not _is_float(eager)
        if is_cast_to_integer and floats and not _fits(floats[0], eager.dtype):
            raise NoReference
        if call.op == "constant_pad_nd.default" and eager.dtype == torch.float8_e8m0fnu:
            raise NoReference  # it has no zero, which only the CPU minds
        if call.keeps_dtypes:
            if any(tensor.isnan().any() for tensor in floats):
                raise NoReference  # the bits of a computed NaN are not specified
            wide = [eager.to(_widen(eager.dtype))] * 3
        else:
            versions = ({n: v.wide[i] for n, v in operands.items()} for i in range(3))
            wide = [call.evaluate(version, _widen) for version in versions]
        if _is_float(eager):
            if largest(wide[0]) > (1e4 if eager.dtype == torch.float16 else 1e6):
                raise NoReference
            # Sums of sixteenths under 2^20 are exact in float32, in any order.
            exact &= call.keeps_exact and bool(same(wide[0], eager.double()).all())
            exact &= bool((_magnitudes(eager) * 16 % 1 == 0).all())
            tensors = [v.eager for v in operands.values() if isinstance(v.eager, torch.Tensor)]
            exact &= all(largest(t) < 2048 and _magnitudes(t).sum() < 2**20 for t in tensors)
        elif isinstance(eager, torch.Tensor) and not torch.equal(eager, wide[0]):
            raise NoReference  # promotion to a narrow float rounded an operand
        scale = None if exact else max(map(largest, floats), default=0.0)
        if scale and _is_float(eager) and eager.dtype == torch.float64:
            # The reference is then no more precise than the kernel, and may add up in one chain.
            sums = 1 if "batch_norm" in call.op else max(eager.numel(), 1)
            scale *= max(1, floats[0].numel() / sums / 64)
        self.values[number] = Value(eager, self._versions(wide, eager, scale), exact)

    def _evaluate(self, call, operands):
        # A broadcast or a selection can be as large as the product of its operands.
        shapes = [
            value.shape[::-1] for value in operands.values() if isinstance(value, torch.Tensor)
        ]
        elements = math.prod(map(max, itertools.zip_longest(*shapes, fillvalue=1)))
        if call.op == "index_select.default":
            source, axis, index = call.args
            source, index = operands[source.number], operands[index.number]
            elements = source.numel() // max(source.size(axis), 1) * index.numel()
        if elements > self._most_elements:
            raise NoReference
        return self._check_size(call.evaluate(operands))

    def _check_size(self, value):
        if isinstance(value, torch.Tensor) and (
            value.numel() > self._most_elements or value.dim() > 6
        ):
            raise NoReference
        return value

    def _versions(self, wide, eager, scale):
        """`scale` is the size of the operands of a step that rounds."""
        if not _is_float(eager):
            return wide
        plain, *noisy = (version.double() for version in wide)
        if scale is not None:
            step = torch.finfo(torch.float64 if eager.dtype == torch.float64 else torch.float32).eps
            size = _magnitudes(plain) * max(torch.finfo(eager.dtype).eps, 4 * step)
            size += 4 * step * scale + torch.finfo(eager.dtype).tiny / 1024
            noise = torch.rand(plain.shape, generator=self._generator, dtype=torch.float64) - 0.5
            noise = size * (noise + noise.sign() / 2)
            noisy = [noisy[0] + noise, noisy[1] - noise]
        # Which zero a maximum or a sum gives is not specified.
        noisy = [torch.where(v == 0, zero, v) for v, zero in zip(noisy, (0.0, -0.0))]
        return [plain, *noisy]

    def disagreement(self, number, actual):
        """A description of the first wrong element, or None."""
        value = self.values[number]
        eager, (plain, *noisy) = value.eager, value.wide
        if not _is_float(eager):
            wrong = actual != eager
        else:
            actual, eager = actual.double(), eager.double()
            versions = torch.stack([eager, *noisy])
            finite = plain.isfinite() & versions.isfinite().all(0)
            spread = largest(torch.where(finite, versions - plain, 0))
            # The noise of a few elements can cancel, and the reference has a last bit of its own.
            spread = max(spread, largest(plain) * torch.finfo(torch.float64).eps)
            tolerance = 0 if value.exact else 16 * spread
            wrong = finite & ~((actual - plain).abs() <= tolerance)
            wrong |= ~finite & same(versions, plain).all(0) & ~same(actual, plain)
        if not wrong.any():
            return None
        at = tuple(wrong.nonzero()[0].tolist())
        count = f"{int(wrong.sum())} of {wrong.numel()} elements"
        return f"{count} differ: at {at}, {actual[at].item()} for {eager[at].item()}"


def _may_be_zero_over_zero(dividend, divisor):
    """Where one of them is 0 but for rounding, NaN is as right as 0 or an infinity."""

    def may_be_zero(value):
        _, above, below = value.wide
        return (above.double() * below.double()) <= 0

    both_zero = may_be_zero(dividend) & may_be_zero(divisor)
    return not (dividend.exact and divisor.exact) and bool(both_zero.any())


def _fits(tensor, dtype):
    if dtype == torch.bool:
        return True
    limits = torch.iinfo(dtype)
    return bool(((tensor.double() >= limits.min) & (tensor.double() <= limits.max)).all())


def evaluate(case, sizes):
    reference = Reference(case.most_elements)
    for number, node in case.live.items():
        reference.add(number, node, sizes)
    return reference
