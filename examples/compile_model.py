"""Trains a small model through torch.compile. Without a GPU, set TORCH_FUSER_EMULATE=1."""

import torch
import torch.nn.functional as F
from torch import nn

import torch_fuser

device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 10)).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
x, labels = torch.randn(16, 32, device=device), torch.randint(10, (16,), device=device)


@torch.compile(backend="fuser")
def loss_of(x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(model(x), labels)


for step in range(5):
    loss = loss_of(x, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
print(torch_fuser.stats())
