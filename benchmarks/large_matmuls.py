"""Times the option `large_matmuls` against the same build with it off, in long alternating slots.

python -m benchmarks.large_matmuls epilogue --inductor
python -m benchmarks.large_matmuls models
python -m benchmarks.large_matmuls sweep --hold 16

A GPU that multiplies runs at its power limit, so a short burst reads up to 15% faster.
"""

import argparse
import contextlib
import functools
import gc
import os
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import common
from benchmarks.model_zoo import MODELS, PREFILLS, Model
from benchmarks.wider_workloads import WIDER_WORKLOADS, head_workload, mlp_workloads
from benchmarks.workers import Job, Result
from benchmarks.workloads import Workload
from torch_fuser._inspect import measure

WAYS: dict[str, tuple[str, dict[str, Any]]] = {
    "off": ("fuser", {"options": {"large_matmuls": False}}),
    "on": ("fuser", {"options": {"large_matmuls": True}}),
    "inductor": ("inductor", {}),
    "max-autotune": ("inductor", {"mode": "max-autotune-no-cudagraphs"}),
}
# Whether the MLP is gated, and its two widths.
_MLPS = {
    "gpt2": (False, 768, 3072),
    "bert_large": (False, 1024, 4096),
    "qwen3_0.6b": (True, 1024, 3072),
    "llama_1b": (True, 2048, 8192),
    "llama_8b": (True, 4096, 14336),
}
# The width, and the number of words.
_HEADS = {"nanogpt": (768, 50304), "llama_1b": (2048, 128256), "mistral": (4096, 32768)}
_TOKENS = (64, 256, 1024, 2048, 5000, 16384, 65536)
_SLOTS = 4
_MOST_DISTANCE = 0.02  # a few roundings of bfloat16
_SPIN = """extern "C" __global__ void spin(int milliseconds) {
  const long long start = clock64();
  while (clock64() - start < milliseconds * 2000000LL) __nanosleep(1000);
}"""


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    # The function, its arguments and keywords, and the tensors that get gradients.
    build: Callable[[], tuple[Any, list[Tensor], dict[str, Tensor], list[Tensor]]]


def _of_workload(name: str, family: str, workload: Workload) -> Case:
    def build() -> Any:
        inputs = workload.build(common.find_device().type, small=not torch.cuda.is_available())
        return workload.fn, inputs, {}, [each for each in inputs if each.requires_grad]

    return Case(name, family, build)


def _of_model(name: str, model: Model) -> Case:
    def build() -> Any:
        module, inputs = model.build(common.find_device(), not torch.cuda.is_available())
        return module, [], inputs, list(module.parameters()) if model.train else []

    return Case(name, "models", build)


CASES = [
    *(_of_workload(w.name, w.family, w) for w in WIDER_WORKLOADS if w.family == "epilogue"),
    *(_of_model(name, model) for name, model in PREFILLS.items()),
    *(_of_model(name, MODELS[name]) for name in ("llama.train", "gpt2.train", "bert.train")),
    *(
        _of_workload(f"{name}/{tokens}{'.train' * workload.train}", "sweep", workload)
        for name, (gates, *widths) in _MLPS.items()
        for tokens in _TOKENS
        for workload in mlp_workloads(gates, tokens, *widths)
    ),
    *(
        _of_workload(f"{name}_head/{tokens}", "sweep", head_workload(tokens, *widths))
        for name, widths in _HEADS.items()
        for tokens in _TOKENS[:-1]  # more would run in chunks
    ),
]


@functools.cache
def _spinner() -> Any:
    return torch.cuda._compile_kernel(_SPIN, "spin")


@contextlib.contextmanager
def _holding(multiprocessors: int, seconds: float) -> Iterator[None]:
    """Keeps them busy from another stream, as a collective does."""
    if multiprocessors:
        arguments, stream = [int(1e3 * seconds)], torch.cuda.Stream()
        _spinner()((multiprocessors, 1, 1), (1024, 1, 1), arguments, stream=stream)
    yield
    measure.synchronize(common.find_device())


