"""@torch_fuser.op: a Python function as a PyTorch operator that runs fused."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from torch_fuser._fx.patches.inlining import is_inlining
from torch_fuser._library import native
from torch_fuser._options import Options

F = TypeVar("F", bound=Callable[..., Any])
_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
_defined: dict[str, "_Op"] = {}


class _RandomOpFinder(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= torch.Tag.nondeterministic_seeded in op.tags
        return op(*args, **(kwargs or {}))


def _fresh(results: Sequence[Any], args: Sequence[Any]) -> list[Tensor]:
    """An operator's results share memory with nothing."""
    taken = [arg for arg in args if isinstance(arg, Tensor)]
    fresh = []
    for result in results:
        is_shared = any(_is_alias(result, other) for other in taken)
        fresh.append(result.clone() if is_shared else result)
        taken.append(result)
    return fresh


@functools.cache
def _dtype_of(number: int) -> torch.dtype:
    with _disable_current_modes():
        empty: Tensor = torch.ops.aten.empty([0], dtype=number, device="meta")
    return empty.dtype


class _Op:
    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        self.name, self._function, self._options = function.__name__, function, options
        signature = torch.library.infer_schema(function, mutates_args=())
        schema = torch._C.parse_schema(self.name + signature)
        self._parameters = schema.arguments
        types = [str(parameter.type) for parameter in schema.arguments]
        if "Tensor" not in types or any("List" in name and "Tensor" in name for name in types):
            raise TypeError(f"@torch_fuser.op: {self.name} must take tensors, and no list of them")
        if not schema.returns or any(str(result.type) != "Tensor" for result in schema.returns):
            raise TypeError(f"@torch_fuser.op: {self.name} must return a Tensor or a tuple of them")
        if any(parameter.kwarg_only for parameter in schema.arguments):
            raise TypeError(f"@torch_fuser.op: {self.name} must have no keyword-only parameter")
        self._result_count = len(schema.returns)
        self._tensor_positions = [index for index, name in enumerate(types) if "Tensor" in name]
        self._signature = signature
        self._specializations: dict[tuple[Any, bool], Any] = {}

    def register(self) -> None:
        self._library = torch.library.Library("fuser", "FRAGMENT")
        self._kernels: list[Any] = []
        self._define(self.name, self._signature, self._call, self._fake, self._differentiate)
        grads = "".join(f"Tensor _grad{index}, " for index in range(self._result_count))
        parameters = self._signature[1 : self._signature.rindex(") -> ")]
        results = ", ".join(["Tensor"] * len(self._tensor_positions))
        signature = f"({grads}bool[] _wanted, {parameters}) -> ({results})"
        self._define(f"_{self.name}_backward", signature, self._gradients, self._fake_gradients)

    def unregister(self) -> None:
        self._kernels.clear()
        self._library._destroy()

    def autocast(self, names: Sequence[str]) -> None:
        """Has autocast treat those arguments as it does a matmul's."""
        positions = [i for i, each in enumerate(self._parameters) if each.name in names]

        def call(device: str, *args: Any) -> Any:
            given = list(args)
            for i in positions:
                x = args[i] if i < len(args) else None
                if x is not None and x.is_floating_point() and x.dtype != torch.float64:
                    given[i] = x.to(torch.get_autocast_dtype(device))
            with torch._C._DisableAutocast():
                return getattr(torch.ops.fuser, self.name).default(*given)

        for device in ("cpu", "cuda") if positions else ():
            key = f"Autocast{device.upper()}"
            self._library.impl(self.name, functools.partial(call, device), key)

    def _define(self, name: str, signature: str, run: Any, fake: Any, autograd: Any = None) -> None:
        self._library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.register_fake(f"fuser::{name}", fake, lib=self._library)
        find = functools.partial(self._find, run, False)
        self._kernels.append(native.OpKernels(name, find, autograd))

    @torch._disable_dynamo
    def _find(self, function: Any, training: bool, *args: Any) -> Any:
        if (function, training) not in self._specializations:
            from torch_fuser._op import specialize

            compiler = specialize.compile_training if training else specialize.compile_inference
            self._specializations[function, training] = specialize.Specializations(
                function, compiler, self._options
            )
        return self._specializations[function, training].find(*args)

    def _call(self, *args: Any) -> list[Tensor]:
        from torch_fuser._op.checks import checked_call

        # The dispatcher holds a dtype as a number.
        given = [
            _dtype_of(arg) if type(arg) is int and "ScalarType" in str(parameter.real_type) else arg
            for arg, parameter in zip(args, self._parameters)
        ]
        with torch._C._DisableAutocast():
            results = checked_call(self._function, given, self._result_count)
        return _fresh(results, args)

    def _fake(self, *args: Any) -> Any:
        results = self._call(*args)
        return tuple(results) if self._result_count > 1 else results[0]

    @torch._disable_dynamo
    def _differentiate(self, args: list[Any]) -> Sequence[Tensor]:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        is_transformed = torch._C._are_functorch_transforms_active()
        if is_inlining() or is_transformed or torch.autograd.forward_ad._current_level >= 0:
            return self._call(*args)
        if all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors):
            if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
                results: list[Tensor] = self._find(self._call, True, *args)(*tensors)
                return results
        elif self._is_random(args):
            return self._call(*args)  # computing it again for backward would draw other numbers
        return _Opaque.apply(self, *args)

    def _is_random(self, args: Sequence[Any]) -> bool:
        from torch._subclasses.fake_tensor import FakeTensorMode

        from torch_fuser._fx.graph.nodes import hint

        def stand_in(arg: Any) -> Any:
            if isinstance(arg, Tensor):
                sizes, strides = [*map(hint, arg.shape)], [*map(hint, arg.stride())]
                return torch.empty_strided(sizes, strides, dtype=arg.dtype, device=arg.device)
            return [*map(hint, arg)] if isinstance(arg, list) else hint(arg)

        with _disable_current_modes(), FakeTensorMode(allow_non_fake_inputs=True):
            stand_ins = [stand_in(arg) for arg in args]
            with _RandomOpFinder() as finder:
                self._call(*stand_ins)
        return bool(finder.found)

    def _fake_gradients(self, *operands: Any) -> Any:
        wanted, *args = operands[self._result_count :]
        args += [parameter.default_value for parameter in self._parameters[len(args) :]]
        results = tuple(
            torch.empty_like(args[index]) if wanted[index] else operands[0].new_empty(0)
            for index in self._tensor_positions
        )
        return results if len(results) > 1 else results[0]

    def _gradients(self, *operands: Any) -> list[Tensor]:
        """Backward from the arguments alone, for when another compiler's graph calls the op."""
        grads, (wanted, *args) = operands[: self._result_count], operands[self._result_count :]
        leaves = {i: args[i].detach().requires_grad_() for i in self._tensor_positions if wanted[i]}
        with torch.enable_grad():
            results = self._call(*(leaves.get(index, arg) for index, arg in enumerate(args)))
        found = {}
        if pairs := [pair for pair in zip(results, grads) if pair[0].requires_grad]:
            roots, cotangents = zip(*pairs)
            inputs = list(leaves.values())
            found = dict(
                zip(leaves, torch.autograd.grad(roots, inputs, cotangents, allow_unused=True))
            )

        def gradient(index: int) -> Tensor:
            if index not in leaves:
                return torch.zeros(0, dtype=grads[0].dtype, device=grads[0].device)
            if found.get(index) is None:
                return torch.zeros_like(args[index])
            return torch.empty_like(args[index]).copy_(found[index])

        return [gradient(index) for index in self._tensor_positions]


