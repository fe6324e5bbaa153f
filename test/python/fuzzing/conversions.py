"""The general programs, with float8, bit casts and special functions among their ops."""

import torch

from fuzzing.case import Call
from fuzzing.generator import cut, generate, rearrange, reshape

FLOAT8 = [torch.float8_e4m3fn] * 2 + [torch.float8_e5m2] * 2 + [torch.float8_e8m0fnu]
WORDS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def _convert(b, op, x, *args, **kwargs):
    return b.add(Call(op, (x, *args), kwargs, needs_exact=True, keeps_dtypes=True))


def _without_negative_zero(b, x):
    """Which zero a maximum or a sum gives is not specified, and its bits would tell."""
    return b.call("add.Scalar", x, 0)


def _move(b, x):
    axis = b.axis(x)
    match b.choice(["none", "view", "cat", "pad", "where", "index"]):
        case "view":
            b.choice([rearrange, reshape])(b, x)
        case "cat":
            b.call("cat", [x, b.call("slice.Tensor", x, axis, 1)], axis)
        case "pad":
            b.call("constant_pad_nd", x, [b.choice([0, 1, 4]), b.choice([0, 3])], b.choice([0, 2]))
        case "where":
            mask = b.input(b.dims_of(b.value(x).shape), torch.bool)
            b.call("where.self", mask, x, b.call("full_like", x, 2))
        case "index":
            index = b.call("remainder.Scalar", b.input([8], torch.int64), b.size(x, axis))
            b.call("index_select", x, axis, index)
    return b.tensors()[-1]


def through_float8(b, x):
    x = _without_negative_zero(b, x)
    y = _move(b, _convert(b, "_to_copy.default", x, dtype=b.choice(FLOAT8)))
    if b.chance(0.2):
        _convert(b, "view.dtype", y, b.choice(WORDS))
    elif b.chance(0.8):
        b.call("_to_copy", y, dtype=b.choice([torch.float32, torch.bfloat16, torch.float16]))


def through_bits(b, x):
    x = _without_negative_zero(b, x)
    y = _convert(b, "view.dtype", x, b.choice(WORDS))
    if b.chance(0.5):
        _convert(b, "view.dtype", _move(b, y), b.value(x).dtype)
    elif b.chance(0.5):
        cut(b, y)


def special(b, x):
    names = ["erfinv", "digamma", "i0", "special_i0e", "special_i1", "special_i1e", "special_erfcx"]
    b.call(b.choice(names), _without_negative_zero(b, x), rounds=True, jumps=True)


def generate_conversions(seed, elements=1 << 14):
    return generate(seed, elements, [through_float8, through_bits] * 10 + [special] * 4)
