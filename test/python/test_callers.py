"""What a caller does around a compiled call, beyond the cases of program_cases/."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, random, results_and_gradients
from declining import allow_declined
from helpers import assert_fused
from program_cases.common import default_dtype
from program_fuzzing.layers import CountedInBackward
from torch import nn
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import torch_fuser
from torch_fuser._library import native


def test_a_bias_that_is_clipped_through_data_before_backward(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Tanh()).to(device)
    x = random(16, 8, device=device)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    with assert_fused(unfused=["matmul"]):
        loss = compiled(model)(x).sum()
        for layer in model[:2]:
            layer.bias.data.add_(1)
        torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected)


def test_a_saved_weight_that_is_updated_before_backward_is_noticed(device):
    """A graph with `cond` is split by PyTorch's partitioner, which saves views of inputs."""

    def function(x, weight):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (F.linear(x, weight).tanh(),))

    x, weight = random(4, 8, device=device), random(8, 8, device=device)
    with assert_fused(unfused=["matmul", "cond"]):
        loss = compiled(function)(x, weight).sum()
    weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_the_backward_that_reads_an_overwritten_tensor_raises(device):
    def function(x, state):
        logged = x * state
        state.add_(1)
        return x.sin(), logged

    x, state = random(8, 8, device=device), torch.ones(8, 8, device=device)
    launches = torch_fuser.stats().launches
    with pytest.warns(UserWarning, match="overwrites a tensor that a result's backward reads"):
        used, logged = compiled(function)(x, state)
    torch.testing.assert_close(torch.autograd.grad(used.sum(), x)[0], x.cos())
    assert state.eq(2).all()
    assert torch_fuser.stats().launches == launches
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logged.sum().backward()


def test_a_multiply_add_of_dynamos_is_fused(device):
    from torch._inductor.inductor_prims import fma

    inputs = [random(9, 8, device=device, dtype=torch.bfloat16, grad=False) for _ in range(3)]
    with assert_fused(launches=1):
        actual = compiled(lambda a, b, c: fma(a, b, c).sin())(*inputs)
    a, b, c = (x.float() for x in inputs)
    torch.testing.assert_close(actual, (a * b + c).sin().bfloat16())


def test_statistics_that_are_replaced_and_then_updated(device):
    def function(x, mean, variance):
        mean.data, variance.data = torch.ones_like(mean), torch.ones_like(variance)
        return F.batch_norm(x, mean, variance, training=True)

    x = random(32, 8, device=device, grad=False)
    ours, eagers = ([torch.zeros(8, device=device) for _ in range(2)] for _ in range(2))
    with pytest.warns(UserWarning, match="replaces an input's `.data` and writes to it"):
        actual = compiled(function)(x, *ours)
    torch.testing.assert_close((actual, ours), (function(x, *eagers), eagers))


@pytest.mark.filterwarnings("ignore:.*forward-mode tangent")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_call_that_runs_in_eager_keeps_the_callers_mask(checkpointed, device):
    def attend(x, scores):
        # The fused kernels, which have no forward mode, would take only a copy of this mask.
        return F.scaled_dot_product_attention(x, x, x, scores.mT)

    def function(x, scores):
        if checkpointed:
            return checkpoint(lambda: attend(x, scores), use_reentrant=False)
        return attend(x, scores)

    x, tangent, scores = (random(1, 2, 16, 16, device=device) for _ in range(3))
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(x, tangent)
        launches = torch_fuser.stats().launches
        actual = torch.compile(function, backend="fuser")(dual, scores)
        assert torch_fuser.stats().launches == launches
        torch.testing.assert_close(*map(forward_ad.unpack_dual, (actual, function(dual, scores))))


def test_results_that_share_memory_share_a_version(device):
    def function(x):
        y = x.sin()
        return y[:2], y.t()

    with assert_fused():
        first, second = compiled(function)(torch.ones(4, 4, device=device))
    version = second._version
    first.zero_()
    assert second._version > version


def test_the_default_dtype_changes_before_backward(device):
    def function(x, steps):
        return (x * (steps / 7) * torch.linspace(0, 1, 8, device=device)).sin()

    x, steps = random(8, device=device), torch.arange(8, device=device)
    (expected,) = torch.autograd.grad(function(x, steps).sum(), x)
    with assert_fused():
        loss = compiled(function)(x, steps).sum()
        with default_dtype(torch.bfloat16):
            torch.testing.assert_close(torch.autograd.grad(loss, x)[0], expected)


