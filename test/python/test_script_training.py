"""Scripted and traced graphs train with fused kernels both ways, and follow autocast."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, random, results_and_gradients, saved_tensors
from declining import expect_declined
from helpers import ROOT, assert_accurate, assert_fused, to_float64
from scripting import IGNORED_WARNINGS, convert, fusing, last_kinds, optimize  # noqa: F401
from torch import Tensor, nn

import torch_fuser
from benchmarks.script_training import FORMULAS, rms_norm

pytestmark = [*IGNORED_WARNINGS, pytest.mark.usefixtures("fusing")]
BOTH_WAYS = pytest.mark.parametrize("how", ["script", "trace"])


def optimized(how, fn, inputs):
    return optimize(convert(how, fn, tuple(inputs)), *inputs)


def exact_rms_norm(x, weight):
    return weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


@contextlib.contextmanager
def aten_ops():
    """The ops that PyTorch runs in the block. Fused kernels allocate without the dispatcher."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name for event in profile.events() if event.name.startswith("aten::")]


@BOTH_WAYS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", list(FORMULAS))
def test_a_formula_is_one_kernel_each_way(name, dtype, how, device):
    formula, ranks = FORMULAS[name]
    inputs = [random(*(6, 64)[-rank:], device=device, dtype=dtype) for rank in ranks]
    fused = optimized(how, formula, inputs)
    assert_like_eager(formula, inputs, fused, exact_rms_norm if formula is rms_norm else None)

    gradient = torch.randn_like(formula(*inputs))
    with aten_ops() as unfused, expect_declined(0):
        with assert_fused(launches=1):
            y = fused(*inputs)
        launches = torch_fuser.stats().launches
        torch.autograd.grad(y, inputs, gradient)
    assert torch_fuser.stats().launches - launches in (1, 2)  # the second adds partial sums
    assert (unfused, last_kinds()) == ([], ["fuser::run"])
    assert list(map(id, saved_tensors(fused, *inputs))) == list(map(id, inputs))


@BOTH_WAYS
def test_a_norm_may_divide_a_sum_by_a_size(how, device):
    def fn(x: Tensor, weight: Tensor) -> Tensor:
        return weight * x * torch.rsqrt((x * x).sum(-1, keepdim=True) / x.size(-1) + 1e-6)

    def inputs(width):
        return [random(6, width, device=device), random(width, device=device)]

    fused = optimized(how, fn, inputs(64))
    with expect_declined(0):
        for width in 64, 40:
            assert_like_eager(fn, inputs(width), fused)


def centred_norm(x: Tensor, gain: Tensor) -> Tensor:
    centred = x - x.mean(1, keepdim=True)
    return gain * centred * (centred.square().mean(1, keepdim=True) + 1e-5).rsqrt()


def test_broadcasting_and_what_requires_grad_may_change(device):
    def inputs(shapes, flags=(True, True)):
        return [random(*shape, device=device, grad=flag) for shape, flag in zip(shapes, flags)]

    first, second = [(2, 6, 5), (1, 6, 1)], [(1, 6, 1), (3, 6, 4)]
    fused = optimized("script", centred_norm, inputs(first))
    with expect_declined(0):
        for arguments in inputs(first), inputs(second), inputs(first, (False, True)):
            assert_like_eager(centred_norm, arguments, fused)


def test_new_sizes_stop_compiling(device):
    def step(rows, width):
        inputs = [random(rows, width, device=device), random(width, device=device)]
        assert_like_eager(centred_norm, inputs, fused)
        return torch_fuser.stats().compiles + torch_fuser.stats().disk_hits

    fused = optimized("script", centred_norm, [random(5, 72, device=device)] * 2)
    counts = [step(17 + number, 72 + 8 * number) for number in range(16)]
    assert counts[-1] - counts[1] <= 4  # longer rows get other schedules


@BOTH_WAYS
def test_a_model_trains_after_calls_without_gradients(how, device):
    layers = nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()
    model, x = nn.Sequential(*layers).to(device), random(3, 4, device=device)
    with torch.no_grad():
        fused = optimized(how, model, [x])
    leaves = [x, *model.parameters()]
    with assert_fused(launches=2), expect_declined(0):
        y = fused(x)
    with assert_fused(), expect_declined(0):
        found = torch.autograd.grad(y.square().sum(), leaves)
    torch.testing.assert_close(found, torch.autograd.grad(model(x).square().sum(), leaves))


def test_dropout_draws_the_same_mask_in_backward(device):
    def fn(x: Tensor) -> Tensor:
        return F.dropout(x * 3, 0.25)

    x = torch.ones(32, 32, device=device, requires_grad=True)
    fused = optimized("script", fn, [x])
    with assert_fused(launches=2):
        y = fused(x)
        (gradient,) = torch.autograd.grad(y, x, torch.ones_like(y))
    assert gradient.unique().tolist() == pytest.approx([0, 4])
    assert torch.equal(gradient != 0, y != 0)


