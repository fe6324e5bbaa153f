"""Times whole models: a step, its peak memory, and the first step with empty caches.

python -m benchmarks.models
python -m benchmarks.models further
python -m benchmarks.models llama.train --backends eager,fuser --check --profile

Each model and backend gets a new process and new caches. With --workers above 1 the first steps
share the cores and the GPU's memory, so they take longer; the other figures are not affected.
"""

import argparse
import copy
import functools
import statistics
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import torch_fuser
from benchmarks import common
from benchmarks.model_zoo import FURTHER_MODELS, MODELS
from benchmarks.workers import Job, Result, run_jobs
from torch_fuser._inspect import measure

_ALL = MODELS | FURTHER_MODELS


@dataclass
class ModelJob(Job):
    backend: str
    small: bool

    def load(self) -> Result:
        import transformers

        transformers.logging.set_verbosity_error()
        self._module, self._inputs = _ALL[self.name].build(common.find_device(), self.small)
        return {}

    def _step(self, module: nn.Module, backend: str) -> measure.Step:
        leaves = list(module.parameters()) if _ALL[self.name].train else []
        inputs, dtype = self._inputs, next(module.parameters()).dtype
        inputs = {k: v.to(dtype) if v.is_floating_point() else v for k, v in inputs.items()}
        one = torch.ones((), device=common.find_device())
        return measure.Step(
            functools.partial(common.compiled(module, backend), **inputs), leaves, [one]
        )

    def prepare(self) -> Result:
        if not hasattr(self, "_module"):
            self.load()
        self._timed, start = self._step(self._module, self.backend), time.perf_counter()
        self._timed()
        measure.synchronize(common.find_device())
        result: Result = {"first_step_s": time.perf_counter() - start}
        if self.backend == "fuser":
            stats = torch_fuser.stats()
            faults = ["it fell back"] * bool(stats.fallbacks + stats.declined)
            faults += ["no fused kernel ran"] * (not stats.launches)
            result |= {"compiles": stats.compiles, "launches": stats.launches, "faults": faults}
            result["graph_hits"] = stats.graph_hits
        return result

    def run(self) -> Result:
        timing = measure.wall_time([self._timed], common.find_device(), 0.01 if self.small else 1.0)
        result: Result = {
            "ms": timing.median / 1e3,
            "quartiles_ms": [timing.low / 1e3, timing.high / 1e3],
        }
        if torch.cuda.is_available():
            result["peak_gib"] = (
                measure.peak_bytes(self._timed) + torch.cuda.memory_allocated()
            ) / 2**30
        return result

    def profile(self) -> Result:
        if not torch.cuda.is_available():
            return {}
        return {"profile": sorted(measure.kernel_times(self._timed), key=lambda kernel: -kernel[2])}


@dataclass
class CheckJob(ModelJob):
    """The loss and the gradients without dropout, against the same model in float32.

    It starts from the caches that the timed job has filled, so it also counts what a second process
    compiles.
    """

    checks: bool

    def check(self) -> Result:
        if not self.checks:
            return {}
        # Dropout draws other masks in eager. Batch norm must stay in training mode.
        for part in self._module.modules():
            part.training = self._module.training and isinstance(part, nn.BatchNorm2d)
        torch.backends.cudnn.allow_tf32 = False

        def results(module: nn.Module, backend: str) -> list[torch.Tensor]:
            first, *gradients = self._step(module, backend)()
            # As one vector: some gradients are 0 but for rounding, and have no relative error.
            return [first, *([torch.cat([g.flatten() for g in gradients])] if gradients else [])]

        actual, eager = results(self._module, self.backend), results(self._module, "eager")
        exact = results(copy.deepcopy(self._module).float(), "eager")
        result: Result = {"faults": []}
        for name, *tensors in zip(("output", "gradients"), actual, eager, exact):
            # A float32 loss of a bfloat16 model is no more exact than bfloat16.
            accuracy = measure.Accuracy.of(*([t.bfloat16()] for t in tensors[:2]), [tensors[2]])
            result[name] = {"error": accuracy.error, "share_of_allowed": accuracy.share_of_allowed}
            if not accuracy.share_of_allowed <= 1:
                result["faults"].append(
                    f"{name}: {accuracy.share_of_allowed:.3g} times the allowed error"
                )
        if actual[0].numel() == 1:
            result["loss"] = {"fuser": actual[0].item(), "eager": eager[0].item()}
        return result


