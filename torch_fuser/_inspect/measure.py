"""Timing and accuracy, for compare() and for the benchmarks."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

ROTATING_SETS = 4
"""Calls rotate through this many sets of inputs, so that none finds its own in the GPU's cache."""


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call: the median and the quartiles of the samples."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(samples: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
        return Timing(median, low, high)


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _results_in(returned: Any) -> list[Tensor]:
    """Also those in a dataclass that PyTorch has not been told about."""
    results = []
    for leaf in tree_leaves(returned):
        if is_dataclass(leaf) and not isinstance(leaf, type):
            results += _results_in([getattr(leaf, field.name) for field in fields(leaf)])
        else:
            results += tensors_in(leaf)
    return results


def count_bytes(tensors: Iterable[Tensor]) -> int:
    """An expanded axis counts once."""
    return sum(
        tensor.element_size()
        * math.prod(
            size for size, stride in zip(tensor.shape, tensor.stride()) if stride or not size
        )
        for tensor in tensors
    )


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class Step:
    """A call, and if there are `leaves` its backward to them.

    Calling it returns the results and then the gradients. No `.grad` is touched. The gradients of
    the results are `cotangents`, or are drawn at the first call.
    """

    def __init__(
        self,
        call: Callable[[], Any],
        leaves: Sequence[Tensor] = (),
        cotangents: Sequence[Tensor] | None = None,
    ) -> None:
        self._call, self.leaves, self.cotangents = call, leaves, cotangents

    def __call__(self) -> list[Tensor]:
        with torch.set_grad_enabled(bool(self.leaves)):
            results = _results_in(self._call())
        roots = [result for result in results if result.requires_grad] if self.leaves else []
        if not roots:
            return [result.detach() for result in results]
        if self.cotangents is None:
            generator = torch.Generator(roots[0].device).manual_seed(0)
            self.cotangents = [
                torch.empty_like(root).normal_(generator=generator) for root in roots
            ]
        gradients = torch.autograd.grad(roots, self.leaves, self.cotangents, materialize_grads=True)
        return [*(result.detach() for result in results), *gradients]


def gpu_time(steps: Sequence[Callable[[], Any]], seconds: float = 0.05) -> Timing:
    """Replays a CUDA graph of all the steps, which leaves the host's time out."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for step in steps:
            step()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the graph has a pool of its own
        graph.capture_begin()
        try:
            results = [step() for step in steps]  # kept, so that each step writes to new memory
        finally:
            graph.capture_end()

        def sample(count: int, replays: int) -> list[float]:
            events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
            graph.replay()  # the GPU is busy while the rest is queued
            events[0].record()
            for event in events[1:]:
                for _ in range(replays):
                    graph.replay()
                event.record()
            torch.cuda.synchronize()
            return [1e3 * a.elapsed_time(b) / replays for a, b in itertools.pairwise(events)]

        replay = max(sample(1, 1)[0], 1.0)
        replays = math.ceil(1000 / replay)  # a sample lasts a millisecond or more
        samples = sample(max(5, int(1e6 * seconds / (replay * replays))), replays)
    del results
    return Timing.of([microseconds / len(steps) for microseconds in samples])


def wall_time(
    steps: Sequence[Callable[[], Any]], device: torch.device, seconds: float = 0.2
) -> Timing:
    """Calls in a row, as a program makes them: the slower of host and GPU sets the pace."""

    def sample(rounds: int) -> float:
        synchronize(device)
        start = time.perf_counter()
        for _ in range(rounds):
            for step in steps:
                step()
        synchronize(device)
        return (time.perf_counter() - start) / rounds

    sample(1)
    rounds = max(1, int(seconds / 9 / sample(1)))
    return Timing.of([1e6 * sample(rounds) / len(steps) for _ in range(9)])


def copy_bandwidth() -> float:
    """Bytes read and written a second by a large copy on the current GPU."""
    torch.cuda.empty_cache()
    size = min(1 << 31, torch.cuda.mem_get_info()[0] // 4)
    source = torch.empty(size // 4, device="cuda").normal_(generator=torch.Generator("cuda"))
    target = torch.empty_like(source)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(21)]
    for event in events:
        target.copy_(source)
        event.record()
    torch.cuda.synchronize()
    milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
    return 2e3 * count_bytes([source]) / float(milliseconds)


def kernel_times(step: Callable[[], Any], repeats: int = 3) -> list[tuple[str, float, float]]:
    """For each kernel or copy that a step runs on the GPU: its name, launches and microseconds."""
    step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    times: dict[str, list[float]] = {}
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            times.setdefault(event.name, []).append(event.time_range.elapsed_us())
    return [(name, len(each) / repeats, sum(each) / repeats) for name, each in times.items()]


def peak_bytes(step: Callable[[], Any]) -> int:
    """The most GPU memory that the step holds, beyond what was allocated before it."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def to_float64(values: Any) -> Any:
    """Copies of nested values, with floating-point tensors widened."""

    def widen(tensor: Tensor) -> Tensor:
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, widen, values)


