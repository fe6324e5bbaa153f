"""A random program with the calls to make, as data that can be printed, evaluated and shrunk."""

import functools
import inspect
import math
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(frozen=True)
class Ref:
    number: int


def make_tensor(sizes, strides, offset, dtype, special, seed):
    """Small multiples of a half, so that most arithmetic on them is exact."""
    span = offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(sizes, strides))
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(-4, 5, (span,), generator=generator)
    if dtype.is_floating_point:
        values = values / 2
    if dtype.is_floating_point and special:
        places = torch.randint(span, (1 + span // 200,), generator=generator)
        kinds = torch.randint(4, places.shape, generator=generator)
        values[places] = torch.tensor([math.nan, math.inf, -math.inf, -0.0])[kinds]
    elif special and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        ends = torch.tensor([limits.min, limits.min + 1, limits.max // 2 + 1, limits.max])
        places = torch.randint(span, (1 + span // 8,), generator=generator)
        values[places] = ends[places % 4]
    return (values > 0 if dtype == torch.bool else values.to(dtype)).as_strided(
        sizes, strides, offset
    )


@dataclass(frozen=True)
class Input:
    dims: tuple  # numbers, or names of sizes
    dtype: torch.dtype
    order: tuple | None = None  # the axes from the innermost in memory
    gap: tuple = (None, 0)  # an axis, and how much longer than dense its stride is
    expanded: int | None = None
    offset: int = 0
    special: bool = False
    dynamic: bool = False

    def recipe(self, sizes, seed):
        shape = [sizes.get(dim, dim) for dim in self.dims]
        strides, step = [0] * len(shape), 1
        for axis in self.order or reversed(range(len(shape))):
            if axis != self.expanded:
                strides[axis] = step + (self.gap[1] if axis == self.gap[0] else 0)
                step = strides[axis] * max(shape[axis], 1)
        return shape, strides, self.offset, self.dtype, self.special, seed


@dataclass(frozen=True)
class Scalar:
    value: int | float


@dataclass(frozen=True)
class Call:
    op: str  # "add.Tensor"
    args: tuple
    kwargs: dict = field(default_factory=dict)
    result: tuple = (0, 1)  # which of how many
    keeps_exact: bool = True  # it computes without rounding where the result can be held
    needs_exact: bool = False  # a rounding of an operand could change the result a lot
    keeps_dtypes: bool = False  # in float64 it would mean something else

    def operands(self):
        return [
            leaf.number for leaf in tree_leaves((self.args, self.kwargs), _is_ref) if _is_ref(leaf)
        ]

    def evaluate(self, values, convert=lambda dtype: dtype):
        args, kwargs = tree_map_only(Ref, lambda ref: values[ref.number], (self.args, self.kwargs))
        args, kwargs = tree_map_only(torch.dtype, convert, (args, kwargs))
        result = functools.reduce(getattr, self.op.split("."), torch.ops.aten)(*args, **kwargs)
        return result[self.result[0]] if isinstance(result, tuple | list) else result


def _is_ref(value):
    return isinstance(value, Ref)


def _show(value):
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_show, value))}]"
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.memory_format):
        value = str(value).removeprefix("torch.")
    return f"%{value.number}" if _is_ref(value) else repr(value).replace("'", '"')


@dataclass(frozen=True)
class Case:
    nodes: dict  # by number, each after its operands
    outputs: tuple
    write: tuple | None  # a written input, the view of it that is written, and the source
    calls: tuple  # for each, the sizes by name
    device: str  # what the emulator plans for
    most_elements: int  # of any value

    @functools.cached_property
    def live(self):
        needed = {*self.outputs, *(self.write or ())}
        for number, node in reversed(self.nodes.items()):
            if number in needed and isinstance(node, Call):
                needed.update(node.operands())
        return {number: node for number, node in self.nodes.items() if number in needed}

    def parameters(self):
        """The numbers of the written tensors, of the other tensors and of the scalars."""
        written = [self.write[0]] if self.write else []
        inputs = [
            n for n, node in self.live.items() if isinstance(node, Input) and n not in written
        ]
        return written, inputs, [n for n, node in self.live.items() if isinstance(node, Scalar)]

    def text(self):
        written, tensors, scalars = self.parameters()
        lines = ["fuser 1"]
        for number in (*written, *tensors):
            node = self.nodes[number]
            axes = ", ".join(
                str(axis) for axis, dim in enumerate(node.dims) if isinstance(dim, str)
            )
            dynamic = f" dynamic({axes})" if node.dynamic and axes else ""
            lines.append(f"%{number} = {'written ' * (number in written)}tensor{dynamic}")
        for number in scalars:
            is_float = isinstance(self.nodes[number].value, float)
            lines.append(f"%{number} = {'float' if is_float else 'int dynamic'}")
        for number, node in self.live.items():
            if isinstance(node, Call):
                names = [
                    f"%{number}" if i == node.result[0] else "_" for i in range(node.result[1])
                ]
                keywords = [f"{name}={_show(value)}" for name, value in node.kwargs.items()]
                operands = ", ".join([*map(_show, node.args), *keywords])
                lines.append(f"{', '.join(names)} = aten.{node.op}({operands})")
        if self.write:
            lines.append(f"write %{self.write[1]} = %{self.write[2]}")
        return "\n".join([*lines, *(f"return %{number}" for number in self.outputs)]) + "\n"

    def script(self, with_imports=True):
        """Python that makes the calls, and needs nothing of the fuzzer."""
        lines = []
        if with_imports:
            lines += ["import math", "import torch", "import torch_fuser", ""]
            lines += map(inspect.getsource, (make_tensor, move, compare_results))
        lines.append(f"torch_fuser._library.native.set_emulated_device({self.device!r})")
        lines.append(f'program = """\n{self.text()}"""')
        for sizes in self.calls:
            written, tensors, scalars = self.parameters()
            recipes = [
                [self.nodes[n].recipe(sizes, n) for n in group] for group in (written, tensors)
            ]
            numbers = [self.nodes[number].value for number in scalars]
            lines.append(f"compare_results(program, {recipes[0]}, {recipes[1]}, {numbers})")
        return "\n".join(lines) + "\n"


def compare_results(program, written, tensors, scalars):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    results = []
    for run in (torch.ops.fuser.run_, torch.ops.fuser._interpret):
        groups = [[move(make_tensor(*recipe), device) for recipe in g] for g in (written, tensors)]
        results.append([*run(program, *groups, scalars), *groups[0]])
    torch.testing.assert_close(*results, equal_nan=True)


def move(tensor, device):
    """A copy with the same strides and offset."""
    storage = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
