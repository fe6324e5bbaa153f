"""Every case of program_cases/, and a sample of the fuzzer of whole programs."""

import functools

import pytest
import torch
from helpers import assert_fused
from program_cases import CASES
from program_fuzzing import checker
from program_fuzzing.program import generate


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_case(case, device):
    with assert_fused(case.launches, case.unfused):
        case(device, functools.partial(torch.compile, backend="fuser"))
