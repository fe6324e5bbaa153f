"""Draws a case from a seed. A rule adds a few ops, and is undone if eager refuses them."""

import math
import random

import torch

from fuzzing.case import Call, Case, Input, Ref, Scalar
from fuzzing.reference import NoReference, Reference
from torch_fuser._fx.graph.nodes import is_float8

FLOATS = [torch.float32] * 4 + [torch.bfloat16] * 3 + [torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]
SMALL_SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16]
LARGE_SIZES = [24, 32, 33, 40, 64, 67, 96, 128, 130, 256, 300, 512, 1000, 1024, 2048, 4099, 8192]
NAMES = "abcd"
EAGER_ERRORS = (RuntimeError, IndexError, ValueError, TypeError)
# The ops whose result is a view that can be written through, whatever the strides.
WRITABLE_VIEWS = ("slice.Tensor", "permute.default", "select.int", "unsqueeze.default")

_RULES = []


def rule(weight):
    def add(function):
        _RULES.extend([function] * weight)
        return function

    return add


class Builder:
    def __init__(self, seed, elements):
        self.random, self.elements = random.Random(seed), elements
        self.choice = self.random.choice
        self.nodes, self.reference = {}, Reference(3 * elements)
        self.names = self.random.sample(NAMES, self.choice([1, 2, 2, 2, 3, 3, 4]))
        self.sizes = self.draw_sizes({})
        self.dtype = self.choice(FLOATS if self.chance(0.85) else INTEGERS)
        self.dynamic, self.special = self.chance(0.15), self.chance(0.15)

    def chance(self, probability):
        return self.random.random() < probability

    def draw_sizes(self, earlier):
        while True:
            sizes = {}
            for name in self.names:
                size = self.choice(LARGE_SIZES if self.chance(0.4) else SMALL_SIZES)
                size *= self.choice([1, 8, 64]) if self.elements > 1 << 16 else 1
                size = 0 if self.chance(0.015) else size
                sizes[name] = earlier[name] if earlier and self.chance(0.5) else size
            if math.prod(max(size, 1) for size in sizes.values()) <= self.elements:
                return sizes

    def value(self, ref):
        return self.reference.values[ref.number].eager

    def add(self, node):
        number = len(self.nodes)
        self.reference.add(number, node, self.sizes)
        self.nodes[number] = node
        return Ref(number)

    def call(self, op, *args, result=(0, 1), rounds=False, jumps=False, **kwargs):
        op = op if "." in op else f"{op}.default"
        return self.add(Call(op, args, kwargs, result, not rounds, jumps))

    def input(self, dims, dtype=None):
        rank = len(dims)
        dtype = dtype or (self.dtype if self.chance(0.8) else self.choice(FLOATS + INTEGERS))
        odd = rank > 0 and self.chance(0.4)
        return self.add(
            Input(
                tuple(dims),
                dtype,
                order=tuple(self.random.sample(range(rank), rank))
                if odd and self.chance(0.6)
                else None,
                gap=(self.random.randrange(rank), self.choice([1, 2, 8]))
                if odd and self.chance(0.4)
                else (None, 0),
                expanded=self.random.randrange(rank) if odd and self.chance(0.15) else None,
                offset=self.choice([1, 2, 3, 4, 8]) if self.chance(0.15) else 0,
                special=self.special and self.chance(0.5),
                dynamic=self.dynamic,
            )
        )

    def dims_of(self, shape):
        """Sizes go by name where they can, so that the program holds for other sizes too."""
        names = {size: name for name, size in self.sizes.items()}
        return [names.get(size, size) for size in shape]

    def tensors(self):
        return [Ref(n) for n in self.nodes if isinstance(self.value(Ref(n)), torch.Tensor)]

    def operands(self):
        """The tensors that any rule may take."""
        return [ref for ref in self.tensors() if not is_float8(self.value(ref).dtype)]

    def pick(self):
        tensors = self.operands()
        return tensors[-1] if self.chance(0.6) else self.choice(tensors)

    def partner(self, x, dtype=None):
        """A tensor that broadcasts with x."""
        shape = self.value(x).shape

        def suits(ref):
            other = self.value(ref)
            pairs = zip(reversed(shape), reversed(other.shape))
            return (
                ref != x
                and dtype in (None, other.dtype)
                and all(a == b or 1 in (a, b) for a, b in pairs)
            )

        if (known := [*filter(suits, self.operands())]) and self.chance(0.6):
            return self.choice(known)
        dims = [1 if self.chance(0.25) else dim for dim in self.dims_of(shape)]
        return self.input(
            dims[self.random.randint(0, len(dims)) if self.chance(0.3) else 0 :], dtype
        )

    def axis(self, x, extra=0):
        rank = max(self.value(x).dim() + extra, 1)
        return -1 if self.chance(0.3) else self.random.randrange(rank)

    def axes(self, x):
        rank = self.value(x).dim()
        return (
            [self.axis(x)]
            if self.chance(0.6)
            else self.random.sample(range(rank), self.random.randint(1, rank))
        )

    def size(self, x, axis):
        return self.call("sym_size.int", x, axis)

    def integer(self, low, high):
        value = self.random.randint(low, high)
        return self.add(Scalar(value)) if self.chance(0.1) else value

    def number(self):
        value = self.choice([0, 1, 2, -1, 3, 0.5, -1.5, 2.0])
        return self.add(Scalar(value)) if self.chance(0.2) else value


