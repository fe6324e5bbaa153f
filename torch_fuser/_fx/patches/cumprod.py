"""The backward of `cumprod` without a division, so that it is right at zeros.

PyTorch's own looks for zeros in the data. A trace cannot, so it gets a loop over the axis.
"""

import torch
from torch import Tensor

from torch_fuser._fx.graph.nodes import aten
from torch_fuser._fx.graph.rewrite import downcast, shifted, upcast

# s = b + a * s, for the pairs (a, b).
_LINEAR_RECURRENCE = (
    "fuser 1; %a = tensor; %b = tensor; %c = tensor; %d = tensor; %ac = aten.mul.Tensor(%a, %c); "
    "%s = aten.addcmul.default(%d, %b, %c); return %ac; return %s"
)


def cumprod_backward(grad: Tensor, x: Tensor, axis: int, result: Tensor) -> Tensor:
    """dx[i] = result[i - 1] * s[i], where s[i] = grad[i] + x[i + 1] * s[i + 1]."""
    if x.dim() == 0 or not grad.is_floating_point():
        key = torch._C.DispatchKey.CompositeImplicitAutograd
        return aten.cumprod_backward.default._op_dk(key, grad, x, axis, result)
    wide = upcast(grad)
    factors = shifted(x.to(wide.dtype).flip(axis), axis, 1, 1)
    _, sums = torch.ops.fuser.associative_scan([factors, wide.flip(axis)], axis, _LINEAR_RECURRENCE)
    return downcast(sums.flip(axis) * shifted(result, axis, 1, 1), grad.dtype)
