"""The command line: `python -m torch_fuser demo | info | cache`."""

import argparse
import os
import platform
from collections.abc import Callable
from functools import partial

import torch

import torch_fuser
from torch_fuser._library import PACKAGE_DIR, built_for, native


def _or_missing(look_up: Callable[[], str]) -> str:
    try:
        return look_up()
    except RuntimeError as error:
        return f"missing: {error}"


def _describe_cache() -> str:
    folder, entries, size, limit = native.cache_usage()
    used = f"{size / 2**20:.1f} MiB of at most {limit / 2**20:.0f} MiB"
    return f"{folder}: {entries} kernels and graphs, {used}"


def _info() -> None:
    rows = [
        ("torch_fuser", f"{torch_fuser.__version__}, in {PACKAGE_DIR}"),
        ("PyTorch", f"{torch.__version__} (built for {built_for()})"),
        ("Python", platform.python_version()),
        ("NVRTC", _or_missing(native.describe_nvrtc)),
    ]
    for ordinal in range(torch.cuda.device_count()):
        rows.append((f"GPU {ordinal}", _or_missing(partial(native.describe_gpu, ordinal))))
    if not torch.cuda.device_count():
        rows.append(("GPU", "missing: PyTorch sees none. TORCH_FUSER_EMULATE=1 runs the emulator."))
    rows += [
        ("Emulator", _or_missing(lambda: f"compiles with {native.host_compiler()}")),
        ("Cache", _describe_cache()),
        *sorted(item for item in os.environ.items() if item[0].startswith("TORCH_FUSER_")),
    ]
    width = max(len(name) for name, _ in rows)
    for name, text in rows:
        print(f"{name:<{width}}  {text}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m torch_fuser", description=torch_fuser.__doc__)
    parser.add_argument(
        "--version", action="version", version=f"torch_fuser {torch_fuser.__version__}"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="fuse a Llama block, and compare it with eager")
    commands.add_parser("info", help="show versions, devices, and what is missing")
    cache = commands.add_parser("cache", help="show the size of the kernel cache, or clear it")
    cache.add_argument("action", nargs="?", choices=["size", "clear"], default="size")
    given = parser.parse_args(arguments)
    if given.command == "demo":
        from torch_fuser._inspect.demo import run_demo

        run_demo()
    elif given.command == "info":
        _info()
    else:
        if given.action == "clear":
            native.clear_cache()
        print(_describe_cache())


if __name__ == "__main__":
    main()
