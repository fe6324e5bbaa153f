"""One workload under one backend: its time, its floor and the checks of its results."""

import argparse
import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

import torch_fuser
from benchmarks import common
from benchmarks.workers import Job, Result, run_jobs
from benchmarks.workloads import Workload
from torch_fuser._inspect import measure


def _step(
    function: Callable[..., Any], inputs: list[torch.Tensor], cotangents: Any = None
) -> measure.Step:
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return measure.Step(functools.partial(function, *inputs), leaves, cotangents)


def _on_copies(function: Callable[..., Any], writes: int) -> Callable[..., Any]:
    """A function that leaves its inputs as they are, and also returns what it would write."""

    def call(*inputs: torch.Tensor) -> Any:
        copies = [tensor.clone() for tensor in inputs[:writes]]
        return function(*copies, *inputs[writes:]), copies

    return call if writes else function


@dataclass
class WorkloadJob(Job):
    workload: Workload
    backend: str
    small: bool
    checks: bool
    explains: bool

    def _inputs(self) -> list[torch.Tensor]:
        return self.workload.build(common.find_device().type, self.small)

    def prepare(self) -> Result:
        self._function = common.compiled(self.workload.fn, self.backend, fullgraph=True)
        if self.backend == "eager":
            return {}
        inputs, start = self._inputs(), time.perf_counter()
        _step(self._function, inputs)()
        measure.synchronize(common.find_device())
        result: Result = {"first_call_s": time.perf_counter() - start}
        if self.backend == "fuser" and self.explains:
            report = torch_fuser.explain(self.workload.fn, *inputs)
            fields = ("name", "scheduler", "bytes_moved", "registers", "spill_bytes")
            result["kernels"] = [{key: getattr(k, key) for key in fields} for k in report.kernels]
            result["unfused"] = [item.op for item in report.unfused]
        return result

    def run(self) -> Result:
        torch.manual_seed(0)
        sets = [self._inputs() for _ in range(measure.ROTATING_SETS)]
        steps = [_step(self._function, inputs) for inputs in sets]
        before = torch_fuser.stats()
        # Inputs and results once each; backward reads the results' gradients and some inputs again.
        moved = measure.count_bytes([*sets[0], *steps[0](), *(steps[0].cotangents or [])])
        moved += self.workload.reread_bytes(sets[0]) if self.workload.train else 0
        moved += measure.count_bytes(sets[0][: self.workload.writes])
        launches = torch_fuser.stats().launches - before.launches
        if torch.cuda.is_available():
            timing = measure.gpu_time(steps)
        else:
            timing = measure.wall_time(steps[:1], common.find_device(), seconds=0.01)
        result: Result = {
            "bytes": moved,
            "us": timing.median,
            "quartiles_us": [timing.low, timing.high],
        }
        if self.backend == "fuser":
            del sets[1:], steps[1:]
            result |= {"launches": launches, "faults": [] if launches else ["no fused kernel ran"]}
            if self.checks:
                self._check(steps[0], sets[0], result)
            if torch_fuser.stats().fallbacks > before.fallbacks:
                result["faults"].append("it fell back")
        return result

    def _check(self, step: measure.Step, inputs: list[torch.Tensor], result: Result) -> None:
        inputs = self._inputs() if self.workload.writes else inputs  # timing has changed those
        reference = _on_copies(self.workload.fn, self.workload.writes)
        step = _step(_on_copies(self._function, self.workload.writes), inputs, step.cotangents)
        torch.manual_seed(1)
        actual = step()
        torch.manual_seed(1)
        if self.workload.repeats and not measure.are_identical(actual, step()):
            result["faults"].append("two runs differ")
        eager = _step(reference, inputs, step.cotangents)
        if measure.draws_random_numbers(eager, common.find_device()):
            return  # eager draws other numbers
        with measure.StayInFloat64():
            exact = _step(reference, *measure.to_float64((inputs, step.cotangents)))()
        accuracy = measure.Accuracy.of(actual, eager(), exact)
        result |= asdict(accuracy)
        if not accuracy.share_of_allowed <= 1:
            result["faults"].append(
                f"its error is {accuracy.share_of_allowed:.3g} times the allowed"
            )

    def profile(self) -> Result:
        """After all timing, since the profiler slows its process for good."""
        if self.backend == "eager" or not torch.cuda.is_available():
            return {}
        return {"profile": measure.kernel_times(_step(self._function, self._inputs()))}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--no-check", action="store_true", help="skip the checks of accuracy and repeatability")
    add("--profile", action="store_true", help="list the time of each kernel")
    add("--registers", action="store_true", help="list each fused kernel's registers and spills")


