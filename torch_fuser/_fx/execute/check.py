"""The option "check": runs each region in the interpreter too, and compares."""

from typing import Any

import torch
from torch import Tensor

# Well above the rounding of a long chain of ops, and well below what a wrong index does.
_EPSILONS = 16


def _fault(fused: Tensor, expected: Tensor, epsilon: float) -> str:
    if (fused.dtype, fused.shape) != (expected.dtype, expected.shape):
        return f"is {fused.dtype}{list(fused.shape)}, not {expected.dtype}{list(expected.shape)}"
    if not expected.is_floating_point():
        wrong = int((fused != expected).sum())
        return f"differs in {wrong} of {expected.numel()} elements" if wrong else ""
    fused, expected = fused.double(), expected.double()
    finite = expected.isfinite()
    if not torch.allclose(fused[~finite], expected[~finite], equal_nan=True):
        return "differs in its infinities or NaNs"
    error, size = float((fused - expected)[finite].norm()), float(expected[finite].norm())
    # The second term allows for a result that cancels to nothing.
    if error <= _EPSILONS * epsilon * size + epsilon * expected.numel() ** 0.5:
        return ""
    return f"has an error of norm {error:.3g}, where its own norm is {size:.3g}"


def run_and_check(op: Any, program: str, *operands: Any) -> list[Tensor]:
    *rest, tensors, scalars = operands
    written = rest[0] if rest else []
    copies = [tensor.clone() for tensor in written]
    expected = torch.ops.fuser._interpret(program, copies, tensors, scalars)
    results: list[Tensor] = op(program, *operands)
    dtypes = {tensor.dtype for tensor in (*written, *tensors, *results)}
    epsilons = [torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point]
    epsilon = max([*epsilons, 8 * torch.finfo(torch.float32).eps])
    for kind, ours, theirs in (("result", results, expected), ("written input", written, copies)):
        for index, (fused, reference) in enumerate(zip(ours, theirs, strict=True)):
            if fault := _fault(fused, reference, epsilon):
                inputs = ", ".join(f"{t.dtype}{list(t.shape)}" for t in (*written, *tensors))
                raise RuntimeError(
                    f"torch_fuser: {kind} {index} of a fused region {fault}, compared with the "
                    f"interpreter. The option 'exclude' leaves named ops unfused.\n"
                    f"inputs: {inputs}\nscalars: {scalars}\n{program}"
                )
    return results
