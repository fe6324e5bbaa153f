"""Random products and attention of a few tokens, with random math around them.

python -m product_fuzzing FIRST_SEED END
"""

import contextlib
import math
import random

import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_accurate, assert_fused, assert_same_layout, to_float64
from seed_range import run_seeds

from benchmarks.workloads import rms_norm, rotate_half
from torch_fuser._library import native

BEFORE = {
    "nothing": lambda x, g: x,
    "gelu": lambda x, g: F.gelu(x) * g,
    "rms_norm": rms_norm,
    "layer_norm": lambda x, g: F.layer_norm(x, x.shape[-1:], g, g),
    "peak": lambda x, g: x / x.abs().amax(-1, keepdim=True),
    "softmax": lambda x, g: x.softmax(-1),
    "reciprocal": lambda x, g: 1 / (x * x + g * g).sqrt().maximum((g != 0).to(x.dtype) / 4),
    "rolled": lambda x, g: x.roll(3, -1),
}
AFTER = {
    "nothing": lambda y, z, b: y,
    "siblings": lambda y, z, b: (y + b, z.tanh()),
    "gate": lambda y, z, b: F.silu(y) * z,
    "halves": lambda y, z, b: math.prod(y.chunk(2, -1)),
    "thirds": lambda y, z, b: [part * 2 for part in (y + b).tensor_split(3, -1)],
    "rope": lambda y, z, b: y * b.cos() + rotate_half(y) * b.sin(),
    "pairs": lambda y, z, b: torch.stack((y[:, 1::2] - y[:, ::2], y[:, ::2] * b[::2]), -1),
    "flipped": lambda y, z, b: y + y.flip(-1),
    "padded": lambda y, z, b: F.pad(y, (1, 2, 1, 0)) + 1,
    "norm": lambda y, z, b: rms_norm(y, b),
    "cat": lambda y, z, b: torch.cat((y, z), -1) * 2,
    "transposed": lambda y, z, b: (y + b).t().contiguous(),
    "rows": lambda y, z, b: y - y.mean(0) + z,
}


def _nibbles(codes, scale, join):
    values = join((codes & 15, codes >> 4)).flatten(1).to(scale.dtype)
    return (values - 8) * scale


def _shifted(codes, bits):
    shifts = torch.arange(0, 8 * codes.element_size(), bits, device=codes.device, dtype=codes.dtype)
    return (codes[..., None] >> shifts & 2**bits - 1).flatten(1)


def _zeros(codes, most):
    return codes[:, :1].int() & most


def _stacked(*parts):
    return torch.stack(parts, -1).flatten(1)


