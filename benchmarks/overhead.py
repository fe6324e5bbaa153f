"""Times a warm call of RMSNorm through each way in: on one row, where the host's cost is all there
is, and through TorchScript on a large input.

python -m benchmarks.overhead
"""

import argparse
import contextlib
import functools
import os
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.jit._trace import trace

import torch_fuser
from benchmarks import common
from benchmarks.workers import Job
from benchmarks.workloads import rms_norm
from torch_fuser._inspect import measure

Inputs = tuple[torch.Tensor, torch.Tensor]


def _traced(inputs: Inputs, fused: bool) -> Callable[..., Any]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated
        traced = trace(rms_norm, inputs, check_trace=False)
    with torch_fuser.enabled() if fused else contextlib.nullcontext():
        for _ in range(4):  # the first calls profile, and then the graph is optimized
            traced(*inputs)
    return traced


WAYS: dict[str, Callable[[Inputs], Callable[..., Any]]] = {
    "one eager op": lambda inputs: torch.mul,
    "eager": lambda inputs: rms_norm,
    "torch.compile, Inductor": lambda inputs: common.compiled(rms_norm, "inductor"),
    "TorchScript, NNC": lambda inputs: _traced(inputs, fused=False),
    "torch.compile, fuser": lambda inputs: common.compiled(rms_norm, "fuser"),
    "TorchScript, fuser": lambda inputs: _traced(inputs, fused=True),
    "torch_fuser.fuse": lambda inputs: torch_fuser.fuse(torch.fx.symbolic_trace(rms_norm), inputs),
    "torch.ops.fuser.rms_norm": lambda inputs: torch.ops.fuser.rms_norm,
}


def _measure(way: str, shape: tuple[int, int]) -> dict[str, Any]:
    device = common.find_device()
    make = functools.partial(torch.randn, device=device, dtype=torch.bfloat16)
    sets = [(make(shape), make(shape[-1])) for _ in range(measure.ROTATING_SETS)]
    torch._dynamo.reset()  # or the second backend's calls would try the first one's guards
    function = WAYS[way](sets[0])
    steps = [functools.partial(function, *inputs) for inputs in sets]
    steps[0]()
    before = torch_fuser.stats().launches
    steps[0]()
    launches = torch_fuser.stats().launches - before
    timing = measure.wall_time(steps * 8, device, seconds=0.3 if device.type == "cuda" else 0.01)
    faults = [f"{launches} fused kernels ran"] if (launches > 0) != ("fuser" in way) else []
    return {
        "us": timing.median,
        "quartiles_us": [timing.low, timing.high],
        "launches": launches,
        "faults": faults,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the ways to time, with wildcards (default: all)")
    parser.add_argument("--json", type=Path, help="write the results here, as they come in")
    flags = parser.parse_args()
    os.environ.update(common.fuser_environment())
    one_row, large = ((1, 4096), (16384, 4096)) if torch.cuda.is_available() else ((1, 64), (8, 64))

    ways = common.select(flags.names, list(WAYS), lambda way: [way])
    cases = [(way, one_row) for way in ways] + [
        (way, large) for way in ways if "TorchScript" in way
    ]
    jobs = [Job(str(list(shape)), way, {}) for way, shape in cases]
    record = common.Record(jobs, flags.json)
    for job, case in zip(jobs, cases):
        try:
            with torch.no_grad():
                job.result = _measure(*case)
        except Exception:
            job.result = {"failure": traceback.format_exc()}
        record.save()

    rows = [
        {
            "way": job.label,
            "shape": job.name,
            "us": f"{job.result['us']:.1f}",
            "fused kernels": str(job.result["launches"]),
        }
        for job in jobs
        if "us" in job.result
    ]
    print(f"On {record.facts['device']}, by the wall clock.\n\n{measure.format_table(rows)}")
    record.finish()


if __name__ == "__main__":
    main()
