"""Every case of program_cases/, and a sample of the fuzzer of whole programs."""

import contextlib
import functools

import pytest
import torch
from helpers import assert_fused
from program_cases import CASES
from program_fuzzing import checker
from program_fuzzing.layers import SMOOTH
from program_fuzzing.program import Layer, Program, generate

import torch_fuser


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_case(case, device):
    with assert_fused(case.launches, case.unfused):
        case(device, functools.partial(torch.compile, backend="fuser"))


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_random_programs_match_eager(first, device):
    before = torch_fuser.stats()
    for seed in range(first, first + 10):
        with contextlib.suppress(checker.InvalidError):
            if failure := checker.find_failure(program := generate(seed), device):
                pytest.fail(f"seed {seed}: {failure}\n{checker.shrink(program, device)}")
    assert torch_fuser.stats().launches >= before.launches + 10
    assert torch_fuser.stats().fallbacks == before.fallbacks


def test_a_planted_fault_is_found_and_shrunk(device, monkeypatch):
    monkeypatch.setattr("torch_fuser._fx.training.saved.InputLayouts.make_restorer", lambda _: len)
    layers = [Layer(SMOOTH["linear"][2], "x", "z", "y0"), Layer("{y} = {a} * {b}", "y0", "z", "y1")]
    program = Program(tuple(layers), ("y1",), frozenset({"hooks", "contiguous saved tensors"}))
    assert "view size is not compatible" in checker.find_failure(program, device)
    shrunk = checker.shrink(program, device)
    assert (shrunk.layers, shrunk.habits) == ((layers[0],), {"contiguous saved tensors"})
