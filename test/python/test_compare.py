import dataclasses
import json
import math
from unittest import mock

import pytest
import torch
from helpers import assert_fused
from torch.jit._script import script

import torch_fuser
from benchmarks.workloads import rms_norm
from torch_fuser._inspect.measure import Accuracy, StayInFloat64, Timing, are_identical, count_bytes


def test_a_function_forward_and_backward(device, tmp_path):
    x = torch.randn(8, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.randn(64, device=device, dtype=torch.bfloat16)
    with assert_fused():
        forward = torch_fuser.compare(rms_norm, x, weight=weight, backward=False)
        both = torch_fuser.compare(rms_norm, x, weight=weight)
    assert (forward.floor_bytes, both.floor_bytes) == (2 * 1024 + 128, 5 * 1024 + 2 * 128)
    assert (forward["fuser"].launches, both["fuser"].launches) == (1, 2)
    assert forward["eager"].launches > 5
    assert forward["eager"].bytes_moved > 4 * forward["fuser"].bytes_moved
    assert both["fuser"].accurate and 0 < both["fuser"].error < 0.01
    assert x.grad is None

    assert (both.speedup is None) == (device == "cpu") == ("GPU µs" not in str(both))
    assert json.loads(both.to_json())["backends"]["fuser"]["launches"] == 2
    page = both._repr_html_()
    assert "launches</td>" in page and "fuser</th>" in page and '<rect width="80"' in page
    both.plot(tmp_path / "bars.png")
    assert (tmp_path / "bars.png").stat().st_size > 1000


def test_mode_goes_to_torch_compile_or_to_the_function(device):
    class Scaled(torch.nn.Module):
        def forward(self, x, mode):
            return x * len(mode)

    x = torch.randn(8, device=device)
    with mock.patch("torch.compile", wraps=torch.compile) as compile_, assert_fused():
        assert torch_fuser.compare(lambda x: x + 1, x, mode="reduce-overhead")["fuser"].accurate
        assert compile_.call_args_list[0].kwargs["options"] == {"cuda_graphs": True}
        # These two raise unless they get the keyword.
        assert torch_fuser.compare(Scaled(), x, mode="default")["fuser"].accurate
        named = torch_fuser.compare(lambda x, **rest: x * len(rest["mode"]), x, mode="bilinear")
        assert named["fuser"].accurate
    with pytest.raises(ValueError, match=r"unknown mode 'reduce_overhead'\. Valid modes: default"):
        torch_fuser.compare(lambda x: x + 1, x, mode="reduce_overhead")


@pytest.mark.gpu
@pytest.mark.parametrize("grad", [False, True])
def test_both_compilers_replay_cuda_graphs(grad):
    x, weight = torch.randn(8, 64, device="cuda", requires_grad=grad), torch.randn(64).cuda()
    with assert_fused():
        result = torch_fuser.compare(rms_norm, x, weight, inductor=True, mode="reduce-overhead")
    assert all(each.accurate and each.gpu_time.median > 0 for each in result.backends.values())


def test_the_users_state_is_left_alone(device):
    model = torch.nn.Sequential(
        torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout()
    ).to(device)
    x = torch.randn(4, 8, device=device)
    state = torch.get_rng_state()
    with assert_fused(unfused=["matmul", "randint"]):
        comparison = torch_fuser.compare(model, x)
    assert comparison.backward and comparison["fuser"].error is None  # it is random
    assert "aten.mm" in str(comparison)
    assert model[1].num_batches_tracked == 0 and model[0].weight.grad is None
    assert torch.equal(state, torch.get_rng_state())


def test_a_function_that_writes_to_its_argument(device):
    x = torch.ones(16, device=device)
    with assert_fused():
        assert torch_fuser.compare(lambda x: x.mul_(3).sin(), x)["fuser"].accurate
    assert x.eq(1).all()


@dataclasses.dataclass
class Result:
    value: torch.Tensor


@pytest.mark.parametrize(
    "function",
    [lambda x: x.sin_().mul_(3), lambda x: (x.sin_().mul_(3), None)[1], lambda x: Result(x.sin())],
    ids=["returned_argument", "written_argument", "dataclass"],
)
def test_every_kind_of_result_is_checked_and_counted_once(function, device):
    with assert_fused():
        comparison = torch_fuser.compare(function, torch.randn(256, device=device))
    assert comparison["fuser"].accurate and 0 < comparison["fuser"].error < 1e-6
    assert comparison.floor_bytes == 2 * 1024


def test_under_autocast(device):
    module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).to(device)
    with torch.autocast(device, torch.bfloat16), assert_fused(unfused=["matmul"]):
        assert torch_fuser.compare(module, torch.randn(4, 8, device=device))["fuser"].accurate
        assert torch.is_autocast_cache_enabled()


