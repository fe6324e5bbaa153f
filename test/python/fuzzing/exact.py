"""Random chains of scans, sorts and scatters between views and reductions.

The data are small whole numbers, so the order of additions cannot matter, and results must equal
eager's exactly. Run `python -m fuzzing.exact 0 1000` for a range of seeds.
"""

import argparse
import math
import os
import random
import sys

import torch
import torch.nn.functional as F

import torch_fuser
from torch_fuser._library import native

_SIZES = (1, 2, 3, 4, 5, 8, 12, 16, 31, 32, 33, 40, 64, 100, 129, 256, 500, 1024, 1100, 4100, 9001)
_DTYPES = (torch.float32, torch.float32, torch.int32, torch.float64, torch.int64)
_MOST_ELEMENTS = 20_000

# Each is an expression of x, with {d} for an axis of extent {n}, and {k} from 1 to that.
_ORDERED = (
    *["x.cumsum({d}).to(x.dtype)"] * 3,
    "x.flip({d}).cumsum({d}).flip({d}).to(x.dtype)",
    "(x % 2 * 2 - 1).cumprod({d}).to(x.dtype)",
    "x.cummax({d}).values",
    "sum(x.cummin({d})).to(x.dtype)",
    "last_nonzero(x, {d})",
    "last_nonzero(x.flip({d}), {d}).flip({d})",
    "x.topk({k}, {d}).values",
    "x.kthvalue({k}, {d}, keepdim=True).values",
    "x.gather({d}, x.int().topk({k}, {d}, largest=False).indices)",
    "x.narrow({d}, 0, min({n}, 4096)).sort({d}, descending=True).values",
    "x.narrow({d}, 0, min({n}, 4096)).float().sort(dim={d}, stable=True).indices.to(x.dtype)",
    "x.scatter_add({d}, (x * 7).long() % {n}, x)",
    "x.scatter_reduce({d}, x.long() % {n}, -x, 'amin', include_self=False)",
    "x.index_add({d}, positions({k}, x) ** 2 % {n}, x.narrow({d}, 0, {k}) % 3)",
    "x.index_copy({d}, {n} - 1 - positions({k}, x), x.narrow({d}, 0, {k}) + 1)",
    "x.index_put((positions(x.shape[0], x) // 3,), x, accumulate=True)",
)
_OTHERS = (
    "x * 2 + 1",
    "x - y.sum().to(x.dtype) % 5",
    "x + y if x.shape == y.shape else -x",
    "x - x.amax({d}, keepdim=True)",
    "x.sum({d}, keepdim=True).to(x.dtype)",
    "x.flip({d})",
    "x.transpose({d}, -1)",
    "x.narrow({d}, 0, {k})",
    "x.narrow({d}, {n} - {k}, {k})",
    "F.pad(x, (1, 2), value=3)",
    "F.pad(x, (1, -1))",
    "x.roll(1, {d})",
    "x.flatten()",
    "x.repeat_interleave(2, {d})",
    "torch.stack([x, x + 1, -x], -1)",
    "x.index_select({d}, positions({k}, x) * 3 % {n})",
)
_LAST_NONZERO = (
    "fuser 1; %a = tensor; %b = tensor; %keeps = aten.eq.Scalar(%b, 0); "
    "%c = aten.where.self(%keeps, %a, %b); return %c"
)
_NAMES = {
    "torch": torch,
    "F": F,
    "positions": lambda count, like: torch.arange(count, device=like.device),
    "last_nonzero": lambda x, axis: torch.ops.fuser.associative_scan([x], axis, _LAST_NONZERO)[0],
}


def generate(draw, device):
    """The source of a function, and its input."""
    shape = [_MOST_ELEMENTS, 2]
    while math.prod(shape) > _MOST_ELEMENTS:
        shape = draw.choices(_SIZES, k=draw.choice((1, 2, 2, 2, 3)))
    x = y = torch.randint(-4, 5, shape, device=device).to(draw.choice(_DTYPES))
    lines, kept = ["def function(y):", "x = y"], []
    for step in range(draw.randint(1, 5)):
        axis = draw.choice([*range(x.dim()), x.dim() - 1])
        most = min(x.shape[axis], draw.choice((3, 20, 256)))
        template = draw.choice(_ORDERED if draw.random() < 0.5 or step == 1 else _OTHERS)
        text = template.format(d=axis, n=x.shape[axis], k=draw.randint(1, most))
        result = eval(text, _NAMES | {"x": x, "y": y})
        if result.numel() <= 4 * _MOST_ELEMENTS and result.double().abs().sum() < 2**23:
            x = result
            lines.append(f"x = x{step} = {text}")
            kept += [f"x{step}"] * (draw.random() < 0.2)
    return "\n    ".join([*lines, f"return [{', '.join([*kept, 'x + 1'])}]"]), y


def find_failure(seed, device):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    source, x = generate(draw, device)
    exec(source, scope := dict(_NAMES))
    gpu, dynamic = draw.choice(("tiny", "tiny", "sm_90")), draw.random() < 0.15
    native.set_emulated_device(gpu)
    torch._dynamo.reset()
    try:
        actual = torch.compile(scope["function"], backend="fuser", dynamic=dynamic)(x)
        torch.testing.assert_close(actual, scope["function"](x), rtol=0, atol=0)
    except Exception as error:
        cause = str(getattr(error, "inner_exception", error))[:600]
        return f"seed {seed}, {x.dtype}{list(x.shape)}, {gpu}, {dynamic=}: {cause}\n{source}"
    finally:
        native.set_emulated_device("sm_90")
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("end", type=int)
    flags, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    os.environ |= {"TORCH_FUSER_STRICT": "1", "TORCH_FUSER_EMULATE": str(int(device == "cpu"))}
    torch.set_num_threads(1)
    failures = 0
    for seed in range(flags.first, flags.end):
        if failure := find_failure(seed, device):
            failures += 1
            print(failure, end="\n\n", flush=True)
    print(f"{flags.end - flags.first} programs, {failures} failures; {torch_fuser.stats()}")
    sys.exit(failures > 0)
