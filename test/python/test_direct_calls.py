"""From the second step on, an ordinary backward runs without AOTAutograd's wrapper."""

import weakref
from unittest import mock

import pytest
import torch
import torch._dynamo
from compiling import compiled
from helpers import DEVICE, assert_fused

from torch_fuser import _library

pytestmark = pytest.mark.skipif(not _library.KNOWS_AOT_AUTOGRAD, reason="the wrapper always runs")


@pytest.fixture
def wrapper():
    runtime_wrappers = torch._functorch._aot_autograd.runtime_wrappers
    name = "_backward_prologue_functional"
    with mock.patch.object(runtime_wrappers, name, wraps=getattr(runtime_wrappers, name)) as spy:
        yield spy


def leaf():
    return torch.randn(6, 8, device=DEVICE, requires_grad=True)


def ordinary(x):
    return x.argmax(-1), (x * 2).tanh().sin(), None, x.cos()


def gradient(function, x, used=1, **settings):
    """The result's gradient is column-major."""
    y = function(x * 1)[used]
    given = torch.arange(y.numel(), device=DEVICE).to(y).view(y.shape[::-1]).t()
    return torch.autograd.grad(y, x, given, **settings)[0]


def test_later_steps_skip_the_wrapper(wrapper):
    fused, x = compiled(ordinary), leaf()
    for used in 1, 1, 3:
        with assert_fused():
            actual = gradient(fused, x, used)
        torch.testing.assert_close(actual, gradient(ordinary, x, used))
    assert wrapper.call_count == 1


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (lambda x: (x.t(), x.sin()), {}),
        (lambda x: (x.mul_(2), x.sin()), {}),
        (lambda x: (*x.sin().chunk(2), x.cos()), {}),
        (ordinary, {"dynamic": True}),
    ],
)
def test_other_graphs_keep_it(function, settings, wrapper):
    fused, x = compiled(function, **settings), leaf()
    for _ in range(2):
        with assert_fused():
            actual = gradient(fused, x)
        torch.testing.assert_close(actual, gradient(function, x))
    assert wrapper.call_count == 2


def test_its_errors_are_still_raised():
    fused, x = compiled(ordinary), leaf()
    gradient(fused, x)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(fused(x)[3].sum(), x, create_graph=True)[0].sum().backward()
    loss = fused(x)[1].sum()
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="use_deterministic_algorithms"):
            loss.backward()
    finally:
        torch.use_deterministic_algorithms(False)


def test_saved_tensors_are_freed_unless_the_graph_is_retained():
    fused, x = compiled(ordinary), leaf()
    gradient(fused, x)
    inner = x * 1
    loss, saved = fused(inner)[3].sum(), weakref.ref(inner.untyped_storage())
    del inner
    for retains in True, False:
        assert saved() is not None
        with assert_fused():
            (actual,) = torch.autograd.grad(loss, x, retain_graph=retains)
        torch.testing.assert_close(actual, -x.sin())
    assert saved() is None


def test_dynamo_does_not_trace_the_call(wrapper):
    fused, x, graphs = compiled(ordinary), leaf(), []
    gradient(fused, x)
    loss = fused(x)[3].sum()

    @torch.compile(backend=lambda module, _: graphs.append(module) or module)
    def step():
        loss.backward()

    step()
    torch.testing.assert_close(x.grad, -x.sin())
    assert (graphs, wrapper.call_count) == ([], 1)
