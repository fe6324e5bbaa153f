"""Calls a module with a program's habits, and notes everything that a user could see."""

import contextlib
import functools

import torch
import torch._functorch.config
from torch._prims_common import clone_preserve_strides
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from program_fuzzing.program import INPUTS

_SHAPES = {"weight": (16, 16), "bias": (16,), "scores": (2, 4, 4)}


class RefusedError(Exception):
    """Autograd noticed that a saved tensor was written."""


def _layout(tensor):
    return [step for step, size in zip(tensor.stride(), tensor.shape) if size > 1]


def _contiguous_copy(tensor):
    return tensor.clone(memory_format=torch.contiguous_format)


def _transposed_copy(tensor):
    axes = list(reversed(range(tensor.dim())))
    return _contiguous_copy(tensor.permute(axes)).permute(axes)


SAVED_TENSOR_HOOKS = {
    "contiguous saved tensors": _contiguous_copy,
    "transposed saved tensors": _transposed_copy,
    "copied saved tensors": clone_preserve_strides,
}


class Caller:
    """`seen` maps a label to a tensor's copy or to a fact. `exact` runs in float64."""

    def __init__(self, habits, device, exact=False):
        self.habits, self.device, self.exact = habits, device, exact
        self.dtype = torch.bfloat16 if "bfloat16" in habits else torch.float32
        self.seen, self.masks, self.step = {}, [], 0
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, *shape, dtype=None):
        """Exact in bfloat16, so that the float64 run gets the same values."""
        values = torch.randn(shape, generator=self._generator, dtype=torch.float32).bfloat16()
        return values.to(self.device, dtype or (torch.float64 if self.exact else self.dtype))

    def _state(self):
        state = {name: torch.nn.Parameter(self._random(*s) / 4) for name, s in _SHAPES.items()}
        state |= {name: self._random(4, 16) for name in ("table", "state", "previous")}
        state |= {"mean": self._random(16), "variance": self._random(16).abs()}
        return state | {"calls": self._random()}

    def _inputs(self, state):
        batch = 2 + self.step * ("growing batch" in self.habits)
        x, z = self._random(batch, 4, 16), self._random(batch, 4, 16)
        # If a leaf is a view, eager loses the gradient of its own views once it is edited.
        x = _transposed_copy(x).detach() if "transposed input" in self.habits else x
        z = x if "one tensor twice" in self.habits else z
        inputs = state | {"x": x.requires_grad_(), "z": z.requires_grad_()}
        for name, count in (("codes", 4), ("target", 16)):
            drawn = torch.randint(count, (batch, 4), generator=self._generator)
            inputs[name] = drawn.to(self.device)
        if "aliased inputs" in self.habits or ("inputs aliased later" in self.habits and self.step):
            inputs["previous"] = inputs["state"].detach()
        return {name: inputs[name] for name in INPUTS.split(", ")}

    def _note(self, label, value):
        is_tensor = isinstance(value, torch.Tensor)
        self.seen[f"step {self.step}: {label}"] = value.detach().clone() if is_tensor else value

    def _forward_modes(self):
        modes = {
            "autocast": functools.partial(torch.autocast, self.device, torch.bfloat16),
            "no_grad": torch.no_grad,
            "inference_mode": torch.inference_mode,
            "forward mode": forward_ad.dual_level,
        }
        for habit, pack in SAVED_TENSOR_HOOKS.items():
            hooks = torch.autograd.graph.saved_tensors_hooks
            modes[habit] = functools.partial(hooks, lambda t, f=pack: f(t.detach()), lambda t: t)
        stack = contextlib.ExitStack()
        for habit, mode in modes.items():
            if habit in self.habits:
                stack.enter_context(mode())
        return stack

    def _forward(self, module, inputs):
        masks = {}

        def call(x, z):  # as with a model's own state, a checkpoint is not given the other inputs
            self.seen["forward calls"] = self.seen.get("forward calls", 0) + 1
            results, drawn = module(*(inputs | {"x": x, "z": z}).values())
            masks.update({} if masks else drawn)
            return tuple(results)

        if "checkpoint" in self.habits or "reentrant checkpoint" in self.habits:
            # A compiled graph cannot stop early, which the guide says and a warning names.
            settings = {"use_reentrant": "checkpoint" not in self.habits, "early_stop": False}
            call = functools.partial(checkpoint, call, **settings)
        with self._forward_modes():
            if "forward mode" in self.habits:
                direction = self._random(*inputs["x"].shape)
                inputs = inputs | {"x": forward_ad.make_dual(inputs["x"], direction)}
            results = call(inputs["x"], inputs["z"])
            for index, result in enumerate(results if "forward mode" in self.habits else ()):
                self._note(f"tangent {index}", forward_ad.unpack_dual(result).tangent)
        self.masks.append(masks)
        return results

    def _note_results(self, results, inputs):
        tensors = inputs | {f"result {index}": result for index, result in enumerate(results)}
        for name, tensor in tensors.items():
            self._note(name, tensor)
            self._note(f"strides of {name}", _layout(tensor))
            aliases = [other for other, it in tensors.items() if torch._C._is_alias_of(tensor, it)]
            self._note(f"aliases of {name}", aliases)

    def _edit(self, results, inputs):
        """What happens to tensors between forward and backward."""
        edited = []
        if "edit results" in self.habits:
            edited += [result.detach() for result in results if 0 not in result.stride()]
            edited = [
                t for t in edited if not any(torch._C._is_alias_of(t, i) for i in inputs.values())
            ]
        if "edit inputs" in self.habits:
            edited += [inputs[name].detach() for name in ("x", "weight", "bias", "table")]
        if "edit state through data" in self.habits:
            edited += [inputs[name].data for name in ("bias", "table")]
        before = [tensor.clone() for tensor in edited]
        for tensor in edited:
            tensor.sub_(3)
        return list(zip(edited, before))

    def _cotangent(self, root, *batch):
        if "expanded gradients" in self.habits and not batch:
            return self._random(dtype=root.dtype).expand(root.shape)
        return self._random(*batch, *root.shape, dtype=root.dtype)

    def _backward(self, roots, leaves, compile):
        if "batched gradients" in self.habits:
            cotangents = [self._cotangent(root, 2) for root in roots]
            settings = {"is_grads_batched": True, "allow_unused": True}
            return torch.autograd.grad(roots, leaves, cotangents, **settings)
        mode = contextlib.nullcontext
        if "compiled autograd" in self.habits and compile:
            mode = functools.partial(torch._dynamo.compiled_autograd._enable, compile)
        for keeps in [True] * ("retain_graph" in self.habits and self.step > 0) + [False]:
            cotangents = [self._cotangent(root) for root in roots]
            with mode():
                torch.autograd.backward(roots, cotangents, retain_graph=keeps)
        return [leaf.grad for leaf in leaves]

    def _take_step(self, module, state, compile):
        inputs = self._inputs(state)
        results = self._forward(module, inputs)
        self._note_results(results, inputs)
        roots = [result for result in results if result.requires_grad and not result.is_leaf]
        if not roots or not self.habits.isdisjoint({"no_grad", "inference_mode"}):
            return
        leaves = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad}
        roots = roots[-1:] if "unused results" in self.habits else roots
        if "hooks" in self.habits:
            roots[0].register_hook(lambda grad: None if grad is None else grad * 2)
        edits = self._edit(results, inputs)
        try:
            gradients = self._backward(roots, list(leaves.values()), compile)
        except RuntimeError as error:
            if "modified by an inplace" in str(error) or "modified inplace" in str(error):
                raise RefusedError(str(error)) from error
            raise
        for tensor, before in reversed(edits):
            tensor.copy_(before)
        # A compiled backward gives zeros where eager's gives None.
        for (name, leaf), gradient in zip(leaves.items(), gradients):
            batch = [2] * ("batched gradients" in self.habits)
            zeros = leaf.new_zeros(*batch, *leaf.shape)
            self._note(f"gradient of {name}", zeros if gradient is None else gradient)
        self._note("calls after backward", inputs["calls"])
        inputs["calls"].zero_()

    def run(self, module, compile=None):
        later = {"several steps", "growing batch", "inputs aliased later", "retain_graph"}
        state, dtype = self._state(), torch.get_default_dtype()
        budget = 0.0 if "no memory budget" in self.habits else 1.0
        if "default bfloat16" in self.habits:
            torch.set_default_dtype(torch.bfloat16)
        try:
            with torch._functorch.config.patch(activation_memory_budget=budget):
                for self.step in range(1 if later.isdisjoint(self.habits) else 2):  # noqa: B020
                    self._take_step(module, state, compile)
        finally:
            torch.set_default_dtype(dtype)
        return self.seen