@rule(4)
def unary(b, x):
    if b.chance(0.4):
        b.call(b.choice(["neg", "abs", "relu", "clone", "bitwise_not"]), x)
    elif b.chance(0.2):
        b.call(b.choice(["floor", "round", "sign", "isnan", "logical_not"]), x, jumps=True)
    else:
        b.call(
            b.choice(["exp", "tanh", "sigmoid", "sin", "silu", "gelu", "erf", "rsqrt", "log"]),
            x,
            rounds=True,
        )


@rule(8)
def binary(b, x):
    if b.chance(0.2):
        b.call(b.choice(["add.Scalar", "mul.Scalar", "rsub.Scalar", "clamp_min"]), x, b.number())
        return
    pair = b.random.sample([x, b.partner(x)], 2)
    if b.chance(0.1):
        b.call("div.Tensor", *pair, rounds=True)
    elif b.chance(0.1):
        b.call(
            b.choice(["lt.Tensor", "eq.Tensor", "bitwise_xor.Tensor", "logical_and"]),
            *pair,
            jumps=True,
        )
    else:
        b.call(
            b.choice(["add.Tensor", "sub.Tensor", "mul.Tensor"] * 2 + ["maximum", "minimum"]), *pair
        )


@rule(2)
def where(b, x):
    condition = b.call("gt.Scalar", b.partner(x), 0, jumps=True)
    if b.chance(0.3):
        b.call("masked_fill.Scalar", x, condition, b.choice([0, -math.inf]))
    else:
        b.call("where.self", condition, x, b.partner(x))


@rule(2)
def cast(b, x):
    dtype = b.choice(FLOATS + INTEGERS)
    b.call("_to_copy", x, dtype=dtype, jumps=not dtype.is_floating_point)


@rule(6)
def reduce(b, x):
    keep, is_float = b.chance(0.6), b.value(x).is_floating_point()
    match b.choice(
        ["sum"] * 4 + ["mean", "mean", "extreme", "extreme", "variance", "position", "other"]
    ):
        case "sum":
            y = b.call("sum.dim_IntList", x, b.axes(x), keep)
        case "mean":
            y = b.call(
                b.choice(["mean.dim", "mean.dim", "logsumexp"]), x, b.axes(x), keep, rounds=True
            )
        case "extreme":
            y = b.call(b.choice(["amax", "amin"]), x, b.axes(x), keep)
        case "variance":
            y = b.call(
                "var.correction",
                x,
                b.axes(x),
                correction=b.choice([0, 0.5]),
                keepdim=keep,
                rounds=True,
            )
        case "position":
            y = b.call(
                b.choice(["max.dim", "min.dim"]),
                x,
                b.axis(x),
                keep,
                result=(b.choice([0, 1]), 2),
                jumps=True,
            )
        case _:
            y = b.call(
                b.choice(["any.dim", "all.dim"] + ["prod.dim_int"] * (not is_float)),
                x,
                b.axis(x),
                keep,
                jumps=True,
            )
    if keep and b.chance(0.6):
        b.call(b.choice(["sub.Tensor", "mul.Tensor"]), x, y)


