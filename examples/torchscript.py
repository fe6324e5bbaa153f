"""Fuses a traced function. Without a GPU, set TORCH_FUSER_EMULATE=1."""

import torch
from torch.jit._trace import trace  # PyTorch 2.16 no longer exports it from torch.jit

import torch_fuser


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


device = "cuda" if torch.cuda.is_available() else "cpu"
x, weight = torch.randn(8, 256, device=device), torch.randn(256, device=device)
with torch_fuser.enabled():
    traced = trace(rms_norm, (x, weight))
    for _ in range(3):  # TorchScript profiles before it optimizes
        y = traced(x, weight)
torch.testing.assert_close(y, rms_norm(x, weight))
print(torch_fuser.stats())
