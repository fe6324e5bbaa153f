"""compare(): the same call under eager, Inductor and the fuser."""

import contextlib
import copy
import functools
import inspect
import json
import time
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from torch_fuser._inspect import measure, notebook
from torch_fuser._inspect.api import check_traceable, explain
from torch_fuser._inspect.measure import Timing
from torch_fuser._options import MODES, parse_options
from torch_fuser._stats import stats


@dataclass(frozen=True)
class Measurement:
    """One backend's figures for one call. What could not be measured is None."""

    gpu_time: Timing | None = None
    wall_time: Timing | None = None
    bytes_per_second: float | None = None
    """The floor's bytes over the GPU time."""
    share_of_floor: float | None = None
    launches: int | None = None
    bytes_moved: int | None = None
    """By eager's ops, or by the fuser's own kernels."""
    peak_bytes: int | None = None
    compile_seconds: float | None = None
    error: float | None = None
    """Against float64, relative, for the worst result or gradient. None if the call is random."""
    accurate: bool | None = None
    """Whether each error is at most twice eager's plus a rounding."""


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "gpu_time": ("GPU µs", lambda t: f"{t.median:.1f} ±{(t.high - t.low) / 2:.1f}"),
    "wall_time": ("wall µs", lambda t: f"{t.median:.1f} ±{(t.high - t.low) / 2:.1f}"),
    "bytes_per_second": ("GB/s", lambda rate: f"{rate / 1e9:.0f}"),
    "share_of_floor": ("of floor", "{:.2f}".format),
    "launches": ("launches", str),
    "bytes_moved": ("moved MB", lambda size: f"{size / 1e6:.4g}"),
    "peak_bytes": ("peak MB", lambda size: f"{size / 1e6:.4g}"),
    "compile_seconds": ("compile s", "{:.1f}".format),
    "error": ("error", "{:.1e}".format),
    "accurate": ("accurate", lambda accurate: "yes" if accurate else "NO"),
}