@rule(2)
def normalize(b, x):
    value = b.value(x)
    match b.choice(["softmax", "softmax", "layer", "group", "batch"]):
        case "softmax":
            b.call(b.choice(["_softmax", "_log_softmax"]), x, b.axis(x), False, rounds=True)
        case "layer":
            axes = range(-b.choice([1, 1, 2]), 0)
            weight = (
                b.input(b.dims_of(value.shape[axes[0] :]), value.dtype) if b.chance(0.5) else None
            )
            b.call(
                "layer_norm", x, [b.size(x, axis) for axis in axes], weight, None, 0.25, rounds=True
            )
        case "group":
            b.call("group_norm", x, b.choice([1, 2, 4]), None, None, 0.25, rounds=True)
        case _:  # for other layouts, eager's result has strides that differ between devices
            x = b.call("clone", x, memory_format=torch.contiguous_format)
            b.call(
                "_native_batch_norm_legit.no_stats",
                x,
                None,
                None,
                True,
                0.1,
                0.25,
                result=(0, 3),
                rounds=True,
            )


@rule(3)
def reshape(b, x):
    value, axis = b.value(x), b.axis(x)
    if b.chance(0.4):
        b.call("flatten.using_ints", x, *sorted(b.random.sample(range(value.dim()), 2)))
    elif b.chance(0.6):
        factors = [n for n in (2, 3, 4, 8, 16, 32) if value.shape[axis] % n == 0]
        b.call("unflatten.int", x, axis, b.random.sample([-1, b.choice(factors)], 2))
    else:
        shape = [b.size(x, axis) for axis in b.random.sample(range(value.dim()), value.dim())]
        b.call("reshape", x, [*shape[: b.choice([0, 1, 2])], -1])


@rule(3)
def rearrange(b, x):
    rank = b.value(x).dim()
    if b.chance(0.6):
        b.call("permute", x, b.random.sample(range(rank), rank))
    elif b.chance(0.3):
        b.call("squeeze.dim", x, b.axis(x))
    else:
        axis = b.axis(x, 1) % (rank + 1)
        y = b.call("unsqueeze", x, axis)
        if b.chance(0.6):
            b.call("expand", y, [b.integer(2, 4) if i == axis else -1 for i in range(rank + 1)])


