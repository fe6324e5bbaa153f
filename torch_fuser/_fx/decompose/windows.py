"""The sliding windows of a pooling, along one axis."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torch_fuser._fx.graph.nodes import argument


class Axis(NamedTuple):
    pixels: int
    windows: int
    side: int
    stride: int
    padding: int

    def margins(self) -> tuple[int, int]:
        """What the windows reach before and after the pixels. A negative one crops."""
        reach = (self.windows - 1) * self.stride + self.side
        return self.padding, reach - self.padding - self.pixels

    def at(self, place: int) -> slice:
        """That place of every window."""
        return slice(place, place + (self.windows - 1) * self.stride + 1, self.stride)

    def first_places(self, device: torch.device) -> Tensor:
        """Those that are no padding."""
        return (self.padding - torch.arange(self.windows, device=device) * self.stride).clamp(min=0)

    def covers(self, device: torch.device) -> list[tuple[tuple[int, int], Tensor]]:
        """For a pixel's last window and each before it, how to line the repeated windows up with
        the pixels, and each pixel's place there, which may be past the window's end."""
        last = (torch.arange(self.pixels, device=device) + self.padding) % self.stride
        spare, found = self.pixels - self.windows * self.stride, []
        for back in range(0, self.side, self.stride):
            found.append(((back - self.padding, spare + self.padding - back), last + back))
        return found


def pad_axis(x: Tensor, dim: int, margins: Sequence[int]) -> Tensor:
    """Puts zeros before and after one axis, which counts from the end. A negative margin crops."""
    return F.pad(x, [0, 0] * (-1 - dim) + list(margins)) if any(margins) else x


def add_all(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.add, terms)


def setting(node: Node, name: str, rank: int) -> list[int]:
    """A parameter of a pooling or of its backward, for each axis."""
    given = argument(node, name) or (argument(node, "kernel_size") if name == "stride" else 0)
    return (list(given) * rank)[:rank] if isinstance(given, list | tuple) else [given] * rank


def axes_of(node: Node, pixels: torch.Size, windows: torch.Size) -> list[tuple[int, ...]] | None:
    """The fields of each Axis, if all are constants."""
    settings = (setting(node, name, len(pixels)) for name in ("kernel_size", "stride", "padding"))
    axes: list[tuple[int, ...]] = list(zip(pixels, windows, *settings))
    return axes if all(type(number) is int for axis in axes for number in axis) else None
