"""Puts a fused module's results back into containers that FX cannot write out.

Saved modules hold this class by its name and module, so those and its fields must stay.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree

# None for a leaf, or else a container's type, pytree's context for it, and its children.
Shape = tuple[Any, Any, list[Any]] | None


def _shape_of(layout: pytree.TreeSpec) -> Shape:
    if layout.is_leaf():
        return None
    return layout.type, layout.context, [_shape_of(child) for child in layout.children()]


def _fill(shape: Shape, leaves: Iterator[Any]) -> Any:
    if shape is None:
        return next(leaves)
    kind, context, children = shape
    items = [_fill(child, leaves) for child in children]
    return pytree.SUPPORTED_NODES[kind].unflatten_fn(items, context)


def is_plain(layout: pytree.TreeSpec) -> bool:
    """Whether FX keeps these containers. It makes a dict of a subclass of dict, for one."""
    is_builtin = layout.is_leaf() or layout.type in (tuple, list, dict)
    return is_builtin and all(map(is_plain, layout.children()))


class Containers(torch.nn.Module):
    """A module, since loading traces a graph's code again and leaves only submodules whole."""

    def __init__(self, layout: pytree.TreeSpec) -> None:
        super().__init__()
        self.shape = _shape_of(layout)

    def forward(self, leaves: Sequence[Any]) -> Any:
        return _fill(self.shape, iter(leaves))