def test_a_float32_island_keeps_its_backward_in_float32(device):
    def function(x, weight):
        with torch.autocast(device, enabled=False):
            return (x @ weight).sin()

    inputs, outcomes = [random(8, 8, device=device) for _ in range(2)], []
    with assert_fused(unfused=["matmul"]):
        for run in (compiled(function), function):
            with torch.autocast(device, torch.bfloat16):
                loss = run(*inputs).sum()
            outcomes.append(torch.autograd.grad(loss, inputs))
    torch.testing.assert_close(*outcomes)


def test_retain_graph_with_a_tensor_subclass(device):
    x = TwoTensor(*(torch.randn(6, device=device) for _ in range(2))).requires_grad_()
    fused = compiled(lambda x: x.exp().sin())
    with assert_fused():
        fused(x).sum().backward()
        (gradient,) = torch.autograd.grad(fused(x).sum(), x, retain_graph=True)
    torch.testing.assert_close(gradient.a, x.a.exp().cos() * x.a.exp())


class TestOverlappingInputs:
    @staticmethod
    def function(state, other):
        state.mul_(2)
        return other + 1

    def agrees(self, fused, pick, device):
        actual, expected = (torch.arange(32.0, device=device).view(4, 8) for _ in range(2))
        results = fused(*pick(actual)), self.function(*pick(expected))
        torch.testing.assert_close((results[0], actual), (results[1], expected))

    def test_a_new_overlap_runs_in_eager_and_is_counted(self, device):
        fused = compiled(self.function)
        with assert_fused():
            self.agrees(fused, lambda x: (x[:2], x[2:].clone()), device)
        before = torch_fuser.stats().declined
        with pytest.warns(UserWarning, match="a written input overlaps"), assert_fused(launches=0):
            self.agrees(fused, lambda x: (x[:2], torch.from_dlpack(x)[1:3]), device)
        assert torch_fuser.stats().declined == before + 1

    @pytest.mark.filterwarnings("ignore:torch_fuser")
    def test_the_same_overlap_elsewhere_in_the_buffer(self, device):
        fused = compiled(self.function)
        with allow_declined():
            for row in (0, 1, 0):
                self.agrees(
                    fused, lambda x, row=row: (x[row : row + 2], x[row + 1 : row + 3]), device
                )

    def test_neighbours_in_one_buffer_stay_fused(self, device):
        fused = compiled(self.function)
        with assert_fused():
            self.agrees(fused, lambda x: (x[:2], x[2:].clone()), device)
        with assert_fused():
            self.agrees(fused, lambda x: (x[:2], x[2:]), device)


def test_python_integers_are_fused_while_they_fit(device):
    def function(x, seed):
        return x * (seed * 6364136223846793005 % 1000)

    x, fused = torch.ones(4, device=device), compiled(function, dynamic=True)
    with pytest.warns(UserWarning, match="needs more than 64 bits"), assert_fused(launches=0):
        assert torch.equal(fused(x, 77), function(x, 77))
    fused = compiled(lambda x, step: x * (step * step % 1000), dynamic=True)
    with assert_fused(launches=2):
        assert [fused(x, step)[0] for step in (77, 2**31)] == [77**2 % 1000, 2**62 % 1000]


@pytest.mark.gpu
def test_an_old_gpu_gets_its_graph_back(monkeypatch):
    monkeypatch.setattr(native, "gpu_refusal", lambda _: "the GPU is too old")
    x = random(8, device="cuda")
    with pytest.warns(UserWarning, match="the GPU is too old"), assert_fused(launches=0):
        result = compiled(lambda x: x.sin() * 2)(x)
    assert result.grad_fn.name() == "MulBackward0"


