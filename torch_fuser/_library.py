"""Loads the compiled libraries, after checking that they suit this PyTorch."""

import importlib
import re
from pathlib import Path
from typing import Any

import torch

PACKAGE_DIR = Path(__file__).parent
LIBRARY = PACKAGE_DIR / "libtorch_fuser.so"
_REBUILD = "pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps"
# We use AOTAutograd's private interfaces only where tested: a wrong guess could run a wrong graph.
KNOWS_AOT_AUTOGRAD = torch.__version__.startswith("2.11.")


def built_for(library: Path = LIBRARY) -> str:
    """The PyTorch version that the library was compiled against, read without loading it."""
    if not library.exists():
        raise ImportError(f"torch_fuser is not built: {library} is missing. Run `make setup`.")
    found = re.search(rb"torch_fuser was built for ([^;]+);", library.read_bytes())
    if found is None:
        raise ImportError(f"{library} is damaged. Rebuild it: {_REBUILD} <torch_fuser's source>")
    return found[1].decode()


def check_version(built: str, running: str) -> None:
    """PyTorch's C++ interface changes with each release; "+cu130" and "+cpu" builds share one."""
    if built.partition("+")[0] != running.partition("+")[0]:
        raise ImportError(
            f"torch_fuser was built for PyTorch {built}, but PyTorch {running} is installed. "
            f"Rebuild it: {_REBUILD} <torch_fuser's source>"
        )


check_version(built_for(), str(torch.__version__))
native: Any = importlib.import_module("torch_fuser._C")