def test_the_graph_may_write_to_what_a_region_read(device):
    def fn(x: Tensor, state: Tensor) -> Tensor:
        y = (x + state).sigmoid() * 2
        state.add_(1)
        return y

    def train(fn):
        state = torch.zeros(8, device=device)
        return torch.autograd.grad(fn(x, state).sum() + fn(x, state).sum(), x), state

    x = random(4, 8, device=device)
    fused = optimized("script", fn, [x, torch.zeros(8, device=device)])
    with assert_fused():
        torch.testing.assert_close(train(fused), train(fn))


def test_gradients_stop_where_the_graph_stops_them(device):
    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        y = x.sin() * x.detach()
        with torch.no_grad():
            scale = y.exp() + 1
        return y * scale, scale

    inputs = [random(4, 8, device=device)]
    fused = optimized("script", fn, inputs)
    assert [result.requires_grad for result in fused(*inputs)] == [True, False]
    torch.testing.assert_close(*(results_and_gradients(each, inputs) for each in (fused, fn)))


def test_the_graph_may_ask_for_the_gradient_of_an_intermediate(device):
    def fn(x: Tensor) -> Tensor:
        h = x.sum(0).sin()
        (gradient,) = torch.autograd.grad([(h * h).sum()], [h])
        assert gradient is not None
        return gradient

    x = random(4, 8, device=device)
    scripted = convert("script", fn, [x])
    for _ in range(2):
        torch.testing.assert_close(scripted(x), fn(x))


def test_a_graph_on_the_cpu_keeps_pytorchs_own_autodiff(monkeypatch):
    monkeypatch.delenv("TORCH_FUSER_EMULATE", raising=False)
    inputs = [random(4, 8, device="cpu")] * 2
    fused = optimized("script", centred_norm, inputs)
    fused(*inputs)
    assert "prim::DifferentiableGraph" in str(torch.jit.last_executed_optimized_graph())


def ops_with_rules(x: Tensor, weight: Tensor, target: Tensor) -> list[Tensor]:
    """Between them, a CPU and a GPU have a rule of each kind here, also for parts of an op."""
    y = (x @ weight).relu() + 1
    results = [F.pad(y, (1, 1), "reflect"), y.square(), y.rsqrt(), y.prod(-1), y.sum(), y.tanh()]
    results += [F.layer_norm(y, [8], weight[0]), y.softmax(-1), torch.cat([y, x])]
    results += [F.mse_loss(y, y.flip(0)), F.cross_entropy(y[0], target), torch.addcmul(x, y, y)]
    return results


@pytest.fixture(params=[True, False], ids=["with its own casts", "without"])
def graph_autocast(request):
    """TorchScript adds casts of its own to a graph, by other rules than eager's."""
    before = torch._C._jit_set_autocast_mode(request.param)
    nnc = torch._C._jit_can_fuse_on_gpu()
    torch._C._jit_override_can_fuse_on_gpu(False)  # NNC knows no rules, so it is no reference
    yield
    torch._C._jit_override_can_fuse_on_gpu(nnc)
    torch._C._jit_set_autocast_mode(before)


@BOTH_WAYS
def test_autocast_holds_for_each_op_and_only_while_it_is_on(how, device, graph_autocast):
    inputs = [random(*shape, device=device, grad=False) for shape in ((2, 4, 8), (8, 8))]
    inputs.append(torch.arange(4, device=device))
    fused, unfused = (convert(how, ops_with_rules, tuple(inputs)) for _ in range(2))
    exact = ops_with_rules(*to_float64(inputs))
    for dtype in torch.bfloat16, None, torch.float16:
        with torch.autocast(device, dtype, enabled=dtype is not None):
            optimize(fused, *inputs)
            with assert_fused():
                found = fused(*inputs)
            torch_fuser.disable()
            assert_accurate(found, unfused(*inputs), exact)
            torch_fuser.enable()


@BOTH_WAYS
def test_training_under_autocast(how, device):
    def fn(x: Tensor, weight: Tensor) -> Tensor:
        y = F.gelu(x @ weight)
        return F.mse_loss(F.layer_norm(y, [8], weight[0]), y.square())

    inputs = [random(4, 8, device=device), random(8, 8, device=device)]
    fused = convert(how, fn, tuple(inputs))
    with torch.autocast(device, torch.bfloat16):
        optimize(fused, *inputs)
        with assert_fused(), expect_declined(0):
            found = results_and_gradients(fused, inputs)
        eager = results_and_gradients(fn, inputs)
    assert_accurate(found, eager, results_and_gradients(fn, to_float64(inputs)))


class Norm(nn.Module):
    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(x, weight)


@pytest.mark.slow
def test_training_from_cpp(tmp_path, device):
    convert("script", Norm(), ()).save(tmp_path / "norm.pt")
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    prefixes = f"-DCMAKE_PREFIX_PATH={torch_fuser.cmake_prefix_path}"
    subprocess.run([cmake, "-S", ROOT / "test/train", "-B", tmp_path, prefixes], check=True)
    subprocess.run([cmake, "--build", tmp_path], check=True)
    printed = subprocess.check_output([tmp_path / "train", tmp_path / "norm.pt", device], text=True)
    forward, backward, difference = map(float, printed.split())
    assert forward == 1 and backward in (1, 2) and difference < 1e-4
    assert "libpython" not in subprocess.check_output(["ldd", tmp_path / "train"], text=True)
