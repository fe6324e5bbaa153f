"""fuser::run and fuser::run_ as PyTorch ops: arguments, results, writes, autograd and failures."""

import re

import pytest
import torch
from helpers import DEVICE, assert_fused, run_python

import torch_fuser

run, run_, interpret = torch.ops.fuser.run, torch.ops.fuser.run_, torch.ops.fuser._interpret

BIAS_GELU = """
fuser 1
%x = tensor
%bias = tensor
%scale = float
%sum = aten.add.Tensor(%x, %bias, alpha=%scale)
%y = aten.gelu.default(%sum, approximate="tanh")
return %y
"""

APPEND = """
fuser 1
%cache = written tensor
%keys = tensor
%start = int dynamic
%length = aten.sym_size.int(%keys, 1)
%end = scalar.add(%start, %length)
%slot = aten.slice.Tensor(%cache, 1, %start, %end)
write %slot = %keys
return %slot
"""


def bias_gelu(x, bias, scale):
    return torch.nn.functional.gelu(x + bias * scale, approximate="tanh")


@pytest.fixture(params=["kernels", "interpreter"])
def call(request):
    """Both ways of running a program, which must agree."""

    def through_kernels(*arguments):
        with assert_fused():
            return run_(*arguments)

    return through_kernels if request.param == "kernels" else interpret


def test_a_float_is_an_argument_of_one_kernel(device):
    x, bias = torch.randn(5, 16, device=device), torch.randn(16, device=device)
    run(BIAS_GELU, [x, bias], [0.5])
    compiles = torch_fuser.stats().compiles
    for scale in (2.0, 3):
        with assert_fused(launches=1):
            (y,) = run(BIAS_GELU, [x, bias], [scale])
        torch.testing.assert_close(y, bias_gelu(x, bias, scale))
    assert torch_fuser.stats().compiles == compiles


def test_results_are_fresh_and_laid_out_as_asked(call, device):
    x = torch.randn(3, 4, device=device)
    program = """fuser 1
        %x = tensor
        %t = aten.t.default(%x)
        %y = aten.neg.default(%t)
        return %x
        return %t
        return %y
        return %y
        return %y float64 order(0, 1)"""
    results = call(program, [], [x], [])
    for result, expected in zip(results, [x, x.t(), -x.t(), -x.t(), -x.t().double()], strict=True):
        assert torch.equal(result, expected)
    assert [result.stride() for result in results] == [(4, 1), (1, 4), (1, 4), (1, 4), (3, 1)]
    assert len({tensor.data_ptr() for tensor in [x, *results]}) == 6


def test_a_write_touches_only_its_view_and_reads_see_the_old_values(call, device):
    cache = torch.randn(2, 8, device=device)
    for start in (0, 3, 5):
        keys, expected = torch.randn(2, 3, device=device), cache.clone()
        version = cache._version
        (old,) = call(APPEND, [cache], [keys], [start])
        assert torch.equal(old, expected[:, start : start + 3])
        expected[:, start : start + 3] = keys
        assert torch.equal(cache, expected)
        assert cache._version > version


def test_two_writes_can_swap_tensors(call, device):
    a, b = torch.zeros(4, device=device), torch.ones(4, device=device)
    swap = "fuser 1\n%a = written tensor\n%b = written tensor\nwrite %a = %b\nwrite %b = %a"
    call(swap, [a, b], [], [])
    assert (a.tolist(), b.tolist()) == ([1] * 4, [0] * 4)


TRAINING_NORM = """fuser 1
%both = written tensor
%x = tensor
%mean, %var = aten.unbind.int(%both)
%y = aten.{}.default(%x, None, None, %mean, %var, True, 0.25, 1e-05, False)
return %y
return %mean"""


@pytest.mark.parametrize("norm", ["batch_norm", "instance_norm"])
def test_a_norm_updates_its_running_statistics_like_a_write(call, device, norm):
    x, both = torch.randn(3, 4, 5, device=device), torch.rand(2, 4, device=device)
    before, expected = both.clone(), both.clone()
    y, old_mean = call(TRAINING_NORM.format(norm), [both], [x], [])
    torch.testing.assert_close(
        y, getattr(torch, norm)(x, None, None, *expected, True, 0.25, 1e-5, False)
    )
    torch.testing.assert_close(both, expected)
    assert torch.equal(old_mean, before[0])
    with pytest.raises(RuntimeError, match=r"line 5.*updates running_mean in place"):
        run(TRAINING_NORM.format(norm).replace("written ", ""), [both, x], [])


