"""Checks that the tests share."""

import contextlib
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_fuser

ROOT = Path(__file__).parents[2]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class _UnfusedOps(logging.Handler):
    """The ops that the FX front end has left to PyTorch, by the names that tests give them."""

    FAMILIES = (
        (r"(add|b|badd)?b?mm_?|mv|dot|add_product", "matmul"),
        (r"convolution.*", "convolution"),
        (r"scaled_dot_product.*", "attention"),
        (r"shallow_copy_data_", "set_"),
    )

    def __init__(self):
        super().__init__()
        self.names = set()

    def emit(self, record):
        target, reason = record.args
        name = getattr(target, "overloadpacket", target).__name__.lstrip("_")
        is_work = reason not in ("it only allocates", "its tensors are on the cpu device")
        if is_work and name not in ("getitem", "run", "run_"):
            families = (family for pattern, family in self.FAMILIES if re.fullmatch(pattern, name))
            self.names.add(next(families, name))


UNFUSED = _UnfusedOps()
_log = logging.getLogger("torch_fuser._unfused")
_log.addHandler(UNFUSED)
_log.setLevel(logging.DEBUG)
_log.propagate = False


@contextlib.contextmanager
def assert_fused(launches=None, unfused=()):
    """The block launches fused kernels, exactly `launches` if given, and nothing falls back.

    `unfused` names the only ops that may be left to PyTorch, in all the graphs that the test has
    compiled since its last such block. "matmul", "convolution" and "attention" name families.
    """
    before = torch_fuser.stats()
    yield
    after, left = torch_fuser.stats(), sorted(UNFUSED.names - set(unfused))
    UNFUSED.names.clear()
    assert after.fallbacks == before.fallbacks, "a region fell back to the interpreter"
    if launches is None:
        assert after.launches > before.launches, "no fused kernel was launched"
    else:
        assert after.launches - before.launches == launches
    assert not left, f"these ops stayed unfused: {left}"


def to_float64(values):
    """Copies of nested values, with floating-point tensors widened: the inputs of a reference."""

    def widen(tensor):
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, widen, values)


def assert_same_layout(actual, eager):
    """Dtypes, shapes and the strides that matter, those of axes longer than 1, are eager's."""
    for got, want in zip(tree_leaves(actual), tree_leaves(eager), strict=True):
        if isinstance(want, torch.Tensor):
            assert (got.dtype, got.shape, got.device) == (want.dtype, want.shape, want.device)
            axes = [axis for axis, size in enumerate(want.shape) if size > 1 and want.numel()]
            assert [got.stride(axis) for axis in axes] == [want.stride(axis) for axis in axes]


def assert_accurate(actual, eager, exact):
    """The project's rule, on nested results, where `exact` was computed in float64.

    The norm of the error is at most twice eager's, plus the result's norm times its type's epsilon
    (8 epsilons for float32 and float64). Integers, NaNs and infinities must be eager's.
    """
    results = zip(tree_leaves(actual), tree_leaves(eager), tree_leaves(exact), strict=True)
    for position, (got, want, truth) in enumerate(results):
        if not isinstance(want, torch.Tensor):
            assert got == want
            continue
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"result {position}"
        if not want.is_floating_point():
            assert torch.equal(got, want), f"result {position}"
            continue
        epsilon = torch.finfo(want.dtype).eps * (8 if want.element_size() >= 4 else 1)
        got, want, truth = (t.detach().double() for t in (got, want, truth))
        finite = want.isfinite()
        torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True)
        truth = torch.where(truth.isfinite(), truth, want)
        got, want, truth = got[finite], want[finite], truth[finite]
        error = (got - truth).norm().item()
        allowed = 2 * (want - truth).norm().item() + epsilon * truth.norm().item()
        assert error <= allowed, f"result {position}: error {error:.3g}, allowed {allowed:.3g}"


def run_python(*arguments, **environment):
    """Runs a new Python process that sees this checkout, and returns what it printed."""
    variables = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
