"""Axes, and the graphs that say which of them are the same."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_fuser._fusion.fusion import Fusion


@dataclass(frozen=True, repr=False)
class Id:
    """An iteration domain: one axis of one tensor."""

    _fusion: Fusion
    _native: Any

    @property
    def name(self) -> str:
        """Such as "i3". The letter is i for iteration, r for reduction and b for broadcast."""
        return self._native.name()

    @property
    def extent(self) -> int:
        return self._native.extent()

    def __repr__(self) -> str:
        return self._native.text()


class IdGraph:
    """Groups of IDs, as they were when the graph was built. Changing it changes no fusion."""

    def __init__(self, fusion: Fusion, native: Any) -> None:
        self._fusion = fusion
        self._native = native

    def mapped(self, a: Id, b: Id) -> bool:
        return self._native.mapped(self._fusion._own(a, Id), self._fusion._own(b, Id))

    def map(self, a: Id, b: Id) -> None:
        """Joins two groups, and those that equal transforms derive from them."""
        pair = self._fusion._own(a, Id), self._fusion._own(b, Id)
        if a.extent != b.extent:
            raise ValueError(f"map({a}, {b}): their extents differ")
        self._native.map(*pair)

    def groups(self) -> list[list[Id]]:
        return [[Id(self._fusion, member) for member in group] for group in self._native.groups()]

    def copy(self) -> IdGraph:
        return IdGraph(self._fusion, self._native.copy())

    def to_mermaid(self) -> str:
        """A picture of the groups, and of the transforms between them."""
        lines = ["flowchart TD"]
        node: dict[str, str] = {}
        for group in self.groups():
            names = [member.name for member in group]
            node |= dict.fromkeys(names, f"g{names[0][1:]}")
            extents = " or ".join(map(str, sorted({member.extent for member in group})))
            lines.append(f'{node[names[0]]}["{" ".join(names)}: {extents}"]')
        for number, (title, *sides) in enumerate(self._native.transforms()):
            inputs, outputs = (" & ".join(node[each.name()] for each in side) for side in sides)
            lines.append(f'{inputs} --> t{number}(["{title}"]) --> {outputs}')
        return "\n    ".join(lines)

    def __repr__(self) -> str:
        return self._native.text()
