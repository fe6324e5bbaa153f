"""Helpers for the tests of the torch.compile backend."""

import torch
from helpers import assert_accurate, assert_fused, assert_same_layout, to_float64
from torch.utils._pytree import tree_leaves


def compiled(function, **settings):
    return torch.compile(function, backend="fuser", fullgraph=True, **settings)


def results_and_gradients(function, inputs):
    """The results, then the gradients of the inputs that need one, under fixed cotangents."""
    results = tree_leaves(function(*inputs))
    leaves = [item for item in inputs if isinstance(item, torch.Tensor) and item.requires_grad]
    if not leaves:
        return results
    generator = torch.Generator().manual_seed(1)
    roots = [result for result in results if result.requires_grad]
    # Exact in every dtype, so that the float64 reference gets the same ones.
    cotangents = [torch.randn(r.shape, generator=generator).bfloat16().to(r) for r in roots]
    return [*results, *torch.autograd.grad(roots, leaves, cotangents)]


def assert_like_eager(function, inputs, fused=None, reference=None, unfused=()):
    """Fused kernels give eager's layout, and results and gradients as accurate as the rule asks."""
    with assert_fused(unfused=unfused):
        actual = results_and_gradients(fused or compiled(function), inputs)
    eager = results_and_gradients(function, inputs)
    exact = results_and_gradients(reference or function, to_float64(inputs))
    result_count = len(actual) - sum(getattr(item, "requires_grad", False) for item in inputs)
    assert_same_layout(actual[:result_count], eager[:result_count])
    assert_accurate(actual, eager, exact)


def saved_tensors(function, *inputs):
    """What forward saves for backward."""
    saved = []

    def record(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        function(*inputs)
    return saved


def unfused_ops(function, *inputs, **settings):
    import torch_fuser

    return [item.op for item in torch_fuser.explain(function, *inputs, **settings).unfused]


def random(*shape, device, dtype=torch.float32, grad=True):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=grad)
