"""Times a language model's head and loss, forward and backward, and measures their peak memory.

python -m benchmarks.losses
"""

import argparse
import gc
import os
import statistics
import traceback
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fuser
from benchmarks import common
from benchmarks.workers import Job, Result
from torch_fuser._inspect import measure


def cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target)


def capped_with_z_loss(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    logits = (torch.tanh(F.linear(x, weight) / 30) * 30).float()
    return F.cross_entropy(logits, target) + 1e-4 * logits.logsumexp(-1).square().mean()


def chosen_tokens(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.linear(x, weight).float().log_softmax(-1).gather(-1, target[:, None])


Loss = Callable[..., Tensor]
# Each with its tokens, width and words, and whether the weight is trained.
CASES: dict[str, tuple[Loss, tuple[int, int, int], bool]] = {
    "llama": (cross_entropy, (16384, 2048, 128256), True),
    "llama_64k": (cross_entropy, (65536, 2048, 128256), True),
    "llama_frozen": (cross_entropy, (16384, 2048, 128256), False),
    "qwen3": (cross_entropy, (8192, 1024, 151936), True),
    "gpt2": (cross_entropy, (32768, 768, 50257), True),
    "gemma": (capped_with_z_loss, (16384, 2304, 256000), True),
    "chosen_tokens": (chosen_tokens, (32768, 2048, 128256), True),
}
WAYS: dict[str, Callable[[Loss], Loss]] = {
    "whole": lambda loss: common.compiled(loss, "fuser", options={"chunk_losses": False}),
    "whole, cuBLAS": lambda loss: common.compiled(
        loss, "fuser", options={"chunk_losses": False, "large_matmuls": False}
    ),
    "fuser": lambda loss: common.compiled(loss, "fuser"),
    "op": lambda _: torch_fuser.ops.linear_cross_entropy,
    "inductor": lambda loss: common.compiled(loss, "inductor"),
}
_SLOTS = 8
_MOST_DISTANCE = 0.01  # a few roundings of bfloat16


def _step(name: str, way: str) -> Callable[[], list[Tensor]]:
    loss, sizes, is_trained = CASES[name]
    device = common.find_device()
    tokens, width, words = sizes if device.type == "cuda" else (16, 8, 64)
    torch.manual_seed(0)
    x = torch.randn(tokens, width, device=device, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(words, width, device=device, dtype=torch.bfloat16) * width**-0.5
    target = torch.randint(words, (tokens,), device=device)
    leaves, function = [x, weight.requires_grad_()] if is_trained else [x], WAYS[way](loss)

    def step() -> list[Tensor]:
        result = function(x, weight, target).mean()
        return [result.detach(), *torch.autograd.grad(result, leaves)]

    return step


def _check(step: Callable[[], list[Tensor]], expected: list[Tensor]) -> Result:
    """The first way leaves its results in `expected`."""
    found = [result.float() for result in step()]
    expected += [] if expected else found
    distance = max(((a - b).norm() / b.norm()).item() for a, b in zip(found, expected))
    peak = measure.peak_bytes(step) if torch.cuda.is_available() else 0
    faults = [] if distance <= _MOST_DISTANCE else [f"it is {distance:.2g} from the whole loss"]
    return {"peak_bytes": peak, "distance": distance, "faults": faults}


def _measure(jobs: list[Job]) -> None:
    """The ways take turns, since a GPU that multiplies slows down as it warms up."""
    steps, expected = [_step(job.name, job.label) for job in jobs], list[Tensor]()
    for job, step in zip(jobs, steps):
        job.result = _check(step, expected)
    device, seconds = common.find_device(), 0.5 if torch.cuda.is_available() else 0.01
    slots = [[measure.wall_time([step], device, seconds) for step in steps] for _ in range(_SLOTS)]
    for job, timings in zip(jobs, zip(*slots)):
        job.result["ms"] = statistics.median(timing.median for timing in timings) / 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the cases, with wildcards (default: all)")
    parser.add_argument("--no-inductor", action="store_true", help="leave Inductor out")
    parser.add_argument("--json", type=Path, help="write the results here, as they come in")
    flags = parser.parse_args()
    os.environ.update(common.fuser_environment())

    names = common.select(flags.names, list(CASES), lambda name: [name])
    ways = [way for way in WAYS if way != "inductor" or not flags.no_inductor]
    jobs = [
        Job(name, way, {})
        for name in names
        for way in ways
        if way != "op" or CASES[name][0] is cross_entropy
    ]
    record = common.Record(jobs, flags.json)
    for name in names:
        its_jobs = [job for job in jobs if job.name == name]
        try:
            _measure(its_jobs)
        except Exception:
            its_jobs[0].result = {"failure": traceback.format_exc()}
        record.save()
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    rows = [
        {
            "case": name,
            "way": way,
            "ms": f"{result['ms']:.2f}",
            "of whole": f"{result['ms'] / results['whole']['ms']:.3f}",
            "peak GB": f"{result['peak_bytes'] / 1e9:.2f}",
            "distance": f"{result['distance']:.1e}",
        }
        for name, results in record.results.items()
        for way, result in results.items()
        if "ms" in result and "ms" in results["whole"]
    ]
    title = f"On {record.facts['device']}, in bfloat16, by the wall clock."
    print(f"{title}\n\n{measure.format_table(rows) if rows else ''}")
    record.finish()


if __name__ == "__main__":
    main()
