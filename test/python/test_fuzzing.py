"""A quick run of the differential fuzzer. `python -m fuzzing` runs any range of seeds."""

import pytest
import torch
from fuzzing import checker
from fuzzing.case import Call
from fuzzing.generator import generate
from helpers import assert_fused


@pytest.mark.parametrize("first", range(0, 200, 25))
def test_random_programs_match_eager(first):
    with assert_fused():
        for seed in range(first, first + 25):
            if failure := checker.find_failure(case := generate(seed)):
                pytest.fail(f"seed {seed}: {failure}\n{checker.shrink(case).script()}")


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