def _jobs(flags: argparse.Namespace, caches: str) -> tuple[list[ModelJob], list[CheckJob]]:
    first, second = [], []
    offered = list(_ALL if flags.names else MODELS)
    for name in common.select(
        flags.names, offered, lambda n: [n] + ["further"] * (n not in MODELS)
    ):
        for number, contender in enumerate(common.contenders(flags, **common.UNVERIFIED)):
            environment = contender.environment | common.own_caches(f"{caches}/{name}-{number}")
            first.append(
                ModelJob(name, contender.label, environment, contender.backend, flags.small)
            )
            backend, checks = contender.label, flags.check and contender.label == "fuser"
            if checks or (flags.second and backend in ("fuser", "inductor")):
                second.append(
                    CheckJob(name, f"{backend} again", environment, backend, flags.small, checks)
                )
    return first, second


def _row(name: str, label: str, result: Result) -> dict[str, str]:
    row = {"model": name, "backend": label}
    formats = {
        "ms": ".2f",
        "peak_gib": ".2f",
        "first_step_s": ".1f",
        "compiles": "",
        "graph_hits": "",
        "launches": "",
    }
    row |= {key: format(result[key], spec) for key, spec in formats.items() if key in result}
    for key in ("output", "gradients"):
        if key in result:
            row[f"{key} error"] = f"{result[key]['share_of_allowed']:.2f}"
    return row


def _print_means(results: dict[str, dict[str, Result]]) -> None:
    def ratio(names: list[str], key: str) -> str:
        pairs: list[Any] = [
            [results[n].get(b, {}).get(key) for b in ("inductor", "fuser")] for n in names
        ]
        if not pairs or any(None in pair for pair in pairs):
            return ""
        return f"{statistics.geometric_mean(inductor / fuser for inductor, fuser in pairs):.3f}"

    groups = {
        "training": [name for name in results if _ALL[name].train],
        "inference": [name for name in results if not _ALL[name].train],
        "all": list(results),
    }
    rows = [
        {"Inductor over fuser": title}
        | {key: ratio(names, key) for key in ("ms", "peak_gib", "first_step_s")}
        for title, names in groups.items()
        if ratio(names, "ms")
    ]
    if rows:
        print("\n" + measure.format_table(rows))


def main() -> None:
    parser = common.new_parser(__doc__, workers=1)
    add = parser.add_argument
    add("--second", action="store_true", help="repeat each first step in a second process")
    add("--check", action="store_true", help="there, check our loss and gradients against eager")
    add(
        "--profile", type=int, nargs="?", const=15, default=0, help="list this many slowest kernels"
    )
    flags = common.parse(parser)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        first, second = _jobs(flags, caches)
        record = common.Record(
            [*first, *second], flags.json, small=flags.small, workers=flags.workers
        )
        phases = ["run", "profile"] if flags.profile else ["run"]
        run_jobs(first, phases, flags.workers, flags.timeout, record.save)
        if second:
            run_jobs(second, ["check"], flags.workers, flags.timeout, record.save)

    rows = []
    for name, results in record.results.items():
        for label, result in results.items():
            rows.append(_row(name, label, result))
            common.print_profile(f"{name} [{label}]", result.get("profile", []), flags.profile)
    print(f"\nOn {record.facts['device']}. An error is a share of the allowed.\n")
    print(measure.format_table(rows))
    _print_means(record.results)
    record.finish()


if __name__ == "__main__":
    main()