class _Opaque(torch.autograd.Function):
    """What another compiler traces: one call for forward, and one for backward."""

    @staticmethod
    def forward(ctx: Any, op: _Op, *args: Any) -> Any:
        ctx.op, ctx.args = op, [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.save_for_backward(*(args[index] for index in op._tensor_positions))
        with torch._C._AutoDispatchBelowAutograd():
            results = getattr(torch.ops.fuser, op.name).default(*args)
        return tuple(results) if op._result_count > 1 else (results,)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        positions, wanted = ctx.op._tensor_positions, ctx.needs_input_grad[1:]
        saved = dict(zip(positions, ctx.saved_tensors))
        args = [saved.get(index, arg) for index, arg in enumerate(ctx.args)]
        results = getattr(torch.ops.fuser, f"_{ctx.op.name}_backward")(*grads, wanted, *args)
        found = dict(zip(positions, results if len(positions) > 1 else [results]))
        return None, *(
            found[index] if is_wanted else None for index, is_wanted in enumerate(wanted)
        )


def op(function: F) -> F:
    """Registers a function of tensors as `torch.ops.fuser.<its name>`, and returns that operator.

    The function needs type annotations, from which the schema is made, and must not write to its
    arguments. It is traced and fused, forward and backward, for the dtypes and shapes of each call.
    """
    if not callable(function) or not hasattr(function, "__name__"):
        raise TypeError(f"@torch_fuser.op takes a function, not {type(function).__name__}")
    return define(function, Options())


def define(function: F, options: Options, autocast: Sequence[str] = ()) -> F:
    """`op`, with the choices that only the ready ops have."""
    new = _Op(function, options)
    if new.name in _defined:
        if _defined[new.name]._function.__module__ == "torch_fuser.ops":
            warnings.warn(f"this replaces the ready op torch.ops.fuser.{new.name}", stacklevel=2)
        _defined.pop(new.name).unregister()
    elif hasattr(torch.ops.fuser, new.name):
        raise ValueError(f"@torch_fuser.op: the name torch.ops.fuser.{new.name} is taken")
    new.register()
    new.autocast(autocast)
    _defined[new.name] = new
    registered = getattr(torch.ops.fuser, new.name)
    registered.__doc__ = function.__doc__
    return cast(F, registered)
