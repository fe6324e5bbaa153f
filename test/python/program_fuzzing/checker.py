"""Runs a program compiled, in eager and in float64, and says how the first differs."""

import contextlib
import functools
import re
import warnings

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointError

from program_fuzzing.caller import SAVED_TENSOR_HOOKS, Caller, RefusedError
from program_fuzzing.layers import NAMES

_EDITS = frozenset({"edit results", "edit inputs", "edit state through data"})
_CHANCE = 0.25


class InvalidError(Exception):
    """PyTorch itself refuses the program, or gives it a wrong gradient."""


def _module(program, drop):
    scope = NAMES | {"drop": drop}
    exec(program.source(), scope)
    return scope["module"]


def _in_eager(program, device, habits, masks=None, exact=False):
    """Eager would draw other random numbers, so its dropout takes the compiled run's masks."""
    if not habits.isdisjoint(SAVED_TENSOR_HOOKS):  # some of its kernels misread other strides
        habits = habits - SAVED_TENSOR_HOOKS.keys() | {"copied saved tensors"}
    caller = Caller(habits, device, exact)

    def drop(x, name):
        torch.rand(())  # which is refused wherever dropout is
        return x * (masks[caller.step][name] if masks else torch.ones_like(x)) / (1 - _CHANCE)

    try:
        return caller.run(_module(program, drop))
    except CheckpointError as error:  # autograd's threads for two devices race to recompute
        raise InvalidError from error


def _difference(got, expected, exact, epsilon):
    if not (isinstance(got, torch.Tensor) and isinstance(expected, torch.Tensor)):
        is_same = type(got) is type(expected) and got == expected
        return None if is_same else f"{got}, but eager has {expected}"
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype}{list(got.shape)}, but eager has {expected.dtype}{list(expected.shape)}"
    got, expected, exact = got.double(), expected.double(), exact.double()
    # Eager's error on a few elements can be small by luck, and a sum of terms near 1 can cancel.
    size = exact.norm() + exact.numel() ** 0.5
    error, allowed = (got - exact).norm(), 4 * (expected - exact).norm() + 4 * epsilon * size
    return None if error <= allowed else f"an error of {error:.3g}, where {allowed:.3g} is allowed"


def _valid_habits(program, device):
    """Eager's gradient is the same with a harmless edit as without. Any other edit is left out."""
    try:
        if not program.habits.isdisjoint(SAVED_TENSOR_HOOKS):  # a trace has none
            _in_eager(program, device, program.habits - _EDITS - SAVED_TENSOR_HOOKS.keys())
        plain = _in_eager(program, device, program.habits - _EDITS)
        tensors = [label for label, it in plain.items() if isinstance(it, torch.Tensor)]
        harmful = set()
        # Autograd misses a write through `.data`, and drops a view's hooks when its base is edited.
        for edit in sorted(program.habits & _EDITS):
            with contextlib.suppress(RefusedError):
                edited = _in_eager(program, device, program.habits - _EDITS | {edit})
                if not all(torch.equal(plain[label], edited[label]) for label in tensors):
                    harmful.add(edit)
    except Exception as error:
        raise InvalidError from error
    return program.habits - harmful


def _is_listed(error, habits):
    """Whether it is one of the errors that the guide lists, which any backend gets from PyTorch."""
    restrides = not habits.isdisjoint({"transposed saved tensors", "contiguous saved tensors"})
    if isinstance(error, CheckpointError):
        return restrides and "checkpoint" in habits
    return "keeps as an attribute of ctx" in str(error)


def _raises_uncompiled(error, module, habits, device):
    """Whether compiled autograd or the hooks give the same error with no backend of ours."""
    if habits.isdisjoint({"compiled autograd", *SAVED_TENSOR_HOOKS}):
        return False
    torch._dynamo.reset()
    try:
        Caller(habits, device).run(module, functools.partial(torch.compile, backend="eager"))
    except Exception as other:
        numbers = re.compile(r"\d+")  # of graphs and symbols, which differ from trace to trace
        return numbers.sub("", repr(other)) == numbers.sub("", repr(error))
    return False


def _hooks_spoil_eager(label, module, habits, device, epsilon):
    """Whether saved-tensor hooks change that gradient with no backend of ours."""
    if "gradient" not in label or habits.isdisjoint(SAVED_TENSOR_HOOKS):
        return False

    def gradient(habits):
        torch._dynamo.reset()
        torch.manual_seed(0)
        compile = functools.partial(torch.compile, backend="eager")
        return Caller(habits, device).run(module, compile).get(label)

    plain = gradient(habits - _EDITS - SAVED_TENSOR_HOOKS.keys())
    return _difference(gradient(habits), plain, plain, epsilon) is not None


def find_failure(program, device, backend="fuser"):
    """What differs from eager, or None. An edit of a saved tensor may be refused instead."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    compile = functools.partial(torch.compile, backend=backend)
    with (
        warnings.catch_warnings(record=True) as said,
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        warnings.simplefilter("always")
        habits = _valid_habits(program, device)
        caller, module = (
            Caller(habits, device),
            _module(program, lambda x, _: F.dropout(x, _CHANCE)),
        )
        try:
            seen = caller.run(module if "eager forward" in habits else compile(module), compile)
        except RefusedError as error:
            return None if habits & {"edit results", "edit inputs"} else f"refused: {error}"
        except Exception as error:
            error = getattr(error, "inner_exception", error)
            if _is_listed(error, habits) or _raises_uncompiled(error, module, habits, device):
                raise InvalidError from error
            return f"raised {type(error).__name__}: {str(error).strip()[:300]}"
        expected = _in_eager(program, device, habits - _EDITS, caller.masks)
        exact = _in_eager(program, device, habits - _EDITS - {"autocast"}, caller.masks, True)
    is_half = not habits.isdisjoint({"bfloat16", "autocast"})
    epsilon = torch.finfo(torch.bfloat16).eps if is_half else 64 * torch.finfo(torch.float32).eps
    # The guide lists these differences, and a program that meets one must be warned.
    for warning, subject in (
        ("a hook or retain_grad", "gradient"),
        ("all its writes", "calls after"),
        *[("draws other random numbers", "gradient")] * ("eager forward" in habits),
    ):
        if any(warning in str(each.message) for each in said):
            expected = {label: value for label, value in expected.items() if subject not in label}
    # It also lists that a checkpoint may need no second forward, and so repeat no write.
    if (
        seen["forward calls"] < expected.pop("forward calls")
        and program.source().count("state") > 1
    ):
        raise InvalidError
    for label, value in expected.items():
        if fault := _difference(seen.get(label), value, exact.get(label), epsilon):
            if _hooks_spoil_eager(label, module, habits, device, epsilon):
                raise InvalidError
            return f"{label}: {fault}"
    return None


def shrink(program, device, backend="fuser"):
    """A program that still fails, and of which no simpler one does."""
    for simpler in program.simpler():
        try:
            if find_failure(simpler, device, backend):
                return shrink(simpler, device, backend)
        except InvalidError:
            continue
    return program
