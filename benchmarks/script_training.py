"""Times forward and backward of some formulas in eager, and through TorchScript with the fuser.

python -m benchmarks.script_training
"""

import argparse
import functools
import os
import traceback
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.jit._script import script
from torch.jit._trace import trace

import torch_fuser
from benchmarks import common
from benchmarks.workers import Job
from torch_fuser._inspect import measure


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    h = x.float()
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * h.to(x.dtype)


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def swiglu_of_two(gate: Tensor, up: Tensor) -> Tensor:
    """Eager makes 14 passes over a tensor, and no kernels can make fewer than 8."""
    return F.silu(gate) * up


def gated_softmax(x: Tensor, bias: Tensor) -> Tensor:
    return torch.softmax(torch.tanh(x + bias) * 3, -1) * x


# Each with the ranks of its inputs.
FORMULAS: dict[str, tuple[Callable[..., Tensor], list[int]]] = {
    "rms_norm": (rms_norm, [2, 1]),
    "swiglu": (swiglu, [2]),
    "swiglu_of_two": (swiglu_of_two, [2, 2]),
    "gated_softmax": (gated_softmax, [2, 1]),
}
DTYPES = ("float32", "bfloat16")
WAYS = ("eager", "scripted", "traced")


def _convert(way: str, formula: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated
        if way == "traced":
            return trace(formula, tuple(inputs), check_trace=False)
        if way == "scripted":
            # `script` keeps one graph for each function, which the last dtype has optimized.
            return torch._C._create_function_from_graph("fresh", script(formula).graph.copy())
    return formula


def _measure(name: str, dtype: str, way: str, shape: tuple[int, int]) -> dict[str, Any]:
    device = common.find_device()
    formula, ranks = FORMULAS[name]
    make = functools.partial(torch.randn, device=device, dtype=getattr(torch, dtype))
    inputs = [make(shape[-rank:], requires_grad=True) for rank in ranks]
    gradient = torch.randn_like(formula(*inputs))
    function = _convert(way, formula, inputs)

    def step() -> None:
        torch.autograd.grad(function(*inputs), inputs, gradient)

    with torch_fuser.enabled():
        for _ in range(3):  # the first call profiles, and the second compiles
            step()
    before = torch_fuser.stats()
    step()
    after = torch_fuser.stats()
    launches = after.launches - before.launches
    timing = measure.wall_time([step] * 8, device, seconds=0.3 if device.type == "cuda" else 0.01)
    faults = [f"{launches} fused kernels ran"] if (launches >= 2) != (way != "eager") else []
    if after.declined > before.declined:
        faults.append("a region ran op by op")
    return {
        "us": timing.median,
        "quartiles_us": [timing.low, timing.high],
        "launches": launches,
        "faults": faults,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the formulas, with wildcards (default: all)")
    parser.add_argument("--json", type=Path, help="write the results here, as they come in")
    flags = parser.parse_args()
    os.environ.update(common.fuser_environment())
    shape = (16384, 4096) if torch.cuda.is_available() else (8, 64)

    names = common.select(flags.names, list(FORMULAS), lambda name: [name])
    cases = [(name, dtype, way) for name in names for dtype in DTYPES for way in WAYS]
    jobs = [Job(f"{name}/{dtype}", way, {}) for name, dtype, way in cases]
    record = common.Record(jobs, flags.json, shape=shape)
    for job, case in zip(jobs, cases):
        try:
            job.result = _measure(*case, shape)
        except Exception:
            job.result = {"failure": traceback.format_exc()}
        record.save()

    rows = [
        {
            "formula": name,
            "way": way,
            "us": f"{result['us']:.0f}",
            "speedup": f"{ways['eager']['us'] / result['us']:.2f}",
            "fused kernels": str(result["launches"]),
        }
        for name, ways in record.results.items()
        for way, result in ways.items()
        if "us" in result and "us" in ways["eager"]
    ]
    title = f"On {record.facts['device']}, {list(shape)}, forward and backward by the wall clock."
    print(f"{title}\n\n{measure.format_table(rows)}")
    record.finish()


if __name__ == "__main__":
    main()
