"""A quick run of the differential fuzzer. `python -m fuzzing` runs any range of seeds."""

import pytest
import torch
from declining import expect_declined
from fuzzing import checker, exact
from fuzzing.case import Call, Case, Input, Ref
from fuzzing.conversions import generate_conversions
from fuzzing.generator import generate
from fuzzing.integers import generate_integers
from fuzzing.layers import generate_layer
from helpers import assert_fused, assert_same_layout


@pytest.mark.parametrize(
    ("generate", "first"),
    [
        *((generate, first) for first in range(0, 200, 25)),
        (generate_layer, 0),
        (generate_layer, 25),
        (generate_integers, 0),
        (generate_conversions, 0),
        (generate_conversions, 25),
    ],
)
def test_random_programs_match_eager(generate, first):
    with assert_fused():
        for seed in range(first, first + 25):
            if failure := checker.find_failure(case := generate(seed)):
                pytest.fail(f"seed {seed}: {failure}\n{checker.shrink(case).script()}")


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(5183, id="the stride of a slice of one element"),
        pytest.param(13900, id="a held row leaves shared memory for its reductions"),
        pytest.param(11734, id="an axis that is divided by its whole extent"),
    ],
)
def test_rare_program(seed):
    with assert_fused():
        assert checker.find_failure(generate(seed)) is None


def test_an_input_outlives_the_kernel_that_finishes_a_sum():
    nodes = [
        *(Input((rows, 5), torch.float32) for rows in (6432, 1)),
        Call("add.Tensor", (Ref(1), Ref(1))),
        Call("sum.dim_IntList", (Ref(0), [0], True)),
        Call("add.Tensor", (Ref(2), Ref(3))),
    ]
    with assert_fused():
        case = Case(dict(enumerate(nodes)), (4, 2), None, ({},), "H100", 1 << 16)
        assert checker.find_failure(case) is None


def test_a_seed_gives_one_case():
    assert generate(7).script() == generate(7).script() != generate(8).script()


def test_a_planted_fault_is_found_and_shrunk_to_a_script(monkeypatch):
    def run_wrongly(text, *arguments):
        return run(text.replace("aten.amax", "aten.amin"), *arguments)

    run = torch.ops.fuser.run_
    monkeypatch.setattr(torch.ops.fuser, "run_", run_wrongly)
    cases = (case for case in map(generate, range(300)) if "amax" in case.text())
    case = next(
        case for case in cases if case.text().count("aten.") > 3 and checker.find_failure(case)
    )
    small = checker.shrink(case)
    assert [node.op for node in small.live.values() if isinstance(node, Call)] == ["amax.default"]
    try:
        with pytest.raises(AssertionError, match="Mismatched elements"):
            exec(small.script(), {})
    finally:
        checker.use_device("H100")


def test_a_reduction_that_all_rows_share_is_not_shifted_with_them(device):
    program = """fuser 1
        %x = tensor dynamic(0, 1, 2)
        %w = tensor dynamic(2)
        %y = aten.mul.Tensor(%w, %x)
        %mean = aten.mean.dim(%w, [-1], True)
        return %y
        return %mean"""
    x, w = torch.randn(2, 2, 33, device=device), torch.randn(1, 1, 33, device=device)
    with assert_fused():
        results = torch.ops.fuser.run(program, [x, w], [])
    torch.testing.assert_close(results, [w * x, w.mean(-1, True)])


def test_batch_norm_of_a_transposed_input_has_eagers_strides(device):
    program = """fuser 1
        %x = tensor
        %y, _, _ = aten._native_batch_norm_legit.no_stats(%x, None, None, True, 0.1, 0.25)
        return %y"""
    x = torch.randn(3, 4, device=device).t()
    eager = torch.ops.aten._native_batch_norm_legit.no_stats(x, None, None, True, 0.1, 0.25)[0]
    with expect_declined(1):
        (y,) = torch.ops.fuser.run(program, [x], [])
    torch.testing.assert_close(y, eager, check_stride=True)


def test_what_is_too_long_to_hold_is_not_hoisted(device):
    program = """fuser 1
        %x = tensor dynamic(1)
        %largest, _ = aten.max.dim(%x, 1, False)
        _, %row = aten.min.dim(%largest, 0, True)
        return %row"""
    x = torch.randn(24, 16, device=device)
    checker.use_device("tiny")
    try:
        with assert_fused():
            assert torch.ops.fuser.run(program, [x], [])[0] == x.amax(1).argmin()
    finally:
        checker.use_device("H100")


def test_a_gather_from_padded_halves_and_a_pad_of_a_gather(device):
    program = """fuser 1
        %x = tensor
        %at = tensor
        %left = aten.constant_pad_nd.default(%x, [0, 6])
        %right = aten.constant_pad_nd.default(%x, [6, 0])
        %both = aten.add.Tensor(%left, %right)
        %picked = aten.index_select.default(%both, 1, %at)
        %edges = aten.pad.default(%x, [2, 1], "circular")
        %wider = aten.constant_pad_nd.default(%edges, [3, 3])
        return %picked
        return %wider"""
    inputs = [torch.randn(4, 6, device=device), torch.tensor([11, 0, 6], device=device)]
    with assert_fused():
        results = torch.ops.fuser.run(program, inputs, [])
    torch.testing.assert_close(results, torch.ops.fuser._interpret(program, [], inputs, []))


def test_strides_of_axes_of_size_one_and_of_pooled_lines(device):
    program = """fuser 1
        %x = tensor
        %line = tensor
        %y = aten.sin.default(%x)
        %wide = aten.unsqueeze.default(%y, 2)
        %wider = aten.expand.default(%wide, [-1, -1, 3, -1])
        %pooled = aten.adaptive_avg_pool1d.default(%line, [4])
        return %wider
        return %pooled"""
    x = torch.randn(4, device=device).as_strided((2, 1, 2), (2, 1, 1))
    inputs = [x, torch.randn(2, 6, 3, device=device).mT]
    with assert_fused():
        results = torch.ops.fuser.run(program, inputs, [])
    assert_same_layout(results, torch.ops.fuser._interpret(program, [], inputs, []))


@pytest.mark.parametrize("first", [0, 10])
def test_random_scans_sorts_and_scatters(first, device):
    with assert_fused(unfused=["sort", "topk", "kthvalue"]):  # long ones, and of 64 bits
        failures = [exact.find_failure(seed, device) for seed in range(first, first + 10)]
    assert not [*filter(None, failures)]
