"""torch_fuser.Fusion as a user meets it: its ops, its errors, its examples and its manual."""

import doctest
import gc
import runpy

import pytest
import torch
import torch.nn.functional as F
from by_hand import Trial
from helpers import ROOT, assert_fused

from torch_fuser import Fusion


@pytest.fixture
def f(device):
    return Trial(device)


def check_formula(f, formula, *examples):
    for value in formula(*map(f.given, examples)):
        f.output(value)
    f.inline_most()
    f.check(formula)


# ---- Ops


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
def test_pointwise_ops(f, dtype):
    def formula(x, y):
        unary = ["abs", "sqrt", "rsqrt", "exp", "log", "erf", "sin", "cos", "tan", "tanh"]
        return (
            *(getattr(x, name)() for name in unary),
            *(x + y, x - y, x * y, x / y, x**y, -x, x.maximum(y), x.minimum(y)),
            *(2 + x, 2 - x, 0.5 * x, 3 / x, 2**x, x < y, x <= y, x > 2, x >= 2, x == y, x != y),
            *((x > 1) & (y > 1), (x > 1) | (y > 1), (x > 1) ^ (y > 1), ~(x > 1)),
            *(x.where(x > y, y), x.where(x > y, 0.5), x.to(torch.float16), x.to(torch.bool)),
        )

    check_formula(f, formula, torch.randint(1, 5, (3, 4)).to(dtype), torch.arange(1, 5).to(dtype))


def test_dtypes_are_promoted_as_in_pytorch(f):
    def formula(half, integer, byte, flag, scalar):
        mixed = (half + integer, integer * byte, byte + flag, flag + 1, half * scalar)
        return (*mixed, integer + scalar, integer * 0.5, flag.sum(), byte.sum(0), half == 0.1)

    check_formula(
        f,
        formula,
        torch.tensor([0.1, 2, 3], dtype=torch.float16),
        torch.tensor([4, -5, 6], dtype=torch.int32),
        torch.tensor([200, 100, 7], dtype=torch.uint8),
        torch.tensor([True, False, True]),
        torch.tensor(1.5, dtype=torch.float64),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reductions_and_movement(f, dtype):
    def formula(x):
        return (
            *(x.sum(), x.sum((0, -1), keepdim=True), x.prod(1), x.amax(0), x.amin((1, 2))),
            *(x.reshape(-1, 6), x.permute(2, 0, 1), x.transpose(-1, 0), x.flip(0, 2), x.clone()),
            *(x[1], x[..., -1], x[:, None, 1:], x[..., 1::2], x[:, :1].expand(2, -1, 5, -1)),
            *(x.repeat(2, 1, 2, 1), x.repeat_interleave(3, 1), x[:, 2:1], x[:, :0].sum(1)),
        )

    check_formula(f, formula, torch.randint(-3, 4, (2, 3, 4)).to(dtype))


def test_pad_and_cat(f):
    x, y = f.random(3, 4), f.given(torch.arange(6).reshape(3, 2))
    f.output(f.cat([x, y, x], -1).pad([2, -1, 0, 1], 1.5))
    f.check(lambda x, y: F.pad(torch.cat([x, y, x], -1), [2, -1, 0, 1], value=1.5))


def test_an_input_or_a_value_that_is_read_again_can_be_an_output(f):
    check_formula(f, lambda x: (x, x, y := x.sum(0), y + 1), torch.randn(4, 3).t())


def test_a_fusion_of_empty_tensors_launches_nothing(f):
    f.output(f.random(0, 3).sin())
    with assert_fused(0):
        assert f.run(*f.examples)[0].shape == (0, 3)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda f, x: x + f.random(5), ValueError, "do not broadcast"),
        (lambda f, x: x.reshape(5, -1), ValueError, r"reshape\(T0"),
        (lambda f, x: x.expand(3, -2, 4, 6), ValueError, "cannot have the shape"),
        (lambda f, x: x.sum(2), ValueError, r"sum\(T0, axis 2\)"),
        (lambda f, x: x.permute(0, 0), ValueError, r"permute\(T0"),
        (lambda f, x: x & x, ValueError, "not defined for torch.float32"),
        (lambda f, x: x[4], IndexError, "no element 4"),
        (lambda f, x: x[0, 0, 0], IndexError, "2 axes"),
        (lambda f, x: x + torch.ones(6), TypeError, "not a torch.Tensor"),
        (lambda f, x: bool(x > 0), TypeError, "no value"),
        (lambda f, x: x + Fusion().input(torch.ones(6)), ValueError, "another fusion"),
        (lambda f, x: f.given(torch.ones(2, dtype=torch.cfloat)), ValueError, "complex64"),
        (lambda f, x: f.graph("exactly"), ValueError, "Choose from exact, almost_exact"),
        (lambda f, x: f.graph().map(*x.logical), ValueError, "extents differ"),
    ],
)
def test_a_wrong_definition_is_refused(f, mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(f, f.random(4, 6))


# ---- Schedules that are not valid. T1 = sin(T0), T2 = sum(T1, 1), T3 = T1 / T2 and T4 stores it.


def threads_apart(y, total, out):
    y.parallelize(0, "thread_x")


def blocks_apart(y, total, out):
    y.cache("shared").parallelize(1, "block_x")


def reduced_across_blocks(y, total, out):
    total.parallelize(1, "block_x")


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda y, *_: y.split(2, 4), r"split\(T1, axis 2\): T1 has 2 loop axes"),
        (lambda y, *_: y.split(0, 0), r"split\(T1, axis 0\): the factor"),
        (lambda y, *_: y.reorder(0, 0), r"reorder\(T1"),
        (lambda y, *_: y.merge(1, 1), "in T1: the two axes are the same"),
        (lambda y, *_: y.swizzle(0, 1), r"i\d+\] in T1: .*power of two"),
        (lambda y, *_: y.parallelize(5, "thread_x"), r"parallelize\(T1, axis 5\)"),
        (lambda y, *_: y.parallelize(0, "warp"), "Choose from serial, block_x"),
        (lambda y, *_: y.parallelize(0, "unroll").split(0, 2), r"T1, axis 0.*parallelized"),
        (lambda y, *_: y.inline_at(1).split(0, 2), r"T1, axis 0.*shared with another"),
        (lambda y, *_: y.reorder(1, 0).inline_at(1), r"inline_at\(T1, 1\): axis 0.*different"),
        (lambda y, *_: y.cache("global"), r"cache\(T1\)"),
        (lambda _, total, __: total.merge(0, 1), "in T2: one is reduced and the other is not"),
        (lambda *t: t[2].cache(), r"cache\(T4\): it is a store"),
        (lambda *t: t[2].split(0, 2048).parallelize(1, "thread_x"), "axis 1 of T4.*2048 threads"),
        (
            lambda *t: t[2].parallelize(0, "thread_x").parallelize(1, "thread_x"),
            "axis 1 of T4.*same parallel type",
        ),
        (threads_apart, "element of T1 that another thread has, along axis 0"),
        (blocks_apart, "element of T5 that another block has, along axis 1"),
        (reduced_across_blocks, "axis 1 of T2.*reduced across blocks"),
    ],
)
def test_a_wrong_schedule_is_refused(f, schedule, message):
    y = f.random(4, 6).sin()
    total = y.sum(1, keepdim=True)
    out = f.output(y / total)
    with pytest.raises(ValueError, match=message):
        schedule(y, total, out)
        f.run(*f.examples)