WEIGHTS = {
    "plain": lambda w, scale: w,
    "scaled": lambda w, scale: w * scale,
    "normalized": lambda w, scale: w / w.norm(dim=1, keepdim=True),
    "int8": lambda w, scale: w.to(scale.dtype) * scale,
    "float8": lambda w, scale: w.to(scale.dtype),
    "interleaved": lambda w, scale: _nibbles(w, scale, lambda pair: torch.stack(pair, -1)),
    "halves": lambda w, scale: _nibbles(w, scale, lambda pair: torch.cat(pair, -1)),
    "uint8": lambda w, scale: (w.to(scale.dtype) - scale) * scale,
    "centred": lambda w, scale: ((w.float() - 128) * scale).to(scale.dtype),
    "signed": lambda w, scale: _stacked(w << 4 >> 4, w >> 4).to(scale.dtype) * scale + scale,
    "less_8": lambda w, scale: (_stacked(w >> 4, w & 15).to(torch.int8) - 8) * scale,
    "wrapped": lambda w, scale: ((w ^ 0x55) - (w >> 2) + 77).to(scale.dtype) * scale,
    "two_bits": lambda w, scale: (_shifted(w, 2).to(scale.dtype) - 1.5) * scale,
    "words": lambda w, scale: scale * (_shifted(w, 4).to(scale.dtype) - 8),
    "zero_point": lambda w, scale: (_shifted(w, 4) - _zeros(w, 15)).to(scale.dtype) * scale,
    "byte_zero": lambda w, scale: (w.int() - _zeros(w, 255)).to(scale.dtype) * scale,
    "minimum": lambda w, scale: _stacked(w % 16, w // 16) * scale - scale,
    "codebook": lambda w, scale: scale[:16, 0][_stacked(w >> 4, w & 15).long()] * scale,
}
# The type in memory, and the weights in each element.
CODES = {
    **dict.fromkeys(("interleaved", "halves", "less_8", "minimum", "codebook"), (torch.uint8, 2)),
    **dict.fromkeys(("uint8", "centred", "wrapped", "byte_zero"), (torch.uint8, 1)),
    "int8": (torch.int8, 1),
    "signed": (torch.int8, 2),
    "two_bits": (torch.uint8, 4),
    **dict.fromkeys(("words", "zero_point"), (torch.int32, 8)),
}


def draw_weight(kind, rows, width, dtype, transposed):
    if kind in CODES:
        stored, packed = CODES[kind]
        shape = rows, width // packed * stored.itemsize
        weight = torch.randint(256, shape, device=DEVICE, dtype=torch.uint8).view(stored)
    else:
        weight = (torch.randn(rows, width, device=DEVICE) * width**-0.5).to(dtype)
        weight = weight.to(torch.float8_e4m3fn) if kind == "float8" else weight
    return weight.t().contiguous().t() if transposed else weight


def product_case(rng, dtype):
    names = [rng.choice(list(table)) for table in (BEFORE, WEIGHTS, AFTER)]
    before, decode, after = BEFORE[names[0]], WEIGHTS[names[1]], AFTER[names[2]]
    transposed = rng.random() < 0.35
    most = 8 if dtype == torch.float32 else 16
    tokens = rng.choice([1, 1, 2, 3, 4, 7, most])
    rows, width = (
        rng.choice([18, 32, 38, 64, 96]),
        rng.choice([32, 50, 64, 136, 256, 768, 2100, 4608]),
    )
    width -= width % CODES.get(names[1], (None, 1))[1]

    def function(x, gain, first, second, scale, bias):
        h = before(x, gain)
        return after(*(F.linear(h, decode(w, scale)) for w in (first, second)), bias)

    x, gain, scale, bias = (
        torch.randn(shape, device=DEVICE, dtype=dtype)
        for shape in ((tokens, width), width, (rows, 1), rows)
    )
    weights = [draw_weight(names[1], rows, width, dtype, transposed) for _ in range(2)]
    return (
        function,
        [x, gain, *weights, scale / 64, bias],
        (*names, transposed, tokens, rows, width),
    )


def attention_case(rng, dtype):
    kind = rng.choice(
        ["none", "causal", "bool", "bias", "by_hand", "soft_cap", "int8", "norms", "einsum"]
    )
    batch, shared, group = rng.choice([1, 2]), rng.choice([1, 2, 3]), rng.choice([1, 2, 3, 4, 6, 8])
    queries, width = rng.choice([1, 1, 2, 3]), rng.choice([16, 24, 64, 80, 128, 256])
    if kind == "einsum":  # which joins a group's queries, and PyTorch keeps more than 8
        queries = min(queries, 8 // group)
    positions = rng.choice(
        [2, 7, 33, 100, 256, 700, 1500]
        if kind in ("none", "causal", "bool", "bias")
        else [33, 100, 700]
    )

    def function(q, k, v, visible, bias):
        if kind == "int8":
            k, v = (x.to(q.dtype) / 64 for x in (k, v))
        if kind == "norms":
            q, k = rms_norm(q, 2), F.normalize(k, dim=-1)
        if kind == "einsum":
            grouped = q.unflatten(1, (shared, group)) * width**-0.5
            logits = torch.einsum("bhgqd,bhkd->bghqk", grouped, k)
            shares = logits.masked_fill(~visible[:, None], -math.inf).softmax(-1)
            return torch.einsum("bghqk,bhkd->bqhgd", shares, v).contiguous()
        if kind in ("by_hand", "soft_cap"):
            k, v = (x.repeat_interleave(group, 1) for x in (k, v))
            logits = q @ k.mT * width**-0.5
            logits = (logits / 3).tanh() * 3 if kind == "soft_cap" else logits
            return logits.masked_fill(~visible, -math.inf).softmax(-1) @ v
        mask = {"bool": visible, "int8": visible, "norms": visible, "bias": bias}.get(kind)
        result = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=kind == "causal", enable_gqa=True
        )
        return result.transpose(1, 2).flatten(2) * 2

    q = torch.randn(batch, shared * group, queries, width, device=DEVICE, dtype=dtype)
    k, v = torch.randn(2, batch, shared, positions, width, device=DEVICE, dtype=dtype)
    if kind == "int8":
        k, v = ((x * 32).clamp(-127, 127).to(torch.int8) for x in (k, v))
    visible = torch.rand(batch, 1, queries, positions, device=DEVICE) < rng.choice([0.05, 0.7])
    visible[..., rng.randrange(positions)] = True
    bias = torch.randn(1, shared * group, 1, positions, device=DEVICE, dtype=dtype)
    inputs = [q, k.clone(), v.clone(), visible, bias]
    return function, inputs, (kind, batch, shared, group, queries, positions, width)


@contextlib.contextmanager
def emulating(device):
    native.set_emulated_device(device)
    try:
        yield
    finally:
        native.set_emulated_device("sm_90")


def check_seed(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    torch._dynamo.reset()
    dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32])
    function, inputs, choices = (attention_case if seed % 3 == 2 else product_case)(rng, dtype)
    device, symbolic = rng.choice(["tiny", "sm_90", "sm_80"]), rng.choice(["", "", "tokens", "all"])
    if symbolic == "tokens":
        for tensor in inputs[:1] if seed % 3 != 2 else inputs[1:]:
            torch._dynamo.maybe_mark_dynamic(
                tensor, 0 if seed % 3 != 2 else 2 + (tensor is inputs[3] or tensor is inputs[4])
            )
    fused = torch.compile(
        function, backend="fuser", fullgraph=True, dynamic=symbolic == "all" or None
    )
    try:
        with emulating(device), assert_fused(unfused=["attention", "matmul"] * (symbolic == "all")):
            actual = fused(*inputs)
        eager = function(*inputs)
        assert_same_layout(actual, eager)
        assert_accurate(actual, eager, function(*to_float64(inputs)))
    except Exception as error:
        raise AssertionError(
            f"seed {seed}: {dtype}, {choices}, {device}, {symbolic=}: {error}"
        ) from error


if __name__ == "__main__":
    run_seeds(check_seed)
