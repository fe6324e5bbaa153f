"""What the benchmark commands share: flags, backends and the JSON file."""

import argparse
import fnmatch
import json
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import torch_fuser
from benchmarks.workers import Job

BACKENDS = ("eager", "inductor", "fuser")
SYMBOLIC = "fuser-dynamic"  # every size is a symbol; run only on request


def find_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def comma_list(text: str) -> list[str]:
    return [word for word in text.split(",") if word]


def new_parser(description: str | None, workers: int | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("names", nargs="*", help="what to run, with wildcards (default: all)")
    add("--backends", type=comma_list, default=list(BACKENDS), help=f"also: {SYMBOLIC}")
    add(
        "--variant",
        action="append",
        default=[],
        metavar="'NAME=VALUE ...'",
        help="also run the fuser with these environment variables; can be repeated",
    )
    add("--small", action="store_true", help="test sizes; always so without a GPU")
    add("--json", type=Path, help="write the results here, as they come in")
    add(
        "--workers",
        type=int,
        default=workers or min(16, len(os.sched_getaffinity(0))),
        help="how many jobs compile at once (default: %(default)s)",
    )
    add("--timeout", type=float, default=300, help="seconds for one phase of one job")
    return parser


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    flags = parser.parse_args()
    if unknown := set(flags.backends) - {*BACKENDS, SYMBOLIC}:
        parser.error(f"unknown backend {unknown.pop()!r}: choose from {(*BACKENDS, SYMBOLIC)}")
    if any("=" not in word for variant in flags.variant for word in variant.split()):
        parser.error("a variant is NAME=VALUE, or several of those with spaces between")
    if flags.workers < 1:
        parser.error("--workers must be at least 1")
    flags.small |= not torch.cuda.is_available()
    return flags


def select(
    patterns: Sequence[str], items: Sequence[Any], names: Callable[[Any], list[str]]
) -> list[Any]:
    """The items with a name that matches a pattern. A pattern that matches nothing is an error."""
    for pattern in patterns:
        if not any(fnmatch.filter(names(item), pattern) for item in items):
            known = dict.fromkeys(name for item in items for name in names(item))
            sys.exit(f"nothing is named {pattern!r}. The names are: {', '.join(known)}")
    return [
        item for item in items if any(fnmatch.filter(names(item), p) for p in patterns or ["*"])
    ]


@dataclass(frozen=True)
class Contender:
    label: str
    backend: str
    environment: dict[str, str]


def fuser_environment() -> dict[str, str]:
    emulate = "0" if torch.cuda.is_available() else "1"
    return {"TORCH_FUSER_STRICT": "1", "TORCH_FUSER_EMULATE": emulate}


# As users run it, for whoever times a first step: strict mode also verifies every pass.
UNVERIFIED = {"TORCH_FUSER_STRICT": "0"}


def own_caches(folder: str) -> dict[str, str]:
    return {
        "TORCH_FUSER_CACHE_DIR": f"{folder}/fuser",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "TRITON_CACHE_DIR": f"{folder}/triton",
    }


def print_profile(title: str, kernels: Sequence[Any], count: int) -> None:
    """Each kernel is its name, its launches and its microseconds, the slowest first."""
    if kernels:
        print(f"{title}: {sum(us for _, _, us in kernels) / 1e3:.2f} ms of kernels")
    for kernel, launches, us in kernels[:count]:
        print(f"{us:9.0f} us {launches:4g}x {kernel[:70]}")


def contenders(flags: argparse.Namespace, **environment: str) -> list[Contender]:
    environment = fuser_environment() | environment
    found = [Contender(backend, backend, environment) for backend in flags.backends]
    for variant in flags.variant:
        variables = dict(word.split("=", 1) for word in variant.split())
        found.append(
            Contender(variant.replace("TORCH_FUSER_", ""), "fuser", environment | variables)
        )
    return found


def compiled(function: Callable[..., Any], backend: str, **settings: Any) -> Callable[..., Any]:
    if backend == "eager":
        return function
    # One worker compiles one function for many sizes. Past the limit it would run eagerly.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    if backend == SYMBOLIC:
        return torch.compile(function, backend="fuser", dynamic=True, **settings)
    return torch.compile(function, backend=backend, dynamic=False, **settings)


def describe_machine() -> dict[str, Any]:
    has_gpu = torch.cuda.is_available()
    return {
        "device": torch.cuda.get_device_name() if has_gpu else "the CPU and the emulator",
        "torch": torch.__version__,
        "torch_fuser": torch_fuser.__version__,
    }


class Record:
    """The results of a run. `results[name][label]` is what that job has found so far."""

    def __init__(self, jobs: Sequence[Job], path: Path | None, **facts: Any) -> None:
        self._jobs, self._path, self.facts = jobs, path, describe_machine() | facts

    @property
    def results(self) -> dict[str, dict[str, dict[str, Any]]]:
        results: dict[str, dict[str, dict[str, Any]]] = {}
        for job in self._jobs:
            results.setdefault(job.name, {})[job.label] = job.result
        return results

    def save(self) -> None:
        if self._path is not None:
            part = self._path.with_name(self._path.name + ".part")
            part.write_text(json.dumps(self.facts | {"results": self.results}, indent=1) + "\n")
            part.replace(self._path)

    def finish(self) -> None:
        """Prints the end of each failure, and exits with 1 if there was any."""
        self.save()
        if not torch.cuda.is_available():
            print("\nThere is no GPU: these times only show that the benchmark runs.")
        failed = [job for job in self._jobs if "failure" in job.result or job.result.get("faults")]
        for job in failed:
            text = job.result.get("failure") or "; ".join(job.result["faults"])
            lines = [line for line in text.strip().splitlines() if line and line[0] != " "]
            print(f"FAILED {job.name} [{job.label}]: {' | '.join(lines[-4:])[:400]}")
        sys.exit(1 if failed else 0)
