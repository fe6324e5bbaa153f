"""Which tensors of a call share memory. Saved fused modules name the op that is defined here."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fuser._library import native


@functools.lru_cache(256)
def _share_a_byte(first: tuple[Any, ...], second: tuple[Any, ...], distance: int) -> bool:
    """Each is an element's size, the sizes and the strides. The second starts `distance` later."""
    unit = math.gcd(first[0], second[0], distance)
    windows = [
        ([*shape, size // unit], [*(step * size // unit for step in strides), 1], start // unit)
        for (size, shape, strides), start in (
            (first, max(-distance, 0)),
            (second, max(distance, 0)),
        )
    ]
    ends = (start + sum((n - 1) * step for n, step in zip(*axes)) for *axes, start in windows)
    taken = torch.zeros(max(ends) + 1, dtype=torch.bool, device="cpu")
    taken.as_strided(*windows[0]).fill_(True)
    return bool(taken.as_strided(*windows[1]).any())


def true_overlaps(values: Sequence[Any], candidates: Sequence[Any]) -> list[tuple[int, int, int]]:
    """Those of `native.find_overlaps` that share memory: the halves of each row do not."""

    def layout(x: Tensor) -> tuple[Any, ...]:
        return x.element_size(), tuple(x.shape), x.stride()

    return [
        (first, second, distance)
        for first, second, distance in candidates
        if distance == 0 or _share_a_byte(layout(values[first]), layout(values[second]), distance)
    ]


def _assert_apart(tensors: list[Tensor], times: list[int], names: str) -> None:
    """Four times for each tensor: its first write and its last use, in two orders of the ops."""
    rows = [times[start : start + 4] for start in range(0, len(times), 4)]
    candidates = native.find_overlaps(tuple(tensors), [row[0] >= 0 for row in rows])
    for *pair, _ in true_overlaps(tensors, candidates):
        for written, other in (pair, pair[::-1]):
            if any(0 <= rows[written][at] < rows[other][at + 1] for at in (0, 2)):
                first, second = (names.split()[index] for index in (written, other))
                raise AssertionError(
                    f"This fused module writes to {first}, so {second} must be another tensor, "
                    "in other memory."
                )


_NAME = "fuser::_assert_apart"
torch.library.define(_NAME, "(Tensor[] tensors, int[] times, str names) -> ()")
torch.library.impl(_NAME, "CompositeImplicitAutograd", _assert_apart)
torch.fx.node.has_side_effect(torch.ops.fuser._assert_apart.default)