@pytest.mark.gpu
def test_on_a_gpu_with_inductor():
    x, weight = torch.randn(8192, 4096, device="cuda"), torch.randn(4096, device="cuda")
    comparison = torch_fuser.compare(rms_norm, x, weight, inductor=True)
    assert comparison.speedup > 1.5
    assert 0.5 < comparison["fuser"].share_of_floor < 1.1
    assert comparison["fuser"].peak_bytes < comparison["eager"].peak_bytes
    assert comparison["inductor"].launches == comparison["fuser"].launches == 1


@pytest.mark.gpu
def test_a_function_that_cannot_be_captured():
    def function(x):
        return x[x.sin() * 2 > 0]

    assert torch_fuser.compare(function, torch.randn(4096, device="cuda")).speedup > 0


def test_bad_calls_name_the_cause(monkeypatch):
    x = torch.ones(4)
    with pytest.raises(TypeError, match="a function or a module"):
        torch_fuser.compare(x)
    with pytest.raises(TypeError, match="cannot see into a TorchScript module"):
        torch_fuser.compare(script(torch.nn.ReLU()), x)
    with pytest.raises(ValueError, match="no input requires grad"):
        torch_fuser.compare(torch.sin, x, backward=True)
    with pytest.raises(ValueError, match="CUDA or CPU tensors"):
        torch_fuser.compare(torch.sin, x.to("meta"))
    with pytest.raises(ValueError, match="Valid options"):
        torch_fuser.compare(torch.sin, x, options={"fast": True})
    monkeypatch.setenv("TORCH_FUSER_EMULATE", "0")
    with pytest.raises(ValueError, match="TORCH_FUSER_EMULATE=1"):
        torch_fuser.compare(lambda x: x.sin() + 1, x)


def test_accuracy_catches_each_kind_of_wrong_result():
    exact = torch.tensor([1 / 3, 2, math.inf, math.nan], dtype=torch.float64)
    eager = exact.float()

    def share(actual):
        return Accuracy.of([actual], [eager], [exact]).share_of_allowed

    assert share(eager) < 1 < share(eager * 1.0001)
    assert share(exact) == share(eager.nan_to_num()) == share(eager.flip(0)) == math.inf
    counts = [torch.tensor([1, 2])]
    assert Accuracy.of([torch.tensor([1, 3])], counts, counts).error == math.inf


def test_the_reference_stays_in_float64():
    captured = torch.eye(2, dtype=torch.bfloat16)
    with StayInFloat64():
        total = torch.zeros(2)
        total += (torch.full((2,), 0.1, dtype=torch.float64).float() @ captured).to(torch.half)
    assert total.tolist() == [0.1, 0.1]


def test_small_helpers():
    assert count_bytes([torch.ones(3).expand(5, 3), torch.ones(1).expand(0)]) == 12
    assert Timing.of([5, 1, 2, 3, 4]) == Timing(median=3, low=2, high=4)
    assert are_identical([torch.tensor(math.nan)], [torch.tensor(math.nan)])
    assert not are_identical([torch.tensor(0.0)], [torch.tensor(-0.0)])
