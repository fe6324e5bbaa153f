"""The way in for TorchScript, from Python and from C++."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_fuser._library import PACKAGE_DIR, native

#: For CMAKE_PREFIX_PATH: where `find_package(torch_fuser)` finds this package, and then PyTorch.
cmake_prefix_path = f"{PACKAGE_DIR};{Path(torch.__file__).parent}"


def enable() -> None:
    """Fuse scripted, traced and loaded modules from now on, in all threads.

    PyTorch optimizes a graph once, on its second or third call, so enable before those.
    """
    native.enable()


def disable() -> None:
    """Fuse no more TorchScript graphs. Those that are fused already stay fused."""
    native.disable()


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """`enable()` for the length of a `with` block, after which the earlier setting returns."""
    was_enabled = native.is_enabled()
    enable()
    try:
        yield
    finally:
        if not was_enabled:
            disable()
