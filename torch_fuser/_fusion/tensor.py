"""The half of a fusion's tensor that says what is computed. The ops follow PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import torch

from torch_fuser._fusion.schedule import Schedulable

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Tensor | Number"
Axes: TypeAlias = int | Sequence[int] | None
Subscript: TypeAlias = int | slice | EllipsisType | None

_TO_FLOAT = {"divide", "exp", "log", "sqrt", "rsqrt", "sin", "cos", "tan", "tanh", "erf"}
_NO_BOOL = {"sub", "neg", "absolute", "power"}
_NO_FLOAT = {"bitAnd", "bitOr", "bitXor", "bitNot"}
_COMPARISONS = {"less", "lessEqual", "equal", "notEqual"}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _unpack(sizes: tuple[Any, ...]) -> list[int]:
    """Both f(2, 3) and f((2, 3))."""
    return list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)


def _as_element(value: Number, dtype: torch.dtype) -> Number:
    return torch.tensor(value, dtype=dtype, device="cpu").item()


def _unary(function: str) -> Callable[[Tensor], Tensor]:
    return lambda self: self._math(function, self)


def _binary(function: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: self._math(function, self, other)


def _reflected(function: str) -> Callable[[Tensor, Operand], Tensor]:
    return lambda self, other: self._math(function, other, self)


class Tensor(Schedulable):
    """A value in a `Fusion`. An op that would change nothing returns its operand."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.shape())

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self._native.dtype())

    # ---- Pointwise

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__, __rmul__ = _binary("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __pow__, __rpow__ = _binary("power"), _reflected("power")
    __lt__, __gt__ = _binary("less"), _reflected("less")
    __le__, __ge__ = _binary("lessEqual"), _reflected("lessEqual")
    __eq__, __ne__ = _binary("equal"), _binary("notEqual")  # type: ignore[assignment]
    __and__, __or__, __xor__ = _binary("bitAnd"), _binary("bitOr"), _binary("bitXor")
    __neg__, __invert__ = _unary("neg"), _unary("bitNot")
    __hash__ = Schedulable.__hash__
    maximum, minimum = _binary("maximum"), _binary("minimum")
    abs, sqrt, rsqrt = _unary("absolute"), _unary("sqrt"), _unary("rsqrt")
    exp, log, erf = _unary("exp"), _unary("log"), _unary("erf")
    sin, cos, tan, tanh = _unary("sin"), _unary("cos"), _unary("tan"), _unary("tanh")

    def __bool__(self) -> bool:
        raise TypeError(f"{self.name} has no value until the fusion runs: use where()")

    def where(self, condition: Tensor, other: Operand) -> Tensor:
        """Itself where `condition` holds, and else `other`."""
        test = self._fusion._own(condition, Tensor)
        if condition.dtype != torch.bool:
            raise ValueError(f"where: {condition.name} is {condition.dtype}, not torch.bool")
        dtype = self._result_type([self, other])
        operands = [test, self._widened(self, dtype), self._widened(other, dtype)]
        return self._fusion._wrap(self._fusion._native.math("where", operands)).to(dtype)

    def to(self, dtype: torch.dtype) -> Tensor:
        return self._op("cast", dtype_name(dtype))

    def clone(self) -> Tensor:
        return self._op("copy")

    # ---- Reductions

    def sum(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return self._reduce("sum", dim, keepdim)

    def prod(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return self._reduce("prod", dim, keepdim)

    def amax(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return self._reduce("amax", dim, keepdim)

    def amin(self, dim: Axes = None, keepdim: bool = False) -> Tensor:
        return self._reduce("amin", dim, keepdim)

    # ---- Movement

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        sizes = _unpack(shape)
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = math.prod(self.shape) // -math.prod(sizes)
        return self._op("reshape", sizes)

    def permute(self, *dims: int | Sequence[int]) -> Tensor:
        return self._op("permute", [self._axis("permute", dim) for dim in _unpack(dims)])

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        a, b = self._axis("transpose", dim0), self._axis("transpose", dim1)
        return self.permute([{a: b, b: a}.get(axis, axis) for axis in range(len(self.shape))])

    def expand(self, *shape: int | Sequence[int]) -> Tensor:
        sizes = _unpack(shape)
        for axis in range(-min(len(self.shape), len(sizes)), 0):
            sizes[axis] = self.shape[axis] if sizes[axis] == -1 else sizes[axis]
        return self._op("expand", sizes)

    def __getitem__(self, key: Subscript | tuple[Subscript, ...]) -> Tensor:
        """Slices, integers, `...`, and None for a new broadcast axis."""
        items = list(key) if isinstance(key, tuple) else [key]
        for item in items:
            if isinstance(item, bool) or not isinstance(item, int | slice | EllipsisType | None):
                raise TypeError(f"{self.name} cannot be indexed by a {type(item).__name__}")
        spare = len(self.shape) - sum(isinstance(item, int | slice) for item in items)
        if spare < 0 or items.count(...) > 1:
            raise IndexError(f"{key} does not fit {self.name}, which has {len(self.shape)} axes")
        result, axis = self, 0
        for item in items:
            if isinstance(item, int):
                extent = result.shape[axis]
                if not -extent <= item < extent:
                    raise IndexError(f"{self.name} has no element {item} in an axis of {extent}")
                result = result._op("slice", axis, item % extent, 1, 1)._op("squeeze", [axis])
                continue
            if isinstance(item, slice):
                taken = range(result.shape[axis])[item]
                result = result._op("slice", axis, taken.start, len(taken), taken.step)
            elif item is None:
                result = result._op("unsqueeze", [axis])
            axis += spare if item is ... else 1
        return result

    def pad(self, widths: Sequence[int], value: Number = 0) -> Tensor:
        """As `F.pad`: two widths for the last axis, then the one before. A negative one crops."""
        if len(widths) % 2:
            raise ValueError(f"pad({self.name}, {list(widths)}): each axis takes two widths")
        result, value = self, _as_element(value, self.dtype)
        for pair in range(len(widths) // 2):
            axis = self._axis("pad", -1 - pair)
            result = result._op("pad", axis, widths[2 * pair], widths[2 * pair + 1], value)
        return result

    def flip(self, *dims: int | Sequence[int]) -> Tensor:
        result = self
        for axis in self._axes("flip", _unpack(dims)):
            result = result._op("flip", axis)
        return result

    def repeat(self, *repeats: int | Sequence[int]) -> Tensor:
        counts = _unpack(repeats)
        if len(counts) < len(self.shape):
            raise ValueError(f"repeat({self.name}, {counts}): it has {len(self.shape)} axes")
        result = self._op("unsqueeze", range(len(counts) - len(self.shape)))
        for axis, times in enumerate(counts):
            result = result._op("repeat", axis, times, False)
        return result

    def repeat_interleave(self, repeats: int, dim: int) -> Tensor:
        return self._op("repeat", self._axis("repeat_interleave", dim), repeats, True)

    def _op(self, name: str, *arguments: Any) -> Tensor:
        return self._fusion._wrap(getattr(self._native, name)(*arguments))

    def _axis(self, action: str, dim: int) -> int:
        rank = len(self.shape)
        if not -rank <= dim < rank:
            raise ValueError(f"{action}({self.name}, axis {dim}): {self.name} has {rank} axes")
        return dim % rank

    def _axes(self, action: str, dims: Sequence[int]) -> list[int]:
        axes = [self._axis(action, dim) for dim in dims]
        if len(set(axes)) < len(axes):
            raise ValueError(f"{action}({self.name}, {list(dims)}): an axis is named twice")
        return axes

    def _result_type(self, operands: Sequence[Operand]) -> torch.dtype:
        def stand_in(operand: Operand) -> Any:
            if isinstance(operand, bool | int | float):
                return operand
            self._fusion._own(operand, Tensor)
            return torch.empty([0] * len(operand.shape), dtype=operand.dtype, device="cpu")

        return torch.result_type(stand_in(operands[0]), stand_in(operands[-1]))

    def _widened(self, operand: Operand, dtype: torch.dtype) -> Any:
        """The operand in the type that arithmetic on `dtype` runs in."""
        wide = _compute_type(dtype)
        if isinstance(operand, Tensor):
            return operand.to(dtype).to(wide)._native
        return self._fusion._native.constant(operand, dtype_name(wide))

    def _math(self, function: str, *operands: Operand) -> Tensor:
        dtype = self._result_type(operands)
        if function in _TO_FLOAT and not dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        if (function in _NO_FLOAT and dtype.is_floating_point) or (
            function in _NO_BOOL and dtype == torch.bool
        ):
            raise ValueError(f"{function}({self.name}) is not defined for {dtype}")
        compares = function in _COMPARISONS
        if compares and dtype.is_floating_point:  # x == 0.1 holds if x was rounded from 0.1
            operands = tuple(
                _as_element(x, dtype) if isinstance(x, Number) else x for x in operands
            )
        natives = [self._widened(operand, dtype) for operand in operands]
        result = self._fusion._wrap(self._fusion._native.math(function, natives))
        return result if compares else result.to(dtype)

    def _reduce(self, name: str, dim: Axes, keepdim: bool) -> Tensor:
        dims = [dim] if isinstance(dim, int) else dim or range(len(self.shape))
        axes = self._axes(name, dims)
        if name in ("amax", "amin") and any(self.shape[axis] == 0 for axis in axes):
            raise ValueError(f"{name}({self.name}, {list(dims)}): an axis has no elements")
        counts = name in ("sum", "prod") and not self.dtype.is_floating_point
        dtype = torch.int64 if counts else self.dtype
        result = self.to(_compute_type(dtype))._op("reduce", name, axes).to(dtype)
        return result if keepdim else result._op("squeeze", axes)
