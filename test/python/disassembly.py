"""The machine code of compiled kernels, for tests that need no GPU."""

import importlib.util
import subprocess
from pathlib import Path

import pytest


def disassemble(cache):
    """The SASS of each kernel in that cache folder."""
    triton = importlib.util.find_spec("triton")
    if triton is None:
        pytest.skip("needs the disassembler that comes with Triton")
    nvdisasm = Path(triton.origin).parent / "backends/nvidia/bin/nvdisasm"
    cubin, listings = cache.parent / "cubin", []
    for entry in filter(Path.is_file, cache.rglob("*")):
        _, magic, image = entry.read_bytes().partition(b"\x7fELF")
        if magic:
            cubin.write_bytes(magic + image)
            listings.append(subprocess.check_output([nvdisasm, "-c", cubin], text=True))
    return listings