class StayInFloat64(TorchFunctionMode):
    """For a reference: no `x.float()`, factory or captured tensor brings in a narrower float."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value.is_floating_point:
                return torch.float64
            return (
                value.double() if isinstance(value, Tensor) and value.is_floating_point() else value
            )

        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        return widen(func(*map(widen, args), **{k: widen(v) for k, v in (kwargs or {}).items()}))


def draws_random_numbers(step: Callable[[], Any], device: torch.device) -> bool:
    def state() -> Tensor:
        return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()

    before = state()
    step()
    return not torch.equal(before, state())


@dataclass(frozen=True)
class Accuracy:
    error: float
    """The norm of the error against float64 over the norm of the result, for the worst tensor."""
    share_of_allowed: float
    """At most 1 for a result that is as good as eager's. The allowed error is twice eager's, plus
    the result's norm times its type's epsilon, or 8 epsilons for 32 bits and more."""

    @staticmethod
    def of(
        actual: Sequence[Tensor], eager: Sequence[Tensor], exact: Sequence[Tensor]
    ) -> "Accuracy":
        each = [_accuracy(*tensors) for tensors in zip(actual, eager, exact, strict=True)]
        return Accuracy(*map(max, zip((0.0, 0.0), *each)))


def _accuracy(actual: Tensor, eager: Tensor, exact: Tensor) -> tuple[float, float]:
    wrong = math.inf, math.inf
    if (actual.dtype, actual.shape) != (eager.dtype, eager.shape):
        return wrong
    if not (eager.is_floating_point() or eager.is_complex()):
        return (0.0, 0.0) if torch.equal(actual, eager) else wrong
    epsilon = torch.finfo(eager.dtype).eps * (8 if eager.element_size() >= 4 else 1)
    if eager.element_size() == 1:  # PyTorch has no arithmetic on float8
        actual, eager = actual.float(), eager.float()
    finite = eager.isfinite()
    if not torch.where(finite, actual.isfinite(), _same(actual, eager)).all():
        return wrong
    finite &= exact.isfinite()

    def norm(values: Tensor) -> float:
        return float(torch.where(finite, values, 0).norm())

    size, error = norm(exact), norm(actual - exact)
    allowed = 2 * norm(eager - exact) + epsilon * size
    if error == 0:
        return 0.0, 0.0
    return (error / size if size else math.inf), (error / allowed if allowed else math.inf)


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


def has_changed(old: Tensor, new: Tensor) -> bool:
    return old.layout == torch.strided and not (old.shape == new.shape and _same(old, new).all())


def are_identical(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Bit for bit."""

    def bits(tensor: Tensor) -> Tensor:
        return tensor.contiguous().view(-1).view(torch.uint8)

    return all(torch.equal(bits(a), bits(b)) for a, b in zip(first, second, strict=True))


def format_table(rows: Sequence[Mapping[str, str]]) -> str:
    """Columns in order of appearance; the first is aligned left and the others right."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(
        "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]).rstrip()
        for line in cells
        if line
    )
