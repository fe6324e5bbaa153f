"""Catches the calls of the table's ops that some code makes, and checks each as a program."""

import dataclasses

import torch
from helpers import DEVICE, assert_accurate, assert_same_layout, to_float64
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_fuser
from torch_fuser._library import native

TABLE = {name: family for name, family, _ in native.op_table()}
DTYPES = (
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)


@dataclasses.dataclass
class Call:
    op: torch._ops.OpOverload
    args: tuple
    kwargs: dict

    @property
    def name(self):
        return str(self.op)

    @property
    def tensors(self):
        return [leaf for leaf in tree_leaves((self.args, self.kwargs)) if torch.is_tensor(leaf)]

    @property
    def updated(self):
        """The running statistics of a norm that trains, which its schema does not call written."""
        names = ("aten.batch_norm.", "aten.native_batch_norm.", "aten.instance_norm.")
        trains = self.name.startswith(names) and self.args[5]
        return [tensor for tensor in self.args[3:5] if tensor is not None] if trains else []

    def with_copied_statistics(self):
        copies = {id(tensor): tensor.clone() for tensor in self.updated}
        return Call(self.op, tuple(copies.get(id(arg), arg) for arg in self.args), self.kwargs)

    def __str__(self):
        def describe(tensor):
            return f"{tensor.dtype}{list(tensor.shape)}/{list(tensor.stride())}"

        return f"{self.name}{tree_map_only(torch.Tensor, describe, (self.args, self.kwargs))}"

    def eager(self):
        """Its results, and then what it updated."""
        call = self.with_copied_statistics()
        return as_list(call.op(*call.args, **call.kwargs)) + call.updated

    def in_float64(self):
        args, kwargs = tree_map_only(
            torch.dtype,
            lambda dtype: torch.float64 if dtype.is_floating_point else dtype,
            to_float64((self.args, self.kwargs)),
        )
        return Call(self.op, args, kwargs).eager()

    def run(self, wanted, dynamic=False):
        """Like `eager`, as a program."""
        program, call = self.program(wanted, dynamic), self.with_copied_statistics()
        if not call.updated:
            return torch.ops.fuser.run(program, call.tensors, [])
        others = [t for t in call.tensors if not any(t is other for other in call.updated)]
        return torch.ops.fuser.run_(program, call.updated, others, []) + call.updated

    def program(self, wanted, dynamic=False):
        """The call as a program that returns the results whose flag in `wanted` is set."""
        written = [id(tensor) for tensor in self.updated]
        lines = ["fuser 1", *(f"%w{i} = written tensor" for i in range(len(written)))]

        def text(value):
            if id(value) in written:
                return f"%w{written.index(id(value))}"
            if torch.is_tensor(value):
                marks = f" dynamic({', '.join(map(str, range(value.dim())))})" if dynamic else ""
                lines.append(f"%{len(lines)} = tensor{marks}")
                return f"%{len(lines) - 1}"
            if isinstance(value, (list, tuple)):
                return f"[{', '.join(map(text, value))}]"
            plain = str(value).removeprefix("torch.")
            quoted = (str, torch.device, torch.layout, torch.memory_format)
            return f'"{plain}"' if isinstance(value, quoted) else plain

        operands = [*map(text, self.args), *(f"{k}={text(v)}" for k, v in self.kwargs.items())]
        results = [f"%r{i}" if flag else "_" for i, flag in enumerate(wanted)]
        lines.append(f"{', '.join(results)} = {self.name}({', '.join(operands)})")
        return "\n".join(lines + [f"return {result}" for result in results if result != "_"])


def as_list(results):
    return list(results) if isinstance(results, (list, tuple)) else [results]


class Recorder(TorchDispatchMode):
    """Under inference_mode it sees composite ops whole, and otherwise their parts."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = Call(func, args, kwargs or {})
        if TABLE.get(call.name, "scalar") != "scalar" and is_plain(call):
            self.calls.append(call)
        return func(*call.args, **call.kwargs)


def is_plain(call):
    """Whether it has only dtypes that kernels have, and stays on the device under test."""
    leaves = tree_leaves((call.args, call.kwargs))
    devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
    devices += [tensor.device for tensor in call.tensors if tensor.dim() or not tensor.is_cpu]
    if {device.type for device in devices or [torch.device("cpu")]} != {DEVICE}:
        return False

    def is_foreign(leaf):
        if torch.is_tensor(leaf):
            return leaf.dtype not in DTYPES or leaf.layout != torch.strided or leaf.is_neg()
        return isinstance(leaf, complex) or (isinstance(leaf, torch.dtype) and leaf not in DTYPES)

    return not any(map(is_foreign, leaves))


def assert_matches(call, found, expected, positions):
    """PyTorch's own tolerances, or else the project's rule, which needs the exact result."""
    try:
        torch.testing.assert_close(found, expected, equal_nan=True)
    except AssertionError:
        exact = call.in_float64()
        assert_accurate(found, expected, [exact[position] for position in positions])


def check(call, results=None, dynamic=False):
    """Checks the call's first `results` results, or all. False if it was left to PyTorch."""
    outputs = call.eager()
    returned = len(outputs) - len(call.updated)
    wanted = [output is not None for output in outputs[:returned]]
    if results is not None:
        wanted[results:] = [False] * len(wanted[results:])
    positions = [position for position, flag in enumerate(wanted) if flag]
    positions += range(returned, len(outputs))
    expected = [outputs[position] for position in positions]
    # A program's results are dense, even where eager's are views or keep an operand's gaps.
    expected = [tensor.clone() for tensor in expected]

    launches = torch_fuser.stats().launches
    found = call.run(wanted, dynamic)
    assert_same_layout(found, expected)
    if "empty" not in call.name:
        assert_matches(call, found, expected, positions)
    return torch_fuser.stats().launches > launches or not any(t.numel() for t in expected)