@pytest.mark.parametrize("rows", [32, pytest.param(1 << 17, marks=pytest.mark.gpu)])
def test_a_bias_is_added_before_a_padded_product_is_rounded(rows, device, monkeypatch):
    def layer(x, weight, bias):
        return F.linear(x, weight, bias).tanh()

    monkeypatch.setattr("torch_fuser._fx.optimize.library_ops.MIN_PADDED_SIDE", 16)
    weight = (torch.randn(19, 64, device=device) / 8).bfloat16()
    x = (torch.randn(rows, 64, device=device) + 20).bfloat16()
    inputs = x, weight, (-20 * weight.float().sum(1)).bfloat16()
    with assert_fused(unfused=["matmul"]):
        (actual,) = results_and_gradients(compiled(layer), inputs)
    exact = layer(*(each.double() for each in inputs))
    assert (actual - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_mask_that_is_built_in_place_is_still_left_out(mode, device):
    def attend(q):
        positions = torch.arange(6, device=device)
        mask = torch.full((6, 6), -torch.inf, device=device).triu_(1) * (positions >= 0)
        return F.scaled_dot_product_attention(q + positions[:, None], q, q, attn_mask=mask)

    q, fused = torch.randn(1, 2, 6, 8, device=device), compiled(attend)
    with mode(), assert_fused(unfused=["attention"]):
        torch.testing.assert_close(fused(q), attend(q), rtol=1e-4, atol=1e-4)
        with torch.profiler.profile(record_shapes=True) as profile:
            fused(q)
    assert not any(s[-2:] == [6, 6] for event in profile.events() for s in event.input_shapes)


def run_backward(loss, compiles_autograd):
    enable = torch._dynamo.compiled_autograd._enable
    with enable(torch.compile(backend="fuser")) if compiles_autograd else contextlib.nullcontext():
        loss.backward()


@pytest.mark.parametrize("compiles_autograd", [False, True])
@pytest.mark.parametrize(
    "watch", [torch.Tensor.retain_grad, lambda x: x.register_hook(lambda g: g * 1)]
)
def test_a_hook_on_a_result_that_the_graph_uses_is_warned_about(watch, compiles_autograd, device):
    def function(x):
        hidden = x.sin()
        return hidden, hidden.square().sum()

    fused, x = compiled(function), random(8, device=device)
    with warnings.catch_warnings(), assert_fused():
        warnings.filterwarnings("error", "torch_fuser")
        hidden, loss = fused(x)
        watch(loss)
        loss.backward()
    hidden, loss = fused(x)
    watch(hidden)
    with pytest.warns(UserWarning, match="misses the gradient from that graph's own use"):
        run_backward(loss + hidden.sum(), compiles_autograd)


@pytest.mark.parametrize("step", [1, 2])
def test_a_write_in_the_backward_of_an_unused_result_is_warned_about(step, device):
    def function(x, calls):
        return x.sin()[::step], CountedInBackward.apply(x.cos(), calls)

    x, calls = random(8, device=device), torch.zeros((), device=device)
    with pytest.warns(UserWarning, match="makes all its writes"), assert_fused():
        compiled(function)(x, calls)[0].sum().backward()


def test_compiled_autograd_names_the_tensor_that_it_would_lose(device):
    x, calls = random(8, device=device), torch.zeros((), device=device)
    with assert_fused():
        loss = compiled(lambda x: CountedInBackward.apply(x.cos(), calls).sum())(x)
    with pytest.raises(RuntimeError, match="keeps as an attribute of ctx"):
        run_backward(loss, compiles_autograd=True)


@pytest.mark.parametrize(("number", "breaks"), [(3, False), (True, False), (2.5, True)])
def test_compiled_autograd_takes_the_numbers_that_an_eager_forward_saved(number, breaks, device):
    def forward():
        y = (x * number).sin()
        return (checkpoint(torch.exp, y, use_reentrant=False) if breaks else y / 4).sum()

    x = random(4, 8, device=device)
    (expected,) = torch.autograd.grad(forward(), x)
    for _ in range(2):  # PyTorch watches the first call with a dispatch mode
        x.grad, loss = None, forward()
        with assert_fused():
            run_backward(loss, compiles_autograd=True)
        torch.testing.assert_close(x.grad, expected)


def test_dropout_that_only_compiled_autograd_compiles_is_warned_about(device):
    def forward(use_reentrant):
        return checkpoint(
            lambda x: torch.dropout(x.exp(), 0.5, True), x, use_reentrant=use_reentrant
        )

    x = random(64, device=device)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch_fuser")
        run_backward((y := forward(use_reentrant=False)).sum(), compiles_autograd=True)
    torch.testing.assert_close(x.grad, y)
    with pytest.warns(UserWarning, match="draws other random numbers"):
        run_backward(forward(use_reentrant=True).sum(), compiles_autograd=True)


def test_a_write_that_a_checkpoint_repeats_is_warned_about(device):
    def function(x):
        y = x.sin().sum()
        count.add_(1)
        return y

    x, count = random(8, device=device), torch.zeros((), device=device)
    with assert_fused():
        loss = checkpoint(compiled(function), x, use_reentrant=False)
    with pytest.warns(UserWarning, match="repeats all its writes"):
        loss.backward()
