"""Makes a fused operator from a function. Without a GPU, set TORCH_FUSER_EMULATE=1."""

import torch
import torch.nn.functional as F

import torch_fuser


@torch_fuser.op
def bias_gelu(x: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return F.gelu(x + bias)


device = "cuda" if torch.cuda.is_available() else "cpu"
x, bias = torch.randn(8, 256, device=device), torch.randn(256, device=device, requires_grad=True)
y = torch.ops.fuser.bias_gelu(x, bias)
y.sum().backward()  # fused too
torch.testing.assert_close(y, F.gelu(x + bias))

normalized = torch.ops.fuser.rms_norm(x, torch.ones(256, device=device))  # a ready op
print(torch_fuser.stats())
