"""`Tensor.view(dtype)` inside kernels."""

import itertools

import pytest
import torch
from bitwise import assert_fuses_exactly, assert_same_bits, every_code
from compiling import compiled, results_and_gradients, unfused_ops
from declining import allow_declined
from helpers import assert_fused

from torch_fuser._library import native

NAMES = [name for name in native.supported_dtypes() if name != "bool"]
HALVES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def views(x, names, marks=""):
    lines = [f"%{name} = aten.view.dtype(%x, {name})" for name in names]
    lines += [f"return %{name}" for name in names]
    return torch.ops.fuser.run("\n".join(["fuser 1", f"%x = tensor {marks}", *lines]), [x], [])


@pytest.mark.parametrize(("source", "marks"), zip(NAMES, itertools.cycle(["", "dynamic(0, 1)"])))
def test_every_pair_of_dtypes(source, marks, device):
    data = torch.randint(256, (40, 96), device=device, dtype=torch.uint8)
    x = data.view(getattr(torch, source))
    with assert_fused():
        actual = views(x, NAMES, marks)
    assert_same_bits(actual, [x.view(getattr(torch, name)) for name in NAMES])


@HALVES
def test_packed_data_passes_through_16_bit_floats(dtype, device):
    def function(words, mask):
        x = words.view(dtype)
        chosen = torch.where(mask, x, x.flip(0))
        return x.t().contiguous(), torch.cat([x, chosen], 1), chosen.view(torch.int16) + 1

    words = every_code(torch.int16, device).view(256, 256)
    assert_fuses_exactly(function, words, torch.rand(256, 256, device=device) < 0.5)


@HALVES
def test_the_bits_of_every_16_bit_float(dtype, device):
    def function(x):
        return x.view(torch.int16) & 0x7FFF, torch.cat([x[1:], x]).view(torch.uint8) + 1

    assert_fuses_exactly(function, every_code(dtype, device))


@HALVES
def test_it_rounds_for_every_reader(dtype, device):
    def function(x):
        y = x * 1.7
        return y.view(torch.int16) >> 1, y.float() + 1

    assert_fuses_exactly(function, torch.randn(500, device=device).to(dtype), launches=1)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_stochastic_rounding_is_one_kernel(dynamic, device):
    def function(x, noise):
        return (((x * 3).view(torch.int32) + noise) & -65536).view(torch.float32).bfloat16()

    noise = torch.randint(65536, (9, 50), device=device, dtype=torch.int32)
    x = torch.randn(9, 50, device=device)
    assert_fuses_exactly(function, x, noise, launches=1, dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_other_widths_between_fused_ops(dynamic, device):
    def function(x):
        words = (x * 9).to(torch.float8_e4m3fn).view(torch.int32)
        return (words ^ 0x01020304).view(torch.int16) + 1

    assert_fuses_exactly(function, torch.randn(6, 40, device=device), launches=1, dynamic=dynamic)


def test_memory_at_another_width_is_loaded_in_vectors(device):
    def function(data, scale):
        return data.view(torch.int32) + scale * 2

    data = torch.randint(256, (8, 64), device=device, dtype=torch.uint8)
    scale = torch.ones(8, 1, device=device, dtype=torch.int32)
    assert_fuses_exactly(function, data, scale, launches=1, unfused=["view"])


def test_a_returned_view_aliases_its_input(device):
    x = torch.randn(16, device=device)
    with assert_fused(1):
        view, _ = compiled(lambda x: (x.view(torch.int32), x.view(torch.int32) + 1))(x)
    assert view.data_ptr() == x.data_ptr() and view.dtype == torch.int32


@pytest.mark.parametrize("dtype", [torch.int32, torch.int16, torch.int64], ids=str)
def test_a_write_through_a_view(dtype, device):
    def function(x):
        x.view(dtype)[1:].bitwise_and_(0x3F3F)
        return x * 2

    actual = torch.randn(4, 16, device=device)
    eager = actual.clone()
    with assert_fused(unfused=["view"]):
        result = compiled(function)(actual)
    assert_same_bits([result, actual], [function(eager), eager])


def test_gradients_pass_beside_it(device):
    def function(x):
        power = (x.detach().view(torch.int32) & 0x7F800000).view(torch.float32)
        return x / power

    inputs = [torch.randn(5, 24, device=device, requires_grad=True)]
    with assert_fused(2):
        actual = results_and_gradients(compiled(function), inputs)
    assert_same_bits(actual, results_and_gradients(function, inputs))


def test_a_program_with_gradients_may_hold_one(device):
    program = """fuser 1
        %x = tensor
        %bits = aten.view.dtype(%x, int32)
        %low = aten.bitwise_and.Scalar(%bits, 7)
        %y = aten.mul.Tensor(%x, %low)
        return %y"""
    x = torch.randn(24, device=device, requires_grad=True)
    with assert_fused():
        (gradient,) = torch.autograd.grad(torch.ops.fuser.run(program, [x], [])[0].sum(), x)
    assert torch.equal(gradient, (x.detach().view(torch.int32) & 7).float())


def test_a_view_as_bool_stays_in_pytorch():
    data = torch.empty(64, device="meta", dtype=torch.uint8)
    report_ops = unfused_ops(lambda x: (x + 1).view(torch.bool).float(), data)
    assert set(report_ops) <= {"aten.view.dtype"}
    with pytest.raises(RuntimeError, match="does not view as bool"):
        views(torch.zeros(4, dtype=torch.uint8), ["bool"])


@pytest.mark.parametrize(
    "cut", [lambda x: x[0, 0], lambda x: x[:, :3], torch.t], ids=["0", "odd", "t"]
)
def test_what_eager_refuses_is_refused(cut, device):
    with pytest.raises(RuntimeError, match="to view"), allow_declined():
        views(cut(torch.zeros(4, 4, device=device)), ["int64"])
