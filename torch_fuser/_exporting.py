"""Calls of programs in a form that torch.export.save can write.

It writes a list of scalars only if it is not empty and they are of one type. Saved programs name
the op that is defined here, so its schema must stay.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Scalars = list[Any] | None


def _run_exported(
    program: str,
    written: list[Tensor],
    tensors: list[Tensor],
    kinds: str,
    bools: Scalars,
    ints: Scalars,
    floats: Scalars,
) -> list[Tensor]:
    """`kinds` has a letter for each scalar, which says from which list it comes."""
    lists = {"b": iter(bools or ()), "i": iter(ints or ()), "f": iter(floats or ())}
    scalars: list[Any] = [next(lists[kind]) for kind in kinds]
    if any(isinstance(each, torch.SymInt | torch.SymFloat | torch.SymBool) for each in scalars):
        # This is a trace, in which `run` would fix their values if a tensor needs a gradient.
        return list(torch.ops.fuser._interpret(program, written, tensors, scalars))
    if written:
        return list(torch.ops.fuser.run_.default(program, written, tensors, scalars))
    return list(torch.ops.fuser.run.default(program, tensors, scalars))


_NAME = "fuser::_run_exported"
torch.library.define(
    _NAME,
    "(str program, Tensor(a!)[] written, Tensor[] tensors, str kinds, Scalar[]? bools, "
    "Scalar[]? ints, Scalar[]? floats) -> Tensor[]",
)
torch.library.impl(_NAME, "CompositeImplicitAutograd", _run_exported)


def _kind(scalar: Any) -> str:
    if isinstance(scalar, bool | torch.SymBool):
        return "b"
    return "i" if isinstance(scalar, int | torch.SymInt) else "f"


class SavableCalls(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.fuser.run.default:
            args = args[0], [], *args[1:]
        elif func is not torch.ops.fuser.run_.default:
            return func(*args, **(kwargs or {}))
        *operands, scalars = args
        kinds = "".join(map(_kind, scalars))
        lists = [[x for x in scalars if _kind(x) == kind] or None for kind in "bif"]
        return torch.ops.fuser._run_exported.default(*operands, kinds, *lists)
