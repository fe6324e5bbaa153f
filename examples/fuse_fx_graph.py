"""Fuses an FX graph, and shows the result. Without a GPU, set TORCH_FUSER_EMULATE=1."""

import torch
from torch import nn

import torch_fuser

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(32, 64), nn.SiLU(), nn.Softmax(-1)).to(device)
x = torch.randn(8, 32, device=device)

fused = torch_fuser.fuse(torch.fx.symbolic_trace(model), [x])
print(fused.code)
with torch.no_grad():
    torch.testing.assert_close(fused(x), model(x))
print(torch_fuser.stats())
