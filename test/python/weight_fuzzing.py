"""Random formulas of quantized weights. Each token picks one weight, which must be eager's.

python -m weight_fuzzing FIRST_SEED END
"""

import random

import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_fused
from seed_range import run_seeds

_ROWS = 24
# Each with the type in memory, and the weights in an element.
_UNPACKINGS = [
    ("q", "uint8", 1),
    ("q", "int8", 1),
    ("stack(q & 15, q >> 4)", "uint8", 2),
    ("stack(q >> 4, q & 15)", "int8", 2),
    ("stack(q % 16, q // 16)", "uint8", 2),
    ("stack(q << 4 >> 4, q >> 4)", "int8", 2),
    ("torch.cat((q & 15, q >> 4), 1)", "uint8", 2),
    ("cut(q, 2)", "uint8", 4),
    ("cut(q, 4)", "int32", 8),
    ("cut(q, 8)", "int32", 4),
]
# `c` is the code so far, `n` a number and `z` an integer for each group.
_INTEGER_STEPS = [
    *(f"c {op} {other}" for op in "+-&^|" for other in ("{n}", "z.to(c.dtype)")),
    *(f"c.to(torch.{name})" for name in ("int8", "uint8", "int16", "int32", "int64")),
    *("c.int() - z", "c.int() - (z.int() + 1)", "c.int() - z.int() * 17", "{n} - c"),
    *("c >> {n} % 9", "c << {n} % 5", "c // 4", "c % 8", "c % 5", "c - (c >> 2)"),
    *("torch.where(c > 7, c - 16, c)", "(c & 6).bool().to(c.dtype)", "c.clamp(max={n})"),
]
_ENDINGS = [
    *("c.to(s.dtype)", "c.to(s.dtype) * s", "c * s", "c * s - m", "c.to(s.dtype) * s + m"),
    *("(c.to(s.dtype) - {n}) * s", "(c.to(s.dtype) - z.to(s.dtype)) * s", "(c - m) * s"),
    *(f"({it}).to(s.dtype)" for it in ("(c.float() - z) * s", "m + c.float() * s.float()")),
]


def _stack(*parts):
    return torch.stack(parts, -1).flatten(1)


def _cut(q, bits):
    shifts = torch.arange(0, 8 * q.element_size(), bits, device=q.device, dtype=q.dtype)
    return (q[..., None] >> shifts & 2**bits - 1).flatten(1)


def _source(rng, unpacking, group):
    steps = [*rng.choices(_INTEGER_STEPS, k=rng.choice([0, 1, 1, 2, 3])), rng.choice(_ENDINGS)]
    lines = [
        f"c = ({unpacking}).unflatten(1, (-1, {group}))",
        *(f"c = {step.format(n=rng.choice([1, 3, 7, 8, 15, 16, 64, 100, 127]))}" for step in steps),
        "return F.linear(x, c.flatten(1))",
    ]
    return "def select(x, q, z, s, m):" + "".join(f"\n    {line}" for line in lines)


def check_seed(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch._dynamo.reset()
    unpacking, stored, packed = rng.choice(_UNPACKINGS)
    tokens, group = rng.choice([1, 2, 4, 8]), rng.choice([16, 64, 128])
    width = rng.choice([256, 384, 2048, 4224, 8192])
    source = _source(rng, unpacking, group)
    scope = {"torch": torch, "F": F, "stack": _stack, "cut": _cut}
    exec(source, scope)
    dtype, stored = rng.choice([torch.bfloat16, torch.float16]), getattr(torch, stored)
    with torch.device(DEVICE):
        x = F.one_hot(torch.randint(width, (tokens,)), width).to(dtype)
        q = torch.randint(256, (_ROWS, width // packed * stored.itemsize)).byte().view(stored)
        groups = _ROWS, width // group, 1
        z = torch.randint(rng.choice([16, 256]), groups).byte()
        s, m = (0.5 ** torch.randint(1, 5, groups)).to(dtype), torch.randint(8, groups).to(dtype)
    inputs = x, q.t().contiguous().t() if rng.random() < 0.3 else q, z, s, m
    with assert_fused(launches=1):
        actual = torch.compile(scope["select"], backend="fuser", fullgraph=True)(*inputs)
    # Where a step rounds, a kernel may round as eager does, or only at the end.
    eager = scope["select"](*inputs)
    once = scope["select"](x.float(), q, z, s.float(), m.float()).to(dtype)
    is_right = (actual == eager) | (actual == once) | ~eager.isfinite()
    assert is_right.all(), (
        f"seed {seed}: {dtype}, {stored}, {x.shape}, {inputs[1].stride()}\n{source}"
    )


if __name__ == "__main__":
    run_seeds(check_seed)