def run_workloads(
    workloads: Sequence[Workload], flags: argparse.Namespace, **facts: Any
) -> common.Record:
    # The workers fill the cores already.
    contenders = common.contenders(flags, TORCHINDUCTOR_COMPILE_THREADS="1")
    jobs = [
        WorkloadJob(
            name=workload.name,
            label=contender.label,
            environment=contender.environment,
            workload=workload,
            backend=contender.backend,
            small=flags.small,
            checks=not flags.no_check,
            explains=flags.registers,
        )
        for workload in workloads
        for contender in contenders
    ]
    record = common.Record(jobs, flags.json, small=flags.small, bytes_per_s=_bandwidth(), **facts)
    phases = ["run", "profile"] if flags.profile else ["run"]
    run_jobs(jobs, phases, flags.workers, flags.timeout, record.save)
    return record


def _bandwidth() -> float:
    if torch.cuda.is_available():
        bandwidth = measure.copy_bandwidth()
        torch.cuda.empty_cache()
        return bandwidth
    source, target = torch.ones(1 << 22), torch.ones(1 << 22)
    timing = measure.wall_time([lambda: target.copy_(source)], source.device, seconds=0.01)
    return 2e6 * measure.count_bytes([source]) / timing.median


def share(result: Result, bytes_per_s: float) -> float | None:
    """The floor over the time."""
    return 1e6 * result["bytes"] / bytes_per_s / result["us"] if "us" in result else None


def table_row(name: str, results: dict[str, Result], bytes_per_s: float) -> dict[str, str]:
    moved = max(result.get("bytes", 0) for result in results.values())
    row = {"workload": name, "floor": f"{1e6 * moved / bytes_per_s:.0f}"}
    for label, result in results.items():
        is_timed = "us" in result
        row[label] = (
            f"{result['us']:.1f} {share(result, bytes_per_s):.2f}" if is_timed else "failed"
        )
    fuser, inductor = results.get("fuser", {}), results.get("inductor", {})
    if "us" in fuser and "us" in inductor:
        row["speed-up"] = f"{inductor['us'] / fuser['us']:.2f}"
    if "us" in fuser:
        row["kernels"] = str(fuser["launches"])
    if "share_of_allowed" in fuser:
        row["error"] = f"{fuser['share_of_allowed']:.2f}"
    return row


LEGEND = (
    "Microseconds and share of the floor. The speed-up is the fuser's over Inductor, and its\n"
    "error is a share of the allowed."
)


def print_kernels(record: common.Record) -> None:
    for name, results in record.results.items():
        for label, result in results.items():
            lines = [
                f"{us:8.1f} us {n:g}x {kernel[:70]}" for kernel, n, us in result.get("profile", [])
            ]
            lines += [
                f"{k['registers']:8} registers, {k['spill_bytes']} spilled, "
                f"{k['bytes_moved'] / 1e6:.0f} MB, {k['scheduler']}"
                for k in result.get("kernels", [])
            ]
            lines += [f"         left to PyTorch: {op}" for op in result.get("unfused", [])]
            if lines:
                print(f"{name} [{label}]", *lines, sep="\n")
