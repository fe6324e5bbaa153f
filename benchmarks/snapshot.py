"""Snapshots of the workloads and models, to show that a refactoring changes no program or kernel.

    python -m benchmarks.snapshot capture before/calls [NAME ...]   # traces: checks the front end
    python -m benchmarks.snapshot plan before/calls before/plans    # replans: checks the compiler
    python -m benchmarks.snapshot compare before after

A snapshot is a folder of text files, one for each case. No step needs a GPU or NVRTC.
"""

import argparse
import difflib
import functools
import json
import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from tqdm import tqdm

import torch_fuser
from benchmarks.common import comma_list, select
from torch_fuser._library import native

_CAPTURED = "captured"


@dataclass(frozen=True)
class Case:
    name: str
    group: str
    explain: Callable[[], torch_fuser.Report]


def _explain_workload(workload: Any, symbolic: bool) -> torch_fuser.Report:
    inputs = workload.build("meta")
    if symbolic:  # batch and sequence; a table or a weight that must match them follows
        for tensor in inputs:
            for axis in range(min(tensor.dim() - 1, 2)):
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return torch_fuser.explain(workload.fn, *inputs)


def _explain_model(model: Any) -> torch_fuser.Report:
    def explain_on(device: str) -> torch_fuser.Report:
        module, inputs = model.build(torch.device(device), small=False)
        with torch.set_grad_enabled(model.train):
            return torch_fuser.explain(module, **inputs)

    try:
        return explain_on("meta")
    except RuntimeError:  # RegNet reads a tensor as it is built, and Gemma makes one from a number
        return explain_on("cpu")


def _cases() -> list[Case]:
    from benchmarks import further_workloads, model_zoo, wider_workloads, workloads

    def of_workloads(group: str, items: Sequence[Any], symbolic: bool = False) -> list[Case]:
        explain = functools.partial(_explain_workload, symbolic=symbolic)
        suffix = ".symbolic" if symbolic else ""
        return [Case(w.name + suffix, group, functools.partial(explain, w)) for w in items]

    models = model_zoo.MODELS | model_zoo.FURTHER_MODELS
    return [
        *of_workloads("reference", workloads.WORKLOADS),
        *of_workloads("symbolic", workloads.WORKLOADS, symbolic=True),
        *of_workloads("further", further_workloads.FURTHER_WORKLOADS),
        *of_workloads("wider", wider_workloads.WIDER_WORKLOADS),
        *(Case(n, "models", functools.partial(_explain_model, m)) for n, m in models.items()),
    ]


def describe_tensor(tensor: torch.Tensor) -> list[Any]:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return [dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), not tensor.is_meta]


def _capture(case: Case) -> dict[str, Any]:
    """Each distinct call of a program, and the ops that are left to PyTorch, in order."""
    calls = set()

    def record(program: str, written: Any, tensors: Any, scalars: Any, *where: Any) -> None:
        if items := where[-1]:  # of a list, the first item stands for all
            written, tensors, scalars = (x[: len(x) // items] for x in (written, tensors, scalars))
        described = [json.dumps(describe_tensor(tensor)) for tensor in (*written, *tensors)]
        calls.add((program, tuple(described), json.dumps(scalars)))
        raise native.Unsupported(_CAPTURED)

    torch._dynamo.reset()
    with mock.patch.object(native, "plan_call", record):
        unfused = case.explain().unfused
    return {
        "calls": [
            {"program": program.splitlines(), "tensors": tensors, "scalars": scalars}
            for program, tensors, scalars in sorted(calls)
        ],
        "unfused": [f"{op.phase} {op.op}" for op in unfused if op.reason != _CAPTURED],
    }


def capture(folder: Path, names: Sequence[str]) -> None:
    warnings.simplefilter("ignore")
    folder.mkdir(parents=True, exist_ok=True)
    cases = select(names, _cases(), lambda case: [case.name, case.group])
    for case in tqdm(cases, disable=None):
        (folder / f"{case.name}.json").write_text(json.dumps(_capture(case), indent=1) + "\n")


@functools.cache
def _plan(program: str, tensors: tuple[str, ...], scalars: str, device: str) -> str:
    try:
        described = [json.loads(tensor) for tensor in tensors]
        return native.describe_plan(program, described, json.loads(scalars), device)
    except (RuntimeError, ValueError) as error:
        return f"no plan: {error}\n"


def plan(calls: Path, folder: Path, devices: Sequence[str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in tqdm(_files(calls), disable=None):
        captured = json.loads((calls / path).read_text())["calls"]
        for device in devices:
            parts = []
            for call in captured:
                program = "\n".join(call["program"]) + "\n"
                parts.append(
                    program + _plan(program, tuple(call["tensors"]), call["scalars"], device)
                )
            (folder / f"{path.stem}.{device}.txt").write_text("\n".join(parts))


def _files(folder: Path) -> list[Path]:
    found = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    if not found:
        sys.exit(f"{folder} holds no snapshot")
    return found


def compare(before: Path, after: Path, lines: int) -> bool:
    """Prints the start of each difference, and returns whether there is none."""
    paths = sorted({*_files(before), *_files(after)})
    differing = 0
    for path in paths:
        old, new = (
            (f / path).read_text() if (f / path).exists() else None for f in (before, after)
        )
        if old == new:
            continue
        differing += 1
        if old is None or new is None:
            print(f"{path} is only in {before if new is None else after}")
            continue
        changes = list(difflib.unified_diff(old.splitlines(), new.splitlines(), n=1, lineterm=""))
        print(f"{path} differs", *changes[2 : 2 + lines], sep="\n")
    print(f"{differing} of {len(paths)} files differ")
    return differing == 0


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("capture", help="write the programs and their calls").add_argument
    add("folder", type=Path)
    add("names", nargs="*", help="cases, with wildcards, or reference, symbolic, further, models")
    add = commands.add_parser("plan", help="write their kernels, launches and guards").add_argument
    add("calls", type=Path, help="a folder that capture wrote")
    add("folder", type=Path)
    add("--devices", type=comma_list, default=["sm_80", "sm_90", "tiny"])
    add = commands.add_parser("compare", help="exit with 1 if two folders differ").add_argument
    add("before", type=Path)
    add("after", type=Path)
    add("--lines", type=int, default=20, help="to show of each file's differences")
    flags = parser.parse_args()
    if flags.command == "capture":
        capture(flags.folder, flags.names)
    elif flags.command == "plan":
        plan(flags.calls, flags.folder, flags.devices)
    else:
        sys.exit(0 if compare(flags.before, flags.after, flags.lines) else 1)


if __name__ == "__main__":
    main()