def test_a_program_without_tensors_runs_on_the_device_that_it_names(call, device):
    program = f'fuser 1\n%n = int\n%y = aten.arange.default(%n, device="{device}")\nreturn %y'
    (y,) = call(program, [], [], [5])
    assert (y.tolist(), y.device.type) == ([0, 1, 2, 3, 4], device)


@pytest.mark.parametrize("a, b", [(7, 2), (-7, 2), (7.5, -2), (-3, 0.5)])
def test_scalar_arithmetic_is_pythons(call, device, a, b):
    expected = {"add": a + b, "sub": a - b, "mul": a * b, "truediv": a / b, "floordiv": a // b}
    expected |= {"mod": a % b, "min": min(a, b), "max": max(a, b)}
    lines = ["fuser 1", "%x = tensor", f"%a = {type(a).__name__}", f"%b = {type(b).__name__}"]
    lines += [f"%{op} = scalar.{op}(%a, %b)" for op in expected]
    lines += [f"%x{op} = aten.mul.Tensor(%x, %{op})" for op in expected]
    lines += [f"return %x{op}" for op in expected]
    results = call("\n".join(lines), [], [torch.ones(1, device=device)], [a, b])
    assert [result.item() for result in results] == list(expected.values())


def test_the_default_dtype_is_followed(call, device):
    program = "fuser 1\n%x = tensor\n%y = aten.div.Tensor(%x, 2)\nreturn %y"
    x = torch.arange(4, device=device)
    assert call(program, [], [x], [])[0].dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert call(program, [], [x], [])[0].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_kernels_and_the_interpreter_draw_the_same_numbers(device):
    program = "fuser 1\n%seed = tensor\n%y = fuser.uniform.default(%seed, [99, 37], 5)\nreturn %y"
    seed = torch.tensor([-(2**62) - 12345], device=device)
    with assert_fused():
        (y,) = run(program, [seed], [])
    assert torch.equal(y, torch.ops.fuser.uniform(seed, [99, 37], 5))
    assert not torch.equal(y, torch.ops.fuser.uniform(seed, [99, 37], 6))
    assert y.min() >= 0 and y.max() < 1 and abs(y.mean() - 0.5) < 0.02


def test_uniform_is_philox():
    # The known answer of Philox4x32-10 for a counter and a key of zeros.
    words = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    drawn = torch.ops.fuser.uniform(torch.tensor(0), [4])
    assert drawn.tolist() == [(word >> 8) / 2**24 for word in words]


def test_gradients_flow_through_a_direct_call(device):
    x = torch.randn(3, 4, device=device, dtype=torch.float64, requires_grad=True)
    bias = torch.randn(4, device=device, dtype=torch.float64, requires_grad=True)
    fn = lambda x, bias: run(BIAS_GELU, [x, bias], [0.5])[0]  # noqa: E731
    assert torch.autograd.gradcheck(fn, (x, bias), check_forward_ad=True)
    with torch.no_grad(), assert_fused():
        assert not fn(x, bias).requires_grad


def test_vmap_goes_through_the_interpreter(device):
    x, bias = torch.randn(3, 4, device=device), torch.randn(4, device=device)
    y = torch.vmap(lambda row: run(BIAS_GELU, [row, bias], [0.5])[0])(x)
    torch.testing.assert_close(y, bias_gelu(x, bias, 0.5))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ((BIAS_GELU, [1], [0.5]), "fuser::run: the program takes 2 tensors, but 1 was given"),
        ((BIAS_GELU, [1, 1], []), "fuser::run: the program takes 1 scalar, but 0 were given"),
        ((BIAS_GELU, [1, 1], [True]), "fuser::run: scalars[0] must be of type float"),
        ((APPEND, [1, 1], [0]), "the program has written tensors, so call fuser::run_"),
        (("fuser 1\nreturn %x", [], []), "line 2, column 8: '%x' is not defined"),
        (("fuser 9", [], []), "version 9, which is newer"),
        (
            ('fuser 1\n%x = tensor\n%y = aten.softmax.int(%x, "a")', [1], []),
            "aten.softmax.int takes int for 'dim', but was given \"a\"",
        ),
    ],
)
def test_wrong_arguments_are_named(device, arguments, message):
    program, sizes, scalars = arguments
    with pytest.raises(RuntimeError, match=re.escape(message)):
        run(program, [torch.ones(size, device=device) for size in sizes], scalars)