@dataclass(frozen=True, repr=False)
class Comparison:
    """What compare() returns. It prints as a table, and `comparison["fuser"]` is one row."""

    device: str
    """The GPU's name, or "emulator"."""
    backward: bool
    floor_bytes: int
    """Inputs, parameters and results once each. Backward adds their gradients and a second read."""
    unfused: list[str]
    """The ops that the fuser left to PyTorch."""
    backends: dict[str, Measurement]

    def __getitem__(self, backend: str) -> Measurement:
        return self.backends[backend]

    @property
    def speedup(self) -> float | None:
        """Eager's GPU time over the fuser's. None in the emulator."""
        eager, fuser = self["eager"].gpu_time, self["fuser"].gpu_time
        return eager.median / fuser.median if eager and fuser and fuser.median else None

    def _columns(self) -> Iterator[tuple[str, list[Any], list[str]]]:
        """The title, values and texts of each figure that some backend has."""
        for name, (title, show) in _COLUMNS.items():
            values = [getattr(each, name) for each in self.backends.values()]
            if any(value is not None for value in values):
                yield title, values, ["-" if value is None else show(value) for value in values]

    def _headline(self) -> str:
        work = "Forward and backward" if self.backward else "Forward"
        if self.device == "emulator":
            return f"{work} in the emulator, which says nothing of speed"
        gain = f": {self.speedup:.2f} times as fast as eager" if self.speedup else ""
        return f"{work} on {self.device}{gain}"

    def _footnotes(self) -> list[str]:
        names = ", ".join(dict.fromkeys(self.unfused))
        return [f"Left to PyTorch, and not in the fuser's traffic: {names}"] if names else []

    def __repr__(self) -> str:
        rows = [{"backend": backend} for backend in self.backends]
        for title, _, texts in self._columns():
            for row, shown in zip(rows, texts):
                row[title] = shown
        return "\n".join([self._headline(), measure.format_table(rows), *self._footnotes()])

    def _repr_html_(self) -> str:
        rows = []
        for title, values, texts in self._columns():
            amounts = [getattr(value, "median", value) or 0 for value in values]
            bars = [
                notebook.bar(amount, max(amounts), shown) for amount, shown in zip(amounts, texts)
            ]
            rows.append([notebook.text(title), *(texts if title == "accurate" else bars)])
        parts = [f"<p><b>{notebook.text(self._headline())}</b></p>"]
        parts += [notebook.table(["", *self.backends], rows)]
        return "".join(parts + [f"<p>{notebook.text(note)}</p>" for note in self._footnotes()])

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"speedup": self.speedup}, indent=2)

    def plot(self, path: str | Path | None = None) -> Any:
        """Returns a matplotlib figure of bars, and saves it if there is a path."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("a plot needs matplotlib: pip install matplotlib") from error

        names = ["gpu_time", "wall_time", "launches", "bytes_moved", "peak_bytes", "error"]
        names = [name for name in names if getattr(self["fuser"], name) is not None]
        figure = Figure(figsize=(2.2 * len(names), 2.8), layout="constrained")
        for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names):
            title, show = _COLUMNS[name]
            for number, (backend, each) in enumerate(self.backends.items()):
                if (value := getattr(each, name)) is not None:
                    bar = axes.bar(backend, getattr(value, "median", value), color=f"C{number}")
                    axes.bar_label(bar, [show(value)], fontsize=8)
            axes.set(title=title, yticks=[], ymargin=0.15)
        figure.suptitle(self.device)
        if path is not None:
            figure.savefig(path)
        return figure


class _OpCounter(TorchDispatchMode):
    """Eager runs about one kernel for each op that is no view, and moves all its operands."""

    launches = bytes_moved = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        is_free = op.is_view or "empty" in op.name() or op is torch.ops.aten._unsafe_view.default
        if not is_free and measure.tensors_in(result):
            self.launches += 1
            self.bytes_moved += measure.count_bytes(measure.tensors_in((args, kwargs, result)))
        return result


def _copy_tensor(tensor: Tensor) -> Tensor:
    """With its strides, gaps and broadcasts, which decide the kernels."""
    return copy.deepcopy(tensor.detach()).requires_grad_(tensor.requires_grad)


def _module_of(function: Callable[..., Any]) -> torch.nn.Module | None:
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, torch.nn.Module) else None


@dataclass(frozen=True)
class _Call:
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    backward: bool

    def inputs(self) -> list[Tensor]:
        module = _module_of(self.function)
        state = [*module.parameters(), *module.buffers()] if module is not None else []
        return [*{id(t): t for t in measure.tensors_in((self.args, self.kwargs, state))}.values()]

    def with_new_arguments(self, convert: Callable[[Tensor], Tensor] = _copy_tensor) -> "_Call":
        once = functools.cache(convert)  # a tensor that is given twice stays one tensor
        args, kwargs = tree_map_only(Tensor, once, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def copy(self) -> "_Call":
        """One that can write to its arguments and buffers without touching the user's."""
        is_module = _module_of(self.function) is not None
        function = copy.deepcopy(self.function) if is_module else self.function
        return replace(self.with_new_arguments(), function=function)

    def in_float64(self) -> "_Call":
        wide = self.copy().with_new_arguments(measure.to_float64)
        if (module := _module_of(wide.function)) is not None:
            module.double()
        return wide

    def step(self, invoke: Callable[..., Any], cotangents: Any = None) -> measure.Step:
        leaves = [tensor for tensor in self.inputs() if tensor.requires_grad and self.backward]
        call = functools.partial(invoke, self.function, self.args, self.kwargs)
        return measure.Step(call, leaves, cotangents)


