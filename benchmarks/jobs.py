"""Times everyday jobs by the wall clock: decoding, whole training steps, sampling and others.

python -m benchmarks.jobs
python -m benchmarks.jobs flex --backends inductor,fuser --profile

Each job and backend gets a new process and new caches. `lora` needs peft, `gcn` torch_geometric and
`equivariant` e3nn.
"""

import statistics
import tempfile
import time
from dataclasses import dataclass

import torch

import torch_fuser
from benchmarks import common
from benchmarks.job_zoo import JOBS, Compiler
from benchmarks.workers import Job, Result, run_in_groups
from torch_fuser._inspect import measure

_SAMPLED = 2000  # elements of each tensor that are compared with eager's


@dataclass
class EverydayJob(Job):
    backend: str
    small: bool

    def prepare(self) -> Result:
        torch.manual_seed(0)
        self._rounds: list[float] = []
        with common.find_device():
            build = JOBS[self.name]
            self._step = build(
                Compiler(self.backend), lambda full, tiny: tiny if self.small else full
            )
        start = time.perf_counter()
        self._step()
        measure.synchronize(common.find_device())
        result: Result = {"first_step_s": time.perf_counter() - start}
        self._step()
        result["samples"] = {name: _sample(found) for name, found in self._step().items()}
        if self.backend == "fuser":
            stats = torch_fuser.stats()
            result["faults"] = ["it fell back"] * bool(stats.fallbacks + stats.declined)
        return result

    def run(self) -> Result:
        timing = measure.wall_time([self._step], common.find_device(), 0.01 if self.small else 0.5)
        self._rounds.append(timing.median / 1e3)
        result: Result = {"ms": statistics.median(self._rounds), "rounds_ms": self._rounds}
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
            self._step()
            result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        return result

    def profile(self) -> Result:
        kernels = measure.kernel_times(self._step) if torch.cuda.is_available() else []
        return {"profile": sorted(kernels, key=lambda kernel: -kernel[2])}


def _sample(found: torch.Tensor | list[torch.Tensor]) -> list[float]:
    flat = [x.detach().flatten() for x in (found if isinstance(found, list) else [found])]
    return torch.cat([x[:: len(x) // _SAMPLED | 1].float() for x in flat]).tolist()


def _distance(samples: dict[str, list[float]], eagers: dict[str, list[float]]) -> float:
    """From eager's third step, relative to its norm, for the result that is farthest."""
    pairs = ((torch.tensor(samples[name]), torch.tensor(eagers[name])) for name in eagers)
    return max(float((ours - theirs).norm() / theirs.norm()) for ours, theirs in pairs)


def main() -> None:
    parser = common.new_parser(__doc__)
    parser.add_argument("--profile", type=int, nargs="?", const=10, default=0, help="list kernels")
    parser.add_argument(
        "--rounds", type=int, default=3, help="time the jobs in turn this often (default: 3)"
    )
    flags = common.parse(parser)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        jobs = [
            EverydayJob(
                name,
                each.label,
                each.environment | common.own_caches(f"{caches}/{name}-{number}"),
                each.backend,
                flags.small,
            )
            for name in common.select(flags.names, list(JOBS), lambda name: [name])
            for number, each in enumerate(common.contenders(flags, **common.UNVERIFIED))
        ]
        record = common.Record(jobs, flags.json, small=flags.small, workers=flags.workers)
        phases = ["run"] * flags.rounds + ["profile"] * bool(flags.profile)
        run_in_groups(jobs, phases, flags.workers, flags.timeout, record.save)

    rows, ratios = [], []
    formats = {"ms": ".2f", "peak_gib": ".3f", "first_step_s": ".1f", "distance": ".1e"}
    for name, results in record.results.items():
        samples = {label: result.pop("samples", None) for label, result in results.items()}
        for label, result in results.items():
            if label != "eager" and samples[label] and samples.get("eager"):
                result["distance"] = _distance(samples[label], samples["eager"])
            figures = {key: format(result[key], it) for key, it in formats.items() if key in result}
            rows.append({"job": name, "backend": label} | figures)
            common.print_profile(f"{name} [{label}]", result.get("profile", []), flags.profile)
        if all("ms" in results.get(label, {}) for label in ("inductor", "fuser")):
            ratios.append(results["inductor"]["ms"] / results["fuser"]["ms"])
    print(f"\nOn {record.facts['device']}. A distance is from eager's results.\n")
    print(measure.format_table(rows))
    if ratios:
        print(f"\nMean speed-up over Inductor: {statistics.geometric_mean(ratios):.3f}")
    record.finish()


if __name__ == "__main__":
    main()
