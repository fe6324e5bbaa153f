"""The option "check": runs each region in the interpreter too, and compares."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_fuser._fake import interpret
from torch_fuser._fx.graph.nodes import is_float8

# Well above the rounding of a long chain of ops, and well below what a wrong index does.
_EPSILONS = 16


def _epsilon(dtype: torch.dtype) -> float:
    """A float8 is rounded once, and its own epsilon would let any result pass."""
    return torch.finfo(torch.bfloat16 if is_float8(dtype) else dtype).eps


def epsilon_of(values: Sequence[Any]) -> float:
    dtypes = {value.dtype for value in values if isinstance(value, Tensor)}
    epsilons = [_epsilon(dtype) for dtype in dtypes if dtype.is_floating_point]
    return max([*epsilons, 8 * torch.finfo(torch.float32).eps])


def describe_fault(got: Tensor, expected: Tensor, epsilon: float, near: Any = None) -> str:
    """Empty if the two agree. `near` is as right as `expected`, and shows its uncertainty."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"is {got.dtype}{list(got.shape)}, not {expected.dtype}{list(expected.shape)}"
    near = expected if near is None or near.shape != expected.shape else near
    if expected.is_complex():
        got, expected, near = (torch.view_as_real(x.resolve_conj()) for x in (got, expected, near))
    if not expected.is_floating_point():
        wrong, unsure = (int((x != expected).sum()) for x in (got, near))
        return f"differs in {wrong} of {expected.numel()} elements" if wrong > 4 * unsure else ""
    got, expected, near = got.double(), expected.double(), near.double()
    finite = expected.isfinite()
    if not torch.allclose(got[~finite], expected[~finite], equal_nan=True):
        return "differs in its infinities or NaNs"
    error, noise, size = (
        float(x[finite].norm()) for x in (got - expected, near - expected, expected)
    )
    # The second term allows for a result that cancels to nothing.
    if error <= _EPSILONS * epsilon * size + epsilon * expected.numel() ** 0.5 + 4 * noise:
        return ""
    return f"has an error of norm {error:.3g}, where its own norm is {size:.3g}"


def run_and_check(op: Any, program: str, *operands: Any, **of_list: Any) -> list[Tensor]:
    *rest, tensors, scalars = operands
    written = rest[0] if rest else []
    copies = [tensor.clone() for tensor in written]
    expected = interpret(program, copies, tensors, scalars, **of_list)
    results: list[Tensor] = op(program, *operands, **of_list)
    epsilon = epsilon_of([*written, *tensors, *results])
    for kind, ours, theirs in (("result", results, expected), ("written input", written, copies)):
        for index, (fused, reference) in enumerate(zip(ours, theirs, strict=True)):
            if fault := describe_fault(fused, reference, epsilon):
                inputs = ", ".join(f"{t.dtype}{list(t.shape)}" for t in (*written, *tensors))
                raise RuntimeError(
                    f"torch_fuser: {kind} {index} of a fused region {fault}, compared with the "
                    f"interpreter. The option 'exclude' leaves named ops unfused.\n"
                    f"inputs: {inputs}\nscalars: {scalars}\n{program}"
                )
    return results
