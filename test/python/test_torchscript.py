"""The TorchScript pass, from Python and from C++."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fault_cases import CASES
from helpers import ROOT, assert_fused, assert_same_layout, run_python
from scripting import IGNORED_WARNINGS, convert, fusing, last_kinds, optimize  # noqa: F401
from torch import Tensor, nn
from torch.jit._freeze import freeze
from torch.jit._script import script
from torch.jit._serialization import load
from torch.jit._trace import trace
from torch.utils._pytree import tree_leaves

import torch_fuser

pytestmark = [*IGNORED_WARNINGS, pytest.mark.usefixtures("fusing")]


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    h = x.float()
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return weight * h.to(x.dtype)


def rope(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q = (q * 2).transpose(1, 2)
    half = q.shape[-1] // 2
    return q * cos + torch.cat((-q[..., half:], q[..., :half]), dim=-1) * sin


@pytest.mark.parametrize("how", ["script", "trace"])
def test_rms_norm_is_one_kernel_for_any_shape(how, device):
    def inputs(*shape):
        return [torch.randn(size, device=device).bfloat16() for size in (shape, shape[-1:])]

    fn = optimize(convert(how, rms_norm, inputs(4, 64)), *inputs(4, 64))
    for x, weight in (inputs(4, 64), inputs(2, 3, 40)):
        with assert_fused(launches=1):
            y = fn(x, weight)
        assert last_kinds() == ["fuser::run"]
        torch.testing.assert_close(y, rms_norm(x, weight))


@pytest.mark.parametrize("how", ["script", "trace"])
def test_arithmetic_on_sizes_does_not_cut_a_region(how, device):
    def inputs(width):
        shapes = [(2, 5, 3, width), (5, width), (5, width)]
        return [torch.randn(shape, device=device) for shape in shapes]

    fn = optimize(convert(how, rope, inputs(8)), *inputs(8))
    for arguments in (inputs(8), inputs(12)):
        with assert_fused():
            y = fn(*arguments)
        assert last_kinds() == ["fuser::run"]
        torch.testing.assert_close(y, rope(*arguments), check_stride=True)


def test_a_new_dtype_reaches_the_same_graph(device):
    x, weight = torch.randn(4, 16, device=device), torch.randn(16, device=device)
    fn = optimize(script(rms_norm), x.half(), weight.half())
    with assert_fused():
        torch.testing.assert_close(fn(x.double(), weight), rms_norm(x.double(), weight))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)
        self.head, self.last = nn.Linear(4, 8), nn.LayerNorm(4)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        gate, up = self.head(F.relu(y, inplace=True).mean((2, 3))).chunk(2, -1)
        return self.last(F.silu(gate) * up)


@pytest.mark.parametrize("how", ["script", "trace", "frozen", "loaded"])
def test_modules(how, device):
    model, x = Block().to(device).eval(), torch.randn(3, 4, 5, 6, device=device)
    converted = convert("trace" if how in ("trace", "loaded") else "script", model, x)
    if how == "frozen":
        converted = freeze(converted)
    if how == "loaded":
        converted = load(io.BytesIO(converted.save_to_buffer()))
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        optimize(converted, x)
        with assert_fused():
            torch.testing.assert_close(converted(x), model(x))
    assert not {"aten::relu_", "aten::silu", "aten::mean", "aten::layer_norm"} & set(last_kinds())


def test_control_flow(device):
    def fn(x: Tensor, steps: int, flag: bool) -> Tensor:
        y = x * 2 + 1
        for step in range(steps):
            y = torch.tanh(y) + step if flag else (y - x).relu()
        return y * y

    x = torch.randn(3, 8, device=device)
    scripted = optimize(script(fn), x, 2, True)
    for steps, flag in [(2, True), (3, False), (0, True)]:
        with assert_fused():
            torch.testing.assert_close(scripted(x, steps, flag), fn(x, steps, flag))
    assert not {"aten::tanh", "aten::relu"} & set(last_kinds())


def test_writes_are_seen_through_every_alias(device):
    def fn(x: Tensor) -> list[Tensor]:
        before = x * 2
        row = x[0]
        x.add_(1)
        y = row + before
        same = y.contiguous().float()
        same.mul_(3)
        pieces = [y]
        pieces.append(row - 1)
        return [y + 1, torch.stack([pieces[0][0], pieces[1]]), row]

    x = torch.randn(3, 8, device=device)
    scripted = optimize(script(fn), x.clone())
    mine, theirs = x.clone(), x.clone()
    with assert_fused():
        results = scripted(mine)
    torch.testing.assert_close([*results, mine], [*fn(theirs), theirs])
    assert results[-1].data_ptr() == mine.data_ptr()


def test_equal_dropouts_draw_different_masks_that_follow_the_seed(device):
    def fn(x: Tensor) -> tuple[Tensor, Tensor]:
        return F.dropout(x * 3, 0.25), F.dropout(x * 3, 0.25)

    x = torch.ones(64, 64, device=device)
    scripted = optimize(script(fn), x)
    torch.manual_seed(1)
    with assert_fused():
        first, second = scripted(x)
    assert "aten::dropout" not in last_kinds()
    assert first.unique().tolist() == pytest.approx([0, 4])
    assert first.mean().item() == pytest.approx(3, abs=0.15)
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(scripted(x)[0], first)


def test_the_switch_leaves_everything_as_it_was(device, monkeypatch):
    def launches():
        x, before = torch.randn(4, device=device), torch_fuser.stats().launches
        optimize(trace(lambda x: x.sin() + 1, x), x)
        return torch_fuser.stats().launches - before

    with torch_fuser.enabled():
        pass
    assert launches() > 0
    torch_fuser.disable()
    assert launches() == 0
    with torch_fuser.enabled():
        assert torch._C._jit_texpr_fuser_enabled()
        assert launches() > 0
    assert launches() == 0

    torch_fuser.enable()
    monkeypatch.delenv("TORCH_FUSER_EMULATE", raising=False)
    optimize(trace(lambda x: x.sin() + 1, torch.ones(4)), torch.ones(4))
    assert "fuser::run" not in last_kinds()


def fault_case(case):
    quick = case.kind in ("layout", "dtype", "mutation")
    return pytest.param(case, id=case.name, marks=[] if quick else [pytest.mark.slow])


NOT_TRACEABLE = {
    "python_number_changes": "a trace takes only tensors",
    "sign_of_zero": "TorchScript merges the constants 0.0 and -0.0 before any pass runs",
}


@pytest.mark.parametrize("case", [fault_case(c) for c in CASES if c.name not in NOT_TRACEABLE])
def test_fault_cases(case, device):
    """The reference is the unoptimized trace, which may hold sizes of the call it came from."""
    (fn, calls), (_, references), (_, spare) = (case.build(device) for _ in range(3))
    traced = optimize(trace(fn, spare[0], check_trace=False), *spare[0])
    unoptimized = trace(fn, spare[0], check_trace=False)
    with assert_fused():
        for inputs, reference_inputs in zip(calls, references, strict=True):
            with torch.jit.optimized_execution(False):
                expected = unoptimized(*reference_inputs)
            found = traced(*inputs)
            assert_same_layout(found, expected)
            torch.testing.assert_close(
                (found, inputs), (expected, reference_inputs), equal_nan=True
            )
            assert shared_storage(found, inputs) == shared_storage(expected, reference_inputs)


def shared_storage(results, inputs):
    storages = [tensor.untyped_storage().data_ptr() for tensor in inputs if tensor.numel()]
    return [tensor.untyped_storage().data_ptr() in storages for tensor in tree_leaves(results)]


def test_serving_from_cpp(tmp_path, device):
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    example = ROOT / "examples/serve"
    run_python(example / "export_model.py", tmp_path / "model.pt")
    prefixes = f"-DCMAKE_PREFIX_PATH={torch_fuser.cmake_prefix_path}"
    subprocess.run([cmake, "-S", example, "-B", tmp_path, prefixes], check=True)
    subprocess.run([cmake, "--build", tmp_path], check=True)
    printed = subprocess.check_output(
        [tmp_path / "serve", tmp_path / "model.pt", device], text=True
    )
    launches, difference = (float(line.split(": ")[1]) for line in printed.splitlines())
    assert launches >= 1 and difference < 1e-4
    assert "libpython" not in subprocess.check_output(["ldd", tmp_path / "serve"], text=True)
