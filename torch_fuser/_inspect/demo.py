"""`python -m torch_fuser demo`: one Llama block, eager and fused."""

import functools
import os

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import torch_fuser
from torch_fuser._inspect.measure import wall_time

_HEAD = 64
_GROUP = 4  # query heads for each key head


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        h = x.float()
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * h.to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


class LlamaBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.widths = [width, width // _GROUP, width // _GROUP]
        self.attention_norm, self.mlp_norm = RMSNorm(width), RMSNorm(width)
        self.qkv = nn.Linear(width, sum(self.widths), bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 8 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).split(self.widths, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, _HEAD)).transpose(1, 2) for part in parts)
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        hidden = F.silu(gate) * up
        return torch.add(x, self.down(hidden))


@torch.no_grad()
def run_demo() -> None:
    on_gpu = torch.cuda.is_available()
    device, batch, length, width = ("cuda", 4, 2048, 2048) if on_gpu else ("cpu", 2, 16, 256)
    if not on_gpu:
        os.environ["TORCH_FUSER_EMULATE"] = "1"
    where = torch.cuda.get_device_name() if on_gpu else "the emulator, since there is no GPU"
    print(f"A Llama block in bfloat16, on [{batch}, {length}, {width}], in {where}.\n", flush=True)

    torch.manual_seed(0)
    with torch.device(device):
        block = LlamaBlock(width).bfloat16()
        angles = torch.outer(torch.arange(length), 10000 ** -torch.linspace(0, 1, _HEAD // 2))
        angles = angles.repeat(1, 2)
        inputs = [
            t.bfloat16() for t in (torch.randn(batch, length, width), angles.cos(), angles.sin())
        ]
    try:
        print(torch_fuser.explain(block, *inputs), end="\n\n", flush=True)
    except RuntimeError as cause:  # the emulator works without NVRTC
        print(f"The kernels cannot be listed: {cause}\n")

    fused = torch.compile(block, backend="fuser")
    before = torch_fuser.stats()
    result, expected = fused(*inputs).float(), block(*inputs).float()
    after = torch_fuser.stats()
    error = float((result - expected).norm() / expected.norm())
    launches, fallbacks = after.launches - before.launches, after.fallbacks - before.fallbacks
    print(f"Launched {launches} fused kernels, with {fallbacks} fallbacks.")
    epsilon = torch.finfo(torch.bfloat16).eps
    print(f"Relative error against eager: {error:.1e} (bfloat16's epsilon is {epsilon:.1e}).")
    if on_gpu:
        steps = [functools.partial(run, *inputs) for run in (block, fused)]
        eager, ours = (wall_time([step], result.device).median / 1000 for step in steps)
        print(f"Eager {eager:.2f} ms, fused {ours:.2f} ms: {eager / ours:.2f} times as fast.")
    else:
        print("The emulator checks the kernels that a GPU would run. It does not time them.")
    if not launches or fallbacks or not error < 2 * epsilon:
        raise SystemExit("The demo failed. `python -m torch_fuser info` shows what is missing.")
