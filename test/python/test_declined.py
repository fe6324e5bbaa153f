"""A call that runs op by op where kernels could run is counted, and raises in strict mode."""

import itertools

import pytest
import torch
from declining import expect_declined
from helpers import assert_fused

import torch_fuser

run, run_ = torch.ops.fuser.run, torch.ops.fuser.run_
NEGATE = "fuser 1\n%x = tensor\n%y = aten.neg.default(%x)\nreturn %y"
SELECT = "fuser 1\n%x = tensor\n%mask = tensor\n%y = aten.index.Tensor(%x, [%mask])\nreturn %y"


def refused_calls(device):
    x = torch.arange(4.0, device=device)
    return {
        "tensor 0 is ComplexFloat": (NEGATE, [x.cfloat()], -x.cfloat()),
        "aten.index.Tensor: an index is bool": (SELECT, [x, x > 1], x[2:]),
    }


@pytest.mark.parametrize("reason", list(refused_calls("cpu")))
def test_strict_mode_raises_with_the_reason(reason, device):
    program, tensors, expected = refused_calls(device)[reason]
    with expect_declined(1):
        assert torch.equal(run(program, tensors, [])[0], expected)
    with pytest.raises(RuntimeError, match=f"declined this program: {reason}"):
        run(program, tensors, [])


def test_otherwise_each_call_is_counted_and_is_no_fallback(device, monkeypatch):
    monkeypatch.setenv("TORCH_FUSER_STRICT", "0")
    before = torch_fuser.stats()
    for _ in range(2):
        for program, tensors, expected in refused_calls(device).values():
            assert torch.equal(run(program, tensors, [])[0], expected)
    after = torch_fuser.stats()
    assert (after.declined - before.declined, after.fallbacks) == (4, before.fallbacks)


def test_devices_without_kernels_decline_nothing(monkeypatch):
    monkeypatch.delenv("TORCH_FUSER_EMULATE", raising=False)
    with expect_declined(0):
        assert run(NEGATE, [torch.ones(3)], [])[0].tolist() == [-1] * 3
        assert run(NEGATE, [torch.ones(3, device="meta")], [])[0].is_meta


def test_stats_can_be_made_without_the_count():
    assert torch_fuser.Stats(1, 2, 3, 4).declined == 0


def test_only_a_write_that_overlaps_another_tensor_is_declined(device):
    program = """fuser 1
        %a = written tensor
        %b = written tensor
        %x = tensor
        %y = tensor
        %sum = aten.add.Tensor(%x, %y)
        write %a = %sum
        write %b = %y"""
    for starts in itertools.product(range(0, 16, 4), repeat=4):
        memory = torch.arange(20.0, device=device)
        a, b, x, y = (memory[start : start + 4] for start in starts)
        overlaps = starts.count(starts[0]) > 1 or starts.count(starts[1]) > 1
        expected = y.clone()
        with expect_declined(overlaps), assert_fused(launches=int(not overlaps)):
            run_(program, [a, b], [x, y], [])
        assert torch.equal(b, expected)


def test_an_overlap_is_found_behind_a_shorter_tensor(device):
    program = """fuser 1
        %a = written tensor
        %long = tensor
        %short = tensor
        %sum = aten.sum.default(%long)
        %y = aten.add.Tensor(%short, %sum)
        write %a = %y"""
    memory = torch.ones(16, device=device)
    with pytest.raises(RuntimeError, match="0 is written to, and shares memory with tensor 1"):
        run_(program, [memory[8:12]], [memory, memory[2:6]], [])
