"""torch_fuser.explain."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_fused
from workloads import rms_norm

import torch_fuser


def meta(*shape, grad=False):
    return torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=grad)


def test_full_size_without_a_gpu():
    with assert_fused(launches=0):
        report = torch_fuser.explain(rms_norm, meta(16384, 4096), meta(4096))
    (kernel,) = report.kernels
    assert "aten.rsqrt" in kernel.ops
    assert "workloads.py" in kernel.lines[kernel.ops.index("aten.rsqrt")]
    assert kernel.bytes_moved == 2 * (2 * 16384 * 4096 + 4096)
    assert kernel.registers > 0
    assert kernel.spill_bytes == 0
    assert kernel.name in kernel.source
    assert report.unfused == []


def test_covers_backward_and_says_what_is_left(tmp_path):
    def block(x, weight):
        hidden = F.layer_norm(x @ weight, (64,))
        return F.scaled_dot_product_attention(hidden, hidden, hidden)

    report = torch_fuser.explain(block, meta(2, 4, 128, 64, grad=True), meta(64, 64), gpu="sm_80")
    assert report.kernels[0].ops == ["aten.native_layer_norm"]
    assert [kernel.phase for kernel in report.kernels] == ["forward", "backward"]
    assert [item.op for item in report.unfused][:2] == [
        "aten.mm",
        "aten._scaled_dot_product_flash_attention",
    ]
    assert all(item.reason for item in report.unfused)
    for text in (str(report), report._repr_html_()):
        assert "sm_80" in text
        assert "2 x aten.mm" in text
        assert "hidden = F.layer_norm" in text
    report.draw(tmp_path / "graph.dot")
    assert (tmp_path / "graph.dot").read_text().count("subgraph cluster") == 2
    with pytest.raises(ValueError, match=r"use \.dot"):
        report.draw(tmp_path / "graph.txt")


def test_backward_of_a_loss_on_meta_tensors():
    labels = torch.empty(64, dtype=torch.int64, device="meta")
    report = torch_fuser.explain(F.cross_entropy, meta(64, 1000, grad=True), labels)
    assert [kernel.phase for kernel in report.kernels].count("backward") == 1


def test_dropout_masks_are_never_stored():
    def block(x, weight):
        for _ in range(2):
            x = x + F.dropout(x @ weight, 0.1)
        return x

    x = meta(4096, 512)
    kernels = torch_fuser.explain(block, x, meta(512, 512)).kernels
    assert [kernel.bytes_moved // x.nbytes for kernel in kernels] == [3, 3]
    assert max(kernel.bytes_moved % x.nbytes for kernel in kernels) <= 8  # the seed


def test_runs_nothing_even_across_a_graph_break(device):
    def function(x):
        x.mul_(2).add_(1)
        y = x.sin() + 1
        torch._dynamo.graph_break()
        return y.softmax(-1) * 2

    x = torch.ones(4, 32, device=device)
    with assert_fused(launches=0):
        assert len(torch_fuser.explain(function, x).kernels) == 2
    assert x.unique().tolist() == [1]


def test_many_calls_hit_no_limit():
    for rows in range(2, 13):
        assert torch_fuser.explain(lambda x: x.sin() + 1, meta(rows, 8)).kernels


def test_a_module_that_is_fused_already(device):
    x = torch.randn(5, 16, device=device)
    fused = torch_fuser.fuse(torch.fx.symbolic_trace(lambda x: (x.sin() + 1).softmax(-1)), [x])
    report = torch_fuser.explain(fused, x)
    assert [kernel.ops for kernel in report.kernels] == [["fuser.run"]]
    assert report.unfused == []
    assert "cluster" in report.to_dot()