def test_a_consumer_that_comes_after_the_inlining_is_checked(f):
    y = f.random(4, 6).sin()
    f.output(y)
    f.inline_most()
    f.output(y.reshape(24))
    with pytest.raises(ValueError, match="axis 1 of T1 is inlined, but T3 has no such loop"):
        f.source()


def test_a_tensor_too_large_for_a_thread_is_refused(f):
    f.output(f.input(torch.empty(1000, 1000, device="meta")).sin())
    with pytest.raises(ValueError, match=r"T1 would take .* inline it further"):
        f.source()


# ---- Running


def test_a_run_takes_only_tensors_like_the_examples(device):
    fusion = Fusion()
    x = torch.randn(4, 8, device=device)
    with pytest.raises(ValueError, match="no output"):
        fusion.run(x)
    fusion.output(fusion.input(x.to("meta")))
    for wrong, message in [
        ((), "takes 1 inputs, not 0"),
        ((x.double(),), "dtype torch.float32, not torch.float64"),
        ((x[:2],), r"sizes \(4, 8\), not \(2, 8\)"),
        ((x.t().contiguous().t(),), r"strides \(8, 1\), not \(1, 4\)"),
        ((x.new_empty(33)[1:].view(4, 8),), "alignment 16, not 4"),
        ((x.to("meta"),), "not on meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            fusion.run(*wrong)
    with assert_fused(1):
        assert torch.equal(fusion.run(x)[0], x)


def test_a_new_schedule_takes_effect_after_a_run(f):
    y = f.random(8).sin()
    f.output(y)
    f.check(torch.sin)
    y.parallelize(0, "thread_x")
    with pytest.raises(ValueError, match="another thread"):
        f.run(*f.examples)


def test_an_id_keeps_its_fusion_alive():
    axis = Fusion().input(torch.ones(3)).logical[0]
    gc.collect()
    assert repr(axis) == "i0{3}"


@pytest.mark.parametrize("name", ["hand_softmax", "hand_transpose", "hand_rope"])
def test_example(name):
    with assert_fused(1):
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_the_manual_shows_what_the_code_prints():
    text = (ROOT / "docs/id_model.md").read_text().replace("```", "")
    test = doctest.DocTestParser().get_doctest(text, {}, "id_model.md", None, 0)
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE)
    with assert_fused():
        failed, tried = runner.run(test, clear_globs=False)
    assert tried > 0 and failed == 0
    assert test.globs["picture"] in text