@rule(4)
def cut(b, x):
    axis = b.axis(x)
    size = b.value(x).shape[axis]
    if b.chance(0.2):
        b.call("select.int", x, axis, b.choice([0, -1, size // 2]))
    elif b.chance(0.3):
        halves = [b.call("chunk", x, 2, axis, result=(which, 2)) for which in (0, 1)]
        if b.chance(0.5):
            b.call("cat", [b.call("neg", halves[1]), halves[0]], axis)
        else:
            b.call("mul.Tensor", *halves)
    else:
        start = b.integer(0, size // 2) if b.chance(0.7) else b.choice([None, -2, size // 16 * 8])
        end = b.choice([None, 2**63 - 1, -1, b.random.randint(size // 2, size + 1)])
        b.call("slice.Tensor", x, axis, start, end, b.choice([1, 1, 1, 2, 3]))


@rule(4)
def grow(b, x):
    value, axis = b.value(x), b.axis(x)
    match b.choice(
        ["pad", "pad", "cat", "cat", "stack", "repeat", "flip", "roll", "scatter", "tril"]
    ):
        case "pad":
            widths = [b.choice([0, 0, 1, 2, 3, 8, -1]) for _ in range(2 * b.choice([1, 1, 2]))]
            b.call("constant_pad_nd", x, widths, b.choice([0, 0, 1]))
        case "cat":
            dims = b.dims_of(value.shape)
            dims[axis] = b.choice([dims[axis], 0, 1, 3, 8])
            parts = [x, b.choice([b.input(dims), b.partner(x), x]), b.input(dims)]
            b.call("cat", b.random.sample(parts, b.choice([2, 2, 3])), axis)
        case "stack":
            b.call("stack", [x, b.partner(x)], b.axis(x, 1))
        case "repeat":
            b.call(
                "repeat", x, [b.choice([1, 1, 2, 3]) for _ in range(value.dim() + b.chance(0.2))]
            )
        case "flip":
            b.call("flip", x, b.axes(x))
        case "roll":
            b.call("roll", x, [b.integer(-5, 9)], [axis])
        case "scatter":
            bounds = axis, b.choice([0, 1, 2]), b.choice([None, -1, 4]), b.choice([1, 1, 2])
            part = b.call("mul.Scalar", b.call("slice.Tensor", b.partner(x), *bounds), 2)
            b.call("slice_scatter", x, part, *bounds)
        case _:
            b.call(b.choice(["tril", "triu"]), x, b.integer(-2, 2))


@rule(2)
def resample(b, x):
    value, axis = b.value(x), b.axis(x)
    match b.choice(["border", "adaptive", "windows", "interleave"]):
        case "border":
            mode, axes = (
                b.choice(["reflect", "replicate", "circular"]),
                value.dim() - b.choice([1, 2]),
            )
            # Eager wraps around memory that it never wrote, if too little is left after cropping.
            widths = [b.choice([0, 1, 2, 3, -(mode != "circular")]) for _ in range(2 * axes)]
            x = b.call("clone", x, memory_format=torch.contiguous_format)
            b.call("pad", x, widths, mode)
        case "adaptive":
            b.call("adaptive_avg_pool1d", x, [b.choice([1, 2, 3, 4, 7])], rounds=True)
        case "windows":
            y = b.call("unflatten.int", x, -1, [-1, b.choice([2, 3, 4])])
            y = b.call("unflatten.int", y, -3, [-1, b.choice([2, 3, 4])])
            b.call(b.choice(["sum.dim_IntList", "amax"]), y, [-3, -1], b.chance(0.5))
        case _:
            step, sizes = b.choice([2, 3]), [b.size(x, i) for i in range(value.dim())]
            starts = [(axis, b.integer(0, 3), 2**63 - 1, step) for _ in range(2)]
            parts = [
                b.call("slice_backward", b.call("slice.Tensor", x, *s), sizes, *s) for s in starts
            ]
            b.call("add.Tensor", *parts)


@rule(2)
def gather(b, x):
    value, axis = b.value(x), b.axis(x)
    is_gather = b.chance(0.5)
    dims = b.dims_of(value.shape) if is_gather else [0]
    dims[axis if is_gather else 0] = b.choice([1, 3, 8, *b.names])
    spread = b.call("mul.Scalar", b.input(dims, torch.int64), 37)
    index = b.call("remainder.Scalar", spread, b.size(x, axis))
    b.call("gather" if is_gather else "index_select", x, axis, index)


@rule(1)
def factory(b, x):
    b.call("add.Tensor", x, b.call("full_like", x, b.number()))


def _choose_write(b):
    """The source may read the very memory that it replaces, at other places."""
    views = {
        n: n for n, node in b.nodes.items() if isinstance(node, Input) and node.expanded is None
    }
    for number, node in b.nodes.items():
        if isinstance(node, Call) and node.op in WRITABLE_VIEWS and node.args[0].number in views:
            views[number] = views[node.args[0].number]
    writes = [
        (views[view], view, source.number)
        for view in views
        for source in b.tensors()
        if b.reference.values[source.number].exact
        and source.number != view
        and (b.value(source).shape, b.value(source).dtype)
        == (b.value(Ref(view)).shape, b.value(Ref(view)).dtype)
    ]
    return b.choice(writes) if writes else None


def generate(seed, elements=1 << 14, more_rules=()):
    b = Builder(seed, elements)
    b.input(b.names if b.chance(0.97) else [], b.dtype)
    steps = b.choice([2, 3, 4, 5, 6, 8, 10, 14])
    for _ in range(10 * steps):
        count = len(b.nodes)
        try:
            b.choice([*_RULES, *more_rules])(b, b.pick())
        except (*EAGER_ERRORS, NoReference):
            b.nodes = dict(list(b.nodes.items())[:count])
            continue
        if (steps := steps - 1) == 0:
            break
    computed = [ref.number for ref in b.tensors() if isinstance(b.nodes[ref.number], Call)] or [0]
    used = {n for node in b.nodes.values() if isinstance(node, Call) for n in node.operands()}
    outputs = [n for n in computed if b.chance(0.1 if n in used else 0.7) or n == computed[-1]]
    calls = [b.sizes]
    while b.chance(0.3):
        calls.append(b.draw_sizes(calls[-1]))
    write = _choose_write(b) if b.chance(0.2) else None
    return Case(
        b.nodes, tuple(outputs), write, tuple(calls), b.choice(["tiny", "H100"]), 3 * elements
    )
