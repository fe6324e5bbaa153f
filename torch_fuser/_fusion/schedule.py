"""The half of a fusion's tensor that says how it is computed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from torch_fuser._fusion.ids import Id

if TYPE_CHECKING:
    from torch_fuser._fusion.fusion import Fusion
    from torch_fuser._fusion.tensor import Tensor

Self = TypeVar("Self", bound="Schedulable")
_LARGEST_FACTOR = 2**30


class Schedulable:
    """An axis is a position in `loop`, and may count from the end. Calls can be chained."""

    def __init__(self, fusion: Fusion, native: Any) -> None:
        self._fusion = fusion
        self._native = native

    @property
    def name(self) -> str:
        return self._native.name()

    @property
    def root(self) -> list[Id]:
        """The axes as its producers see them."""
        return self._domain(0)

    @property
    def logical(self) -> list[Id]:
        """The axes of its shape."""
        return self._domain(1)

    @property
    def loop(self) -> list[Id]:
        """Its loops, from the outermost in."""
        return self._domain(2)

    @property
    def inline_position(self) -> int:
        """How many of its loops it shares with its consumers."""
        return self._native.inline_position()

    def split(self: Self, axis: int, factor: int, *, outer: bool = False) -> Self:
        """Makes two axes of one. `factor` is the inner or outer extent, and need not divide."""
        if not 0 < factor <= _LARGEST_FACTOR:
            raise ValueError(
                f"split({self.name}, axis {axis}): the factor must be from 1 to 2**30, not {factor}"
            )
        self._edit().split(axis, factor, outer)
        return self

    def merge(self: Self, outer: int, inner: int) -> Self:
        """Makes one axis of two, at the earlier of their positions."""
        self._edit().merge(outer, inner)
        return self

    def reorder(self: Self, *order: int) -> Self:
        """Position i gets the axis that was at `order[i]`."""
        self._edit().reorder(order)
        return self

    def swizzle(self: Self, x: int, y: int) -> Self:
        """XORs axis `y`, whose extent is a power of two, with `x`: against bank conflicts."""
        self._edit().swizzle(x, y)
        return self

    def swizzle2d(self: Self, x: int, y: int) -> Self:
        """Runs axis `y` backward where `x` is odd, which visits tiles in a snake's order."""
        self._edit().swizzle2d(x, y)
        return self

    def parallelize(self: Self, axis: int, kind: str) -> Self:
        """Sets the parallel type of a loop, such as "block_x", "thread_x" or "vectorize"."""
        loop = self.loop
        if not -len(loop) <= axis < len(loop):
            raise ValueError(
                f"parallelize({self.name}, axis {axis}): {self.name} has {len(loop)} loop axes: "
                f"{loop}"
            )
        self._edit()
        loop[axis]._native.parallelize(kind)
        return self

    def cache(self, memory: str = "registers") -> Tensor:
        """A copy in "registers" or in "shared" memory, which its present consumers read instead."""
        if memory not in ("registers", "shared"):
            raise ValueError(f"cache({self.name}): {memory!r} is neither 'registers' nor 'shared'")
        return self._fusion._wrap(self._edit().cache(memory == "shared"))

    def extra_id(self, like: Id) -> Id:
        """A clone of another tensor's axis, for `set_loop_domain`."""
        return Id(self._fusion, self._edit().add_extra_id(self._fusion._own(like, Id)))

    def set_loop_domain(self: Self, ids: Sequence[Id]) -> Self:
        """Takes any of its own and extra IDs that cover `logical` exactly once."""
        self._edit().set_loop_domain([self._fusion._own(each, Id) for each in ids])
        return self

    def inline_at(self: Self, position: int) -> Self:
        """Computes it inside the first `position` loops of its consumers. -1 is all of them."""
        self._edit().inline_at(position)
        return self

    def __repr__(self) -> str:
        return self._native.text()

    def _domain(self, which: int) -> list[Id]:
        return [Id(self._fusion, each) for each in self._native.domains()[which]]

    def _edit(self) -> Any:
        self._fusion._edit()
        return self._native