def test_a_fault_of_the_callers_raises_as_in_eager(device):
    before = torch_fuser.stats()
    with pytest.raises(RuntimeError, match=r"size of tensor a \(3\) must match"):
        run(BIAS_GELU, [torch.ones(3, device=device), torch.ones(4, device=device)], [1.0])
    assert torch_fuser.stats() == before


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU it ends the process's context, as in eager")
def test_an_index_out_of_range_raises():
    program = "fuser 1\n%w = tensor\n%i = tensor\n%y = aten.embedding.default(%w, %i)\nreturn %y"
    with pytest.raises(IndexError, match="index 5 is out of bounds"):
        run(program, [torch.ones(5, 4), torch.tensor([0, 5])], [])


def test_many_programs_fit_in_a_bounded_cache():
    x = torch.zeros(1)
    for number in [*range(5000), 0]:
        program = f"fuser 1\n%x = tensor\n%y = aten.add.Tensor(%x, {number})\nreturn %y"
        assert interpret(program, [], [x], [])[0].item() == number


@pytest.mark.parametrize(
    "header, mark, rounds", [("", "", False), ("", "rounded", True), ("rounding eager", "", True)]
)
def test_an_intermediate_is_rounded_only_on_request(device, header, mark, rounds):
    program = f"""fuser 1
        {header}
        %x = tensor
        %big = {mark} aten.add.Tensor(%x, 1024)
        %y = aten.sub.Tensor(%big, 1024)
        return %y"""
    x = torch.ones(8, device=device, dtype=torch.bfloat16)
    with assert_fused():
        (y,) = run(program, [x], [])
    assert y.tolist() == [0 if rounds else 1] * 8


BROKEN_COMPILER = """
import warnings, torch, torch_fuser
program = "fuser 1\\n%x = written tensor\\n%y = aten.add.Tensor(%x, 1)\\nwrite %x = %y"
x = torch.zeros(3, 9)[:, 1:]
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(3):
        torch.ops.fuser.run_(program, [x], [], [])
assert x.eq(3).all() and torch_fuser.stats().fallbacks == 3
(warning,) = caught
print(warning.message)
"""


def test_a_failure_of_ours_warns_once_and_saves_a_script_that_repeats_it(tmp_path):
    broken = {"CXX": "false", "TORCH_FUSER_EMULATE": "1", "TORCH_FUSER_CACHE_DIR": str(tmp_path)}
    warning = run_python(
        "-c", BROKEN_COMPILER, TORCH_FUSER_STRICT="0", TMPDIR=str(tmp_path), **broken
    )
    (script,) = tmp_path.glob("*.py")
    assert "so PyTorch runs its ops" in warning and str(script) in warning
    assert 'tensor(torch.float32, [3, 8], [9, 1], 1, "cpu")' in script.read_text()
    with pytest.raises(AssertionError, match="torch_fuser failed on this program"):
        run_python(script, **broken)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_nextafter_of_every_16_bit_float(dtype, device):
    program = "fuser 1\n%x = tensor\n%to = tensor\n%y = aten.nextafter.default(%x, %to)\nreturn %y"
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    to = torch.tensor([[-torch.inf], [-0.0], [1], [torch.inf], [torch.nan]]).to(x)
    with assert_fused():
        (actual,) = torch.ops.fuser.run(program, [x, to], [])
    expected = torch.nextafter(x, to)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    moved = (x != to) & ~expected.isnan()
    assert torch.equal(actual.signbit()[moved], expected.signbit()[moved])