def _invoke(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return function(*args, **kwargs)


def _invoker(
    backend: str, mode: str | None, options: Mapping[str, Any] | None
) -> Callable[..., Any]:
    if backend == "eager":
        return _invoke
    # Dynamo caches on the code object. A new one is compiled anew, whatever was compiled before.
    fresh = types.FunctionType(_invoke.__code__.replace(), globals())
    if backend == "inductor":
        return torch.compile(fresh, backend=backend, dynamic=False, mode=mode)
    # torch.compile does not take both a mode and options.
    settings = {"cuda_graphs": MODES[mode or "default"], **(options or {})}
    return torch.compile(fresh, backend=backend, dynamic=False, options=settings)


def _waits_for_gpu(step: measure.Step) -> bool:
    mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return False


@contextlib.contextmanager
def _uncached_casts() -> Iterator[None]:
    """A weight in autocast's cache ties backward to the stream that cast it, so captures fail."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _find_device(call: _Call) -> torch.device:
    devices = {tensor.device for tensor in call.inputs()}
    if gpus := [device for device in devices if device.type == "cuda"]:
        return gpus[0]
    if devices != {torch.device("cpu")}:
        raise ValueError("torch_fuser.compare runs the call, so it needs CUDA or CPU tensors")
    return torch.device("cpu")


class _Reference:
    """The call in eager, in its own dtypes and in float64."""

    def __init__(self, call: _Call, device: torch.device) -> None:
        own = call.copy()
        step = own.step(_invoke)
        returned = step()
        self._written = [
            index
            for index, (old, new) in enumerate(zip(call.inputs(), own.inputs()))
            if measure.has_changed(old, new) and not any(new.is_set_to(r) for r in returned)
        ]
        results = self.with_writes(returned, own)
        self.results = [result.clone() for result in results]  # later steps may write to them
        self.cotangents = step.cotangents
        reads = call.inputs() * (2 if call.backward else 1)
        self.floor_bytes = measure.count_bytes([*reads, *results, *(self.cotangents or [])])
        with _OpCounter() as self.counts:
            step()
        is_random = measure.draws_random_numbers(step, device)
        wide = call.in_float64()
        wide_step = wide.step(_invoke, measure.to_float64(self.cotangents))
        with measure.StayInFloat64():
            self.exact = None if is_random else self.with_writes(wide_step(), wide)

    def with_writes(self, results: list[Tensor], call: _Call) -> list[Tensor]:
        """An argument or a buffer that the call changes is a result too."""
        inputs = call.inputs()
        return [*results, *(inputs[index].detach() for index in self._written)]


class _Trial:
    """One backend, with its own copy of the call. Making one runs the first call."""

    def __init__(
        self, call: _Call, invoke: Callable[..., Any], reference: _Reference, device: torch.device
    ) -> None:
        self._call, self._invoke, self._device = call.copy(), invoke, device
        self._step = self._call.step(invoke, reference.cotangents)
        before, start = stats().launches, time.perf_counter()
        results = self._step()
        measure.synchronize(device)
        seconds = None if invoke is _invoke else time.perf_counter() - start
        self.fused_launches = stats().launches - before
        self.figures = Measurement(compile_seconds=seconds)
        if reference.exact is not None:
            results = reference.with_writes(results, self._call)
            accuracy = measure.Accuracy.of(results, reference.results, reference.exact)
            self.note(error=accuracy.error, accurate=accuracy.share_of_allowed <= 1)

    def note(self, **figures: Any) -> None:
        self.figures = replace(self.figures, **figures)

    def take_times(self, floor_bytes: int, bandwidth: float, has_own_graphs: bool) -> None:
        calls = [self._call.with_new_arguments() for _ in range(measure.ROTATING_SETS - 1)]
        steps = [self._step, *(call.step(self._invoke) for call in calls)]
        self.note(wall_time=measure.wall_time(steps, self._device))
        self.note(peak_bytes=measure.peak_bytes(self._step))
        if has_own_graphs or _waits_for_gpu(self._step):  # neither can be captured
            sums = [sum(us for _, _, us in measure.kernel_times(step)) for step in steps]
            timing = Timing.of(sums)
        else:
            timing = measure.gpu_time(steps)
        self.note(gpu_time=timing)
        if timing.median > 0:
            rate = 1e6 * floor_bytes / timing.median
            self.note(bytes_per_second=rate, share_of_floor=rate / bandwidth)

    def count_launches(self) -> None:
        self.note(launches=round(sum(count for _, count, _ in measure.kernel_times(self._step))))


def _compare(
    call: _Call,
    backends: list[str],
    mode: str | None,
    options: Mapping[str, Any] | None,
    device: torch.device,
) -> Comparison:
    reference = _Reference(call, device)
    trials = {
        name: _Trial(call, _invoker(name, mode, options), reference, device) for name in backends
    }
    with torch.set_grad_enabled(call.backward):
        report = explain(call.function, *call.args, options=options, **call.kwargs)
    fused = trials["fuser"].fused_launches
    if device.type == "cpu" and report.kernels and not fused:
        raise ValueError(
            "torch_fuser.compare: no fused kernel ran. Pass CUDA tensors, or set "
            "TORCH_FUSER_EMULATE=1 to run CPU tensors in the emulator."
        )
    trials["eager"].note(
        launches=reference.counts.launches, bytes_moved=reference.counts.bytes_moved
    )
    moved = sum(kernel.bytes_moved for kernel in report.kernels)
    trials["fuser"].note(launches=fused + len(report.unfused), bytes_moved=moved)

    if device.type == "cuda":
        bandwidth = measure.copy_bandwidth()
        has_own_graphs = {
            "eager": False,
            "inductor": MODES[mode or "default"],
            "fuser": parse_options(mode, options).cuda_graphs,
        }
        for name, trial in trials.items():
            trial.take_times(reference.floor_bytes, bandwidth, has_own_graphs[name])
        for trial in trials.values():  # last, since the profiler slows what follows
            trial.count_launches()
    return Comparison(
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "emulator",
        backward=call.backward,
        floor_bytes=reference.floor_bytes,
        unfused=[item.op for item in report.unfused],
        backends={name: trial.figures for name, trial in trials.items()},
    )


def _take_mode(function: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """Removes `mode` from the keywords and returns it, if it is meant for torch.compile."""
    mode = kwargs.get("mode")
    if not isinstance(mode, str):
        return None
    try:
        signature = inspect.signature(
            function.forward if isinstance(function, torch.nn.Module) else function
        )
    except (TypeError, ValueError):  # a builtin, which may take anything
        return kwargs.pop("mode") if mode in MODES else None
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    is_theirs = "mode" in signature.parameters or (takes_any and mode not in MODES)
    return None if is_theirs else kwargs.pop("mode")


def compare(
    function: Callable[..., Any],
    /,
    *args: Any,
    inductor: bool = False,
    backward: bool | None = None,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Comparison:
    """Runs `function(*args, **kwargs)` under eager and the fuser, and under Inductor if asked.

    Backward is included if an argument or a parameter requires grad, unless `backward` says
    otherwise. `options` are the fuser's, as for torch.compile. It works on copies of the arguments
    and of a module, and leaves the random generators as they were.

    A keyword `mode` goes to torch.compile, for the fuser and Inductor, if it is one of its modes
    and the function has no parameter of that name.
    """
    check_traceable(function, "compare")
    mode = _take_mode(function, kwargs)
    parse_options(mode, options)
    call = _Call(function, args, kwargs, backward=False)
    needs_grad = any(tensor.requires_grad for tensor in call.inputs())
    if backward and not needs_grad:
        raise ValueError("torch_fuser.compare: backward=True, but no input requires grad")
    call = replace(
        call, backward=needs_grad and torch.is_grad_enabled() if backward is None else backward
    )
    device = _find_device(call)
    backends = ["eager", "inductor", "fuser"] if inductor else ["eager", "fuser"]
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.cuda.device(gpus[0] if gpus else -1), _uncached_casts():
        return _compare(call, backends, mode, options, device)
