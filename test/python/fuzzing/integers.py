"""Draws a case of integer arithmetic on the greatest and least values of its type.

Every result is exact. On a GPU these find what the CUDA compiler gets wrong, which no emulator can.
"""

import contextlib

import torch

from fuzzing.case import Case, Input
from fuzzing.generator import EAGER_ERRORS, NAMES, Builder
from fuzzing.reference import NoReference

DTYPES = [torch.int64, torch.int32, torch.int32, torch.int16, torch.int16, torch.int8, torch.uint8]
UNARY = ["neg", "neg", "neg", "abs", "abs", "bitwise_not", "relu", "sign"]
BINARY = [
    *["maximum", "minimum"] * 4,
    *(f"{op}.Tensor" for op in ("add", "sub", "mul", "bitwise_and", "bitwise_or", "bitwise_xor")),
]
# Each with the numbers that it is given.
WITH_NUMBER = {
    "add.Scalar": [1, -1, 100],
    "rsub.Scalar": [0, 0, 1, -1],
    "mul.Scalar": [-1, -1, 2, 3, 127],
    "clamp_min": [0, 1, 100],
    "clamp_max": [0, 1, 100],
    "floor_divide.Scalar": [2, 3, -2, 7],
    "remainder.Scalar": [2, 3, 8, 100],
    "fmod.Scalar": [2, 3, 8],
    "pow.Tensor_Scalar": [2, 3],
    "bitwise_left_shift.Tensor_Scalar": [1, 7],
    "bitwise_right_shift.Tensor_Scalar": [1, 7],
}


def _step(b, x, y):
    match b.choice(["unary", "binary", "number"] * 3 + ["cast", "choose", "reduce"] * 2 + ["pad"]):
        case "unary":
            return b.call(b.choice(UNARY), x)
        case "binary":
            return b.call(b.choice(BINARY), x, y)
        case "number":
            op = b.choice(list(WITH_NUMBER))
            return b.call(op, x, b.choice(WITH_NUMBER[op]))
        case "cast":
            return b.call("_to_copy", x, dtype=b.choice(DTYPES))
        case "choose":
            test = b.call(b.choice(["lt.Tensor", "ge.Tensor", "eq.Tensor"]), x, y)
            return b.call("where.self", test, *b.random.sample([x, y], 2))
        case "pad":
            y = b.call("unsqueeze", x, 0)
            for _ in range(b.choice([1, 2, 3])):
                widths = [b.choice([0, 0, 1, 2]) for _ in range(2)]
                y = b.call("pad", y, widths, b.choice(["replicate", "reflect"]))
            return b.call("slice.Tensor", b.call("squeeze.dim", y, 0), -1, -b.value(x).shape[-1])
    if b.chance(0.3):
        return b.call(b.choice(["argmax", "argmin", "prod.dim_int"]), x, b.axis(x), True)
    return b.call(b.choice(["amax", "amin", "amax", "sum.dim_IntList"]), x, b.axes(x), True)


def generate_integers(seed, elements=1 << 14):
    b = Builder(seed, elements)
    b.names = list(NAMES[:2])
    b.sizes = b.draw_sizes({})
    dtype, dynamic = b.choice(DTYPES), b.chance(0.2)
    values = [
        b.add(Input(tuple(b.names), dtype, special=b.chance(0.7), dynamic=dynamic))
        for _ in range(b.choice([1, 2, 3, 4]))
    ]
    inputs, unread = len(values), set()
    for _ in range(b.random.randint(3, 16)):
        x = values[-1] if b.chance(0.5) else b.choice(values)
        with contextlib.suppress(*EAGER_ERRORS, NoReference):
            values.append(_step(b, x, b.choice(values[-4:])))
            unread = unread - {x.number} | {values[-1].number}
    outputs = unread | {ref.number for ref in values[inputs:] if b.chance(0.05)} or {0}
    return Case(b.nodes, tuple(sorted(outputs)), None, (b.sizes,), "H100", 3 * elements)
