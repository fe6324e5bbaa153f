"""Random fusions under random schedules give PyTorch's values.

TORCH_FUSER_TEST_SCHEDULES sets how many are tried, or which: "20000", or "137:138".
"""

import os

import pytest
import torch
from helpers import assert_fused
from random_fusions import Case

SEEDS = range(*map(int, os.environ.get("TORCH_FUSER_TEST_SCHEDULES", "300").split(":")))
SEEDS_IN_A_TEST = 50


def check(seed, device):
    case = Case(seed, device)
    with assert_fused(1):
        results = case.fusion.run(*case.inputs)
    assert all(map(torch.equal, results, case.expected)), f"seed {seed}\n{case.fusion}"
    return case


@pytest.mark.parametrize("first", range(0, len(SEEDS), SEEDS_IN_A_TEST))
def test_random_schedules(first, device):
    too_far = 0
    for seed in SEEDS[first : first + SEEDS_IN_A_TEST]:
        print("seed", seed)
        too_far += check(seed, device).went_too_far
    # inline_most goes by the graphs, and lowering takes only what the indices prove.
    assert too_far <= SEEDS_IN_A_TEST // 10


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(163, id="a shared tensor that the first thread writes"),
        pytest.param(6056, id="merges that are mapped only through a broadcast"),
        pytest.param(9277, id="threads past the end of a promoted loop"),
        pytest.param(16324, id="threads past the end of an extra ID"),
        pytest.param(2953, id="a reader that runs past the end of an extra ID"),
    ],
)
def test_rare_schedule(seed, device):
    check(seed, device)
