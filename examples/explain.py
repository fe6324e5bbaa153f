"""Shows the kernels for a full-size call. This needs no GPU and no memory for the tensors."""

import torch
import torch.nn.functional as F

import torch_fuser


def loss(x: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    logits = F.layer_norm(x, x.shape[-1:]) @ weight
    return F.cross_entropy(logits.float(), labels)


with torch.device("meta"):
    x = torch.empty(8192, 4096, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.empty(4096, 128256, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.empty(8192, dtype=torch.int64)
print(torch_fuser.explain(loss, x, weight, labels))
