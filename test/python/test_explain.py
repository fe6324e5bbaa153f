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
    assert report.findings == [] and "Nothing to change" in str(report)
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


def line_of(finding):
    return finding.line.partition(": ")[2]


def test_graph_breaks_come_first_with_their_line_and_a_remedy():
    def inner(x):
        y = x.sin()
        print(end="")
        return y + 1

    def outer(x):
        x = inner(x * 2)
        if x.sum() > 0:
            return x.cos()
        return x.logdet()

    report = torch_fuser.explain(outer, torch.ones(64, 64))
    by_line = {line_of(finding): finding for finding in report.findings}
    assert [finding.kind for finding in report.findings[:3]] == ["graph break"] * 2 + ["unfused"]
    assert "Log outside" in by_line['print(end="")'].remedy
    assert by_line['print(end="")'].bytes == 2 * 64 * 64 * 4
    assert "torch.where" in by_line["if x.sum() > 0:"].remedy
    assert str(report).index("Graph break") < str(report).index("1. forward")
    assert "x.sum() &gt; 0" in report._repr_html_()


def test_a_break_in_a_loop_is_found():
    def function(x):
        for _ in range(2):
            x = x.sin()
            torch._dynamo.graph_break()
        return x

    (finding,) = torch_fuser.explain(function, meta(8, 8)).findings
    assert (finding.kind, line_of(finding)) == ("graph break", "torch._dynamo.graph_break()")


def test_costs_are_ranked_and_layers_are_shown_once():
    def model(x, weight):
        for _ in range(3):
            x = (x @ weight).softmax(0).softmax(1)
            x = (x @ weight).tanh()
        return x, x[:1].float().sort().indices, x[:4, :4].float().tanh()

    x = meta(4096, 8192)
    report = torch_fuser.explain(model, x, meta(8192, 8192), options={"exclude": ["tanh"]})
    findings = {finding.kind: finding for finding in report.findings}
    assert len(report.findings) == 2  # the last line's ops move too little
    assert report.findings[0].bytes >= report.findings[1].bytes
    unfused, cut = findings["unfused"], findings["cut"]
    assert (unfused.subject, unfused.count, unfused.bytes) == ("aten.tanh", 3, 6 * x.nbytes)
    assert unfused.remedy == "Take it out of the option."
    assert (cut.count, line_of(cut)) == (3, "x = (x @ weight).softmax(0).softmax(1)")
    assert cut.bytes >= 3 * x.nbytes and "one axis" in cut.remedy
    listed = str(report).count(". forward: ")
    assert listed < len(report.kernels) / 2 and listed == report._repr_html_().count("CUDA</")
    assert "(3 times)" in str(report) and "<svg" in report._repr_html_()


@pytest.mark.parametrize(
    ("results", "remedy"),
    [
        (lambda logits: (logits.logsumexp(1).mean(), logits), "Return only the loss"),
        (lambda logits: logits.logsumexp(1), "chunk_losses"),
    ],
)
def test_says_what_whole_logits_cost(results, remedy):
    x, weight = meta(16384, 2048, grad=True), meta(128256, 2048, grad=True)
    (finding,) = torch_fuser.explain(lambda: results(F.linear(x, weight))).findings
    assert (finding.kind, finding.bytes) == ("logits", 16384 * 128256 * 2)
    assert remedy in finding.remedy and "F.linear" in finding.line