def _captured(step: Callable[[], Any]) -> Callable[[], None]:
    """A block alone would wait for the host, which a whole model does not."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def _slot(step: Callable[[], Any], seconds: float, held: int) -> float:
    """Microseconds for a step, by the wall clock."""
    with _holding(held, 1.5 * seconds):
        start, steps = time.perf_counter(), 0
        while (now := time.perf_counter()) < start + seconds:
            for _ in range(burst := 1 + steps // 4):
                step()
            if torch.cuda.is_available():
                torch.cuda.current_stream().synchronize()  # and not the stream that spins
            steps += burst
    return 1e6 * (now - start) / steps


def _measure(case: Case, ways: list[str], flags: argparse.Namespace) -> dict[str, Result]:
    function, arguments, keywords, leaves = case.build()
    steps: dict[str, Callable[[], Any]] = {}
    results: dict[str, Result] = {}
    expected = None
    for way in ways:
        backend, settings = WAYS[way]
        call = functools.partial(common.compiled(function, backend, **settings), *arguments)
        steps[way] = measure.Step(functools.partial(call, **keywords), leaves)
        torch.manual_seed(0)
        found, results[way] = steps[way]()[-1].float().cpu(), {}
        expected = found if expected is None else expected
        distance = ((found - expected).norm() / expected.norm()).item()
        if way == "on" and case.family != "models" and not distance <= _MOST_DISTANCE:
            results[way]["faults"] = [f"it is {distance:.2g} from the result without the option"]
        if torch.cuda.is_available():
            results[way]["peak_bytes"] = measure.peak_bytes(steps[way])
    if case.family != "models" and torch.cuda.is_available():
        steps = {way: _captured(step) for way, step in steps.items()}
    slots = [[_slot(steps[way], flags.seconds, flags.hold) for way in ways] for _ in range(_SLOTS)]
    for way, times in zip(ways, zip(*slots)):
        results[way]["us"] = statistics.median(times)
    return results


def _row(name: str, results: dict[str, Result]) -> dict[str, str]:
    on, off = results["on"], results["off"]
    row = {"case": name, "on, us": f"{on['us']:.0f}"}
    row |= {way: f"{each['us'] / on['us']:.3f}" for way, each in results.items() if way != "on"}
    if "peak_bytes" in on:
        row["memory"] = f"{on['peak_bytes'] / off['peak_bytes']:.2f}"
    return row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", help="cases or families, with wildcards (default: all)")
    add("--inductor", action="store_true", help="also Inductor, with and without max-autotune")
    add("--hold", type=int, default=0, help="multiprocessors that another stream keeps busy")
    add("--seconds", type=float, default=0.4, help="of each slot (default: %(default)s)")
    add("--json", type=Path, help="write the results here, as they come in")
    flags = parser.parse_args()
    if flags.hold and not torch.cuda.is_available():
        parser.error("--hold needs a GPU")
    os.environ.update(common.fuser_environment())

    cases = common.select(flags.names, CASES, lambda case: [case.name, case.family])
    ways = list(WAYS) if flags.inductor else ["off", "on"]
    jobs = {(case.name, way): Job(case.name, way, {}) for case in cases for way in ways}
    record, rows = common.Record(list(jobs.values()), flags.json, held=flags.hold), []
    for case in cases:
        try:
            results = _measure(case, ways, flags)
            rows.append(_row(case.name, results))
        except Exception:
            results = {"on": {"failure": traceback.format_exc()}}
        for way, result in results.items():
            jobs[case.name, way].result = result
        record.save()
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()

    print(f"On {record.facts['device']}. Each way's time over that with the option on;")
    print("then the memory with the option on, over that with it off.\n")
    print(measure.format_table(rows) if rows else "")
    record.finish()


if __name__ == "__main__":
    main()
