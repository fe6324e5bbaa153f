"""The list of cases, and how they compare a compiled program with eager."""

import contextlib
import warnings

import torch
import torch._functorch.config
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

CASES = []


def case(source, unfused=(), launches=None):
    """`source` gave the kind of fault. The others are for `assert_fused`."""

    def register(function):
        function.source, function.unfused, function.launches = source, unfused, launches
        CASES.append(function)
        return function

    return register


def agree(got, expected, what="result", tolerance=None):
    """Same dtypes and shapes, and values that are close, relative to the norm."""
    got, expected = tree_leaves(got), tree_leaves(expected)
    assert len(got) == len(expected), f"{what}: {len(got)} values, eager has {len(expected)}"
    for index, (a, b) in enumerate(zip(got, expected)):
        name = f"{what} {index}"
        if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
            assert type(a) is type(b) and a == b, f"{name}: {type(a)}, eager has {type(b)}"
            continue
        assert a.dtype == b.dtype, f"{name}: {a.dtype}, eager has {b.dtype}"
        assert a.shape == b.shape, f"{name}: {a.shape}, eager has {b.shape}"
        limit = tolerance or {torch.bfloat16: 3e-2, torch.float16: 4e-3}.get(a.dtype, 1e-4)
        a, b = a.detach().double(), b.detach().double()
        assert torch.equal(a.isfinite(), b.isfinite()), f"{name}: other values are finite"
        a, b = a[b.isfinite()], b[b.isfinite()]
        error = float((a - b).norm() / (b.norm() + 1e-2))
        assert error <= limit, f"{name}: relative error {error:.3g}"


def fresh(values):
    def duplicate(x):
        return x.detach().clone().requires_grad_(x.requires_grad)

    return tree_map_only(torch.Tensor, duplicate, values)


def outcome(function, inputs, parameters=()):
    """The results, and the gradients of a fixed weighted sum of them."""
    inputs = fresh(inputs)
    results = function(*inputs)
    roots = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.requires_grad]
    if not roots:
        return results, []
    leaves = [x for x in [*tree_leaves(inputs), *parameters] if getattr(x, "requires_grad", False)]
    seeds = [torch.arange(x.numel(), device=x.device).float().cos().view(x.shape) for x in roots]
    seeds = [seed.to(root.dtype) for seed, root in zip(seeds, roots)]
    return results, torch.autograd.grad(roots, leaves, seeds, allow_unused=True)


def compare(function, compiled, *inputs, tolerance=None):
    parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
    expected, got = outcome(function, inputs, parameters), outcome(compiled, inputs, parameters)
    agree(got[0], expected[0], "result", tolerance)
    agree(got[1], expected[1], "gradient", tolerance)


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def leaf(*shape, device, dtype=torch.float32):
    return torch.randn(shape, device=device).to(dtype).requires_grad_()


def eager(function, **_):
    """Stands in for `compile` in the reference run."""
    return function


def both(program, compile, what="result", tolerance=None):
    """Runs `program(compile)` and `program(eager)` from the same seed."""
    torch.manual_seed(1)
    expected = program(eager)
    torch.manual_seed(1)
    agree(program(compile), expected, what, tolerance)


def as_accurate(got, expected, exact):
    """The rule of docs/numerics.md: twice eager's error, plus one epsilon."""
    ours, eagers = (float((x.double() - exact).norm() / exact.norm()) for x in (got, expected))
    limit = 2 * eagers + torch.finfo(got.dtype).eps
    assert ours <= limit, f"error against float64 is {ours:.3g}, eager's is {eagers:.3g}"


def raises(function, *inputs):
    try:
        function(*inputs)
    except (RuntimeError, AssertionError):
        return True
    return False


def data(device, *shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(device=device, dtype=dtype)


def agrees_without_a_fallback(compiled, fn, *inputs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close(compiled(*inputs), fn(*inputs), atol=1e-5, rtol=1e-5)
    said = [str(each.message) for each in caught if "torch_fuser" in str(each.message)]
    assert not said, said[0]
