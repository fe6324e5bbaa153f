"""A huge linear layer and its loss run a chunk of rows at a time."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, results_and_gradients, saved_tensors
from helpers import assert_accurate, assert_fused, to_float64
from peak_memory import explain_with_peak
from torch.utils.checkpoint import checkpoint

import torch_fuser
from torch_fuser import _library
from torch_fuser._fx.chunks import accumulate, losses
from torch_fuser._fx.execute.recipe import Recipe
from torch_fuser._fx.graph.nodes import numel, tensors_of
from torch_fuser._fx.optimize import library_ops

B, S, WIDTH, WORDS = 4, 25, 8, 200
# In two chunks, the matmuls of a loss that is one number, and of any other.
ONE_LOOP, TWO_LOOPS, WHOLE = [6, 0], [2, 6], [1, 2]


class Graphs(list):
    def matmuls(self):
        names = ([str(n.target) for n in graph.nodes if n.op != "placeholder"] for graph in self)
        return [sum("mm" in name or "add_product" in name for name in each) for each in names]

    def largest(self):
        """Of all that is stored."""
        nodes = (node for graph in self for node in graph.nodes if node.op == "call_function")
        return max(numel(tensor) for node in nodes for tensor in tensors_of(node))


@pytest.fixture
def graphs(monkeypatch):
    """Makes small logits count as huge, and collects the graphs that will run."""
    sizes = {"LEAST_COLUMNS": 100, "CHUNK_ROWS": 50, "CHUNK_BYTES": 0, "_LEAST_GAIN": 0.1}
    sizes |= {"LONGER": 1, "LEAST_BYTES": 30000, "LEAST_BYTES_TO_RECOMPUTE": 0}
    for name, size in sizes.items():
        monkeypatch.setattr(losses, name, size)
    monkeypatch.setattr(library_ops, "_MOST_WIDE_ELEMENTS", 0)
    found, compile_graph = Graphs(), Recipe.of_graph

    def record(graph, *rest):
        found.append(graph)
        return compile_graph(graph, *rest)

    monkeypatch.setattr(Recipe, "of_graph", record)
    return found


def batch(device, dtype=torch.float32, words=WORDS, length=S):
    x = torch.randn(B, length, WIDTH, device=device, dtype=dtype, requires_grad=True)
    weight = torch.randn(words, WIDTH, device=device, dtype=dtype, requires_grad=True)
    target = torch.randint(words, (B, length), device=device)
    target[0, :7] = -100
    return [x, weight, target]


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def entropy(logits, target, **settings):
    return F.cross_entropy(wide(logits).flatten(0, -2), target.flatten(), **settings)


def plain(x, weight, target):
    return entropy(F.linear(x, weight), target)


def shifted_with_cap_and_z_loss(x, weight, target):
    logits = wide(torch.tanh(F.linear(x, weight)[:, :-1] / 5) * 5)
    loss = entropy(logits, target[:, 1:], label_smoothing=0.1)
    return loss + 0.01 * logits.logsumexp(-1).square().mean()


def distillation(x, weight, target):
    teacher = wide(F.linear(x.detach().cos(), weight.detach().sin()) / 2).log_softmax(-1)
    student = wide(F.linear(x, weight) / 2).log_softmax(-1)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def chosen_tokens(x, weight, target):
    scores = wide(F.linear(x, weight))[:, :-1].log_softmax(-1)
    return scores.gather(-1, target[:, 1:, None].clamp(min=0)).squeeze(-1)


def preference(x, weight, target):
    totals = chosen_tokens(x, weight, target).mean(1)
    return -F.logsigmoid(totals[:2] - totals[2:]).mean()


def perplexity_and_accuracy(x, weight, target):
    logits = F.linear(x, weight)
    best = logits.detach().max(-1)
    return entropy(logits, target).exp(), best.values, (best.indices == target).sum()


def classes_in_the_middle(x, weight, target):
    return F.cross_entropy(wide(F.linear(x, weight)).transpose(1, 2), target, reduction="sum")


def weighted_by_sequence(x, weight, target):
    temperatures = 1 + x.detach()[:, :1, :1].abs()
    each = entropy(F.linear(x, weight) / temperatures, target, reduction="none").view(B, -1)
    return (each * x.detach()[0, :, 0]).sum()


def checkpointed(x, weight, target):
    return checkpoint(plain, x, weight, target, use_reentrant=False)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


def clipped_gradient(x, weight, target):
    return entropy(Clipped.apply(F.linear(x, weight)), target)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("loss", "dtype", "matmuls"),
    [
        (shifted_with_cap_and_z_loss, torch.float32, ONE_LOOP),
        (chosen_tokens, torch.bfloat16, TWO_LOOPS),
        slow(plain, torch.bfloat16, ONE_LOOP),
        slow(shifted_with_cap_and_z_loss, torch.bfloat16, ONE_LOOP),
        slow(shifted_with_cap_and_z_loss, torch.float16, TWO_LOOPS),
        slow(distillation, torch.float32, [8, 0]),
        slow(preference, torch.float32, TWO_LOOPS),
        slow(perplexity_and_accuracy, torch.float32, ONE_LOOP),
        slow(classes_in_the_middle, torch.float32, ONE_LOOP),
        slow(weighted_by_sequence, torch.float32, ONE_LOOP),
        slow(checkpointed, torch.float32, TWO_LOOPS),
        slow(clipped_gradient, torch.float32, TWO_LOOPS),
    ],
)
def test_losses(loss, dtype, matmuls, graphs, device):
    assert_like_eager(loss, batch(device, dtype), unfused=["matmul"])
    assert graphs.matmuls() == matmuls
    assert graphs.largest() < 0.6 * B * S * WORDS


def across_rows(x, weight, target):
    return entropy(F.linear(x, weight).log_softmax(1), target)


def less_the_greatest_of_all(x, weight, target):
    logits = F.linear(x, weight)
    return entropy(logits / logits.detach().max(), target)


def with_logits(x, weight, target):
    logits = F.linear(x, weight)
    return entropy(logits, target), logits


@pytest.mark.slow
@pytest.mark.parametrize("loss", [across_rows, less_the_greatest_of_all, with_logits])
def test_what_needs_all_rows_stays_whole(loss, graphs, device):
    assert_like_eager(loss, batch(device), unfused=["matmul"])
    assert graphs.matmuls() == WHOLE


def test_autocast_a_bias_tied_weights_and_a_second_backward(graphs, device):
    def model(bias, weight, target):
        is_exact = weight.dtype == torch.float64
        with contextlib.nullcontext() if is_exact else torch.autocast(device, torch.bfloat16):
            x = weight[:B, None].sin() * target[..., None].cos()
            return entropy(F.linear(x, weight, bias), target)

    def twice(function, inputs):
        loss = function(*inputs)
        first = torch.autograd.grad(loss * 3, inputs[:2], retain_graph=True)
        return loss, first, torch.autograd.grad(loss, inputs[:2])

    inputs = [torch.randn(WORDS, device=device, requires_grad=True), *batch(device)[1:]]
    with assert_fused(unfused=["matmul"]):
        actual = twice(compiled(model), inputs)
    assert_accurate(actual, twice(model, inputs), twice(model, to_float64(inputs)))
    assert graphs.matmuls() == ONE_LOOP


@pytest.mark.slow
def test_float16_gradients_get_their_loss_scale_before_they_are_rounded(graphs, device):
    def small(*inputs):
        return plain(*inputs) * 1e-6

    def scaled(function, inputs):
        return torch.autograd.grad(function(*inputs) * 2.0**20, inputs[:2])

    inputs = batch(device, torch.float16)
    with assert_fused(unfused=["matmul"]):
        actual = scaled(compiled(small), inputs)
    assert_accurate(actual, scaled(small, inputs), scaled(small, to_float64(inputs)))
    assert graphs.matmuls() == TWO_LOOPS


@pytest.mark.slow
@pytest.mark.parametrize("loss", [plain, shifted_with_cap_and_z_loss, chosen_tokens])
def test_symbolic_sizes(loss, graphs, device):
    fused = compiled(loss, dynamic=True)
    for length in (25, 31, 17):
        assert_like_eager(loss, batch(device, length=length), fused, unfused=["matmul"])
    assert graphs.matmuls() == (TWO_LOOPS if loss is chosen_tokens else ONE_LOOP)


@pytest.mark.slow
def test_symbolic_rows_are_compiled_again_when_they_become_many(graphs, device):
    fused = compiled(plain, dynamic=True)
    for length in (5, 6, 25, 60):
        assert_like_eager(plain, batch(device, length=length), fused, unfused=["matmul"])
    assert graphs.matmuls() == [*WHOLE, *ONE_LOOP, 15, 0]


@pytest.mark.slow
def test_a_declared_range_of_sizes_is_served_by_one_graph(graphs, device):
    fused = compiled(plain)
    for length in (25, 3):
        inputs = batch(device, length=length)
        inputs[2][0] = 1
        for tensor in inputs[::2]:
            torch._dynamo.mark_dynamic(tensor, 1, min=2, max=64)
        assert_like_eager(plain, inputs, fused, unfused=["matmul"])
    assert graphs.matmuls() == ONE_LOOP


@pytest.mark.slow
def test_an_odd_vocabulary_is_padded(graphs, device, monkeypatch):
    monkeypatch.setattr(library_ops, "MIN_PADDED_SIDE", 8)
    assert_like_eager(plain, batch(device, torch.bfloat16, words=203), unfused=["matmul"])
    assert graphs.matmuls() == ONE_LOOP


@pytest.mark.slow
def test_a_frozen_head_saves_one_gradient_and_inference_none(graphs, device):
    inputs = batch(device)
    inputs[1].requires_grad_(False)
    fused = compiled(plain)
    assert_like_eager(plain, inputs, fused, unfused=["matmul"])
    assert [saved.numel() for saved in saved_tensors(fused, *inputs)] == [B * S * WIDTH]
    inputs[0].requires_grad_(False)
    assert_like_eager(plain, inputs, fused, unfused=["matmul"])
    assert graphs.matmuls() == [4, 0, 2]


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "matmuls"), [(plain, ONE_LOOP), (chosen_tokens, TWO_LOOPS)])
def test_under_pytorchs_partitioner(loss, matmuls, graphs, device, monkeypatch):
    monkeypatch.setattr("torch_fuser._fx.training.partition._is_ordinary", lambda graph: False)
    fused = compiled(loss, options={"check": True})
    assert_like_eager(loss, batch(device), fused, unfused=["matmul"])
    assert graphs.matmuls() == matmuls


@pytest.mark.slow
@pytest.mark.parametrize("loss", [plain, chosen_tokens])
def test_under_a_memory_budget(loss, graphs, device):
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        assert_like_eager(loss, batch(device), unfused=["matmul"])
    assert graphs.largest() < 0.6 * B * S * WORDS


@pytest.mark.slow
@pytest.mark.parametrize("loss", [plain, chosen_tokens])
def test_under_compiled_autograd(loss, graphs, device):
    inputs = batch(device)
    expected = torch.autograd.grad(loss(*inputs).sum(), inputs[:2])
    with assert_fused(unfused=["matmul", "accumulate_grad_"]):
        total = compiled(loss)(*inputs).sum()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="fuser")):
            total.backward()
    torch.testing.assert_close((inputs[0].grad, inputs[1].grad), expected)


@pytest.mark.slow
@pytest.mark.skipif(not _library.KNOWS_AOT_AUTOGRAD, reason="no graph is cached")
def test_a_warm_start_keeps_the_chunks_and_their_guards(graphs, device, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_FUSER_CACHE_DIR", str(tmp_path / "cache"))
    switch = torch._functorch.config._config["enable_autograd_cache"]
    monkeypatch.setattr(switch, "env_value_force", True)
    for _ in range(2):
        torch._dynamo.reset()
        fused = compiled(plain, dynamic=True)
        assert_like_eager(plain, batch(device, torch.bfloat16), fused, unfused=["matmul"])
    assert graphs.matmuls() == ONE_LOOP
    assert_like_eager(plain, batch(device, torch.bfloat16, length=5), fused, unfused=["matmul"])
    assert graphs.matmuls() == ONE_LOOP + WHOLE


@pytest.mark.slow
def test_the_calls_that_a_gpu_gets_sum_in_place(graphs, device, monkeypatch):
    def add(total, a, b, dtype, *, beta=1, alpha=1, out):
        assert total.data_ptr() == out.data_ptr() and total.dtype == dtype == torch.float32
        return out.addmm_(a.float(), b.float())

    monkeypatch.setattr(accumulate, "has_wide_products", lambda *_: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm.dtype", lambda a, b, dtype: a.to(dtype) @ b.to(dtype), "CPU")
        library.impl("addmm.dtype_out", add, "CPU")
        assert_like_eager(plain, batch(device, torch.bfloat16), unfused=["matmul"])
    assert graphs[0].find_nodes(op="call_function", target=torch.ops.aten.addmm.dtype_out)


@pytest.mark.slow
def test_the_option_turns_it_off(graphs, device):
    fused = compiled(plain, options={"chunk_losses": False})
    assert_like_eager(plain, batch(device), fused, unfused=["matmul"])
    assert graphs.matmuls() == WHOLE


@pytest.mark.slow
def test_a_hugging_face_model_that_returns_only_its_loss(graphs, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": WORDS}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device)
    tokens = torch.randint(WORDS, (B, S), device=device)

    def loss_of(**batch):
        return model(**batch, use_cache=False).loss

    def step(function):
        loss = function(input_ids=tokens, labels=tokens)
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    with assert_fused(unfused=["matmul", "attention", "sort"]):
        actual = step(compiled(loss_of))
    torch.testing.assert_close(actual, step(loss_of))
    assert graphs.largest() < 0.6 * B * S * WORDS


@pytest.mark.parametrize(("reduction", "matmuls"), [("mean", ONE_LOOP), slow("none", TWO_LOOPS)])
def test_the_ready_op(reduction, matmuls, graphs, device):
    def ours(x, weight, target):
        return torch_fuser.ops.linear_cross_entropy(x, weight, target, None, 3, reduction, 0, 5.0)

    def eager(x, weight, target):
        logits = torch.tanh(F.linear(x, weight) / 5) * 5
        loss = entropy(logits, target, ignore_index=3, reduction=reduction)
        return loss.view(B, S) if reduction == "none" else loss

    inputs = batch(device)
    inputs[2].clamp_(min=3)
    assert_like_eager(eager, inputs, ours, unfused=["matmul"])
    assert graphs.matmuls() == matmuls


@pytest.mark.slow
@pytest.mark.parametrize("backend", [None, "fuser", "aot_eager"])
def test_the_ready_op_under_autocast(backend, graphs, device):
    def ours(*given):
        return torch_fuser.ops.linear_cross_entropy(*given)

    ours, inputs = torch.compile(ours, backend=backend) if backend else ours, batch(device)
    ours = torch.autocast(device, torch.bfloat16)(ours)
    with assert_fused(unfused=["matmul"]):
        actual = results_and_gradients(ours, inputs)
    eager = results_and_gradients(torch.autocast(device, torch.bfloat16)(plain), inputs)
    assert_accurate(actual, eager, results_and_gradients(plain, to_float64(inputs)))
    assert (actual[0] - eager[0]).abs() < (actual[0] - plain(*inputs)).abs()


def test_the_ready_op_checks_its_arguments(device):
    x, weight, target = batch(device)
    with pytest.raises(ValueError, match=r"not \[4, 25, 8\], \[8, 200\] and \[4, 25\]"):
        torch_fuser.ops.linear_cross_entropy(x, weight.t(), target)
    with pytest.raises(ValueError, match="soft_cap must be positive"):
        torch_fuser.ops.linear_cross_entropy(x, weight, target, soft_cap=0.0)


def full_size(tokens, width=2048, words=128256):
    def empty(*shape):
        return torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True)

    target = torch.empty(4, tokens // 4, device="meta", dtype=torch.int64)
    return empty(4, tokens // 4, width), empty(words, width), target


def test_at_full_size_it_needs_under_half_the_memory():
    x, weight, target = full_size(16384)
    report, peak = explain_with_peak(plain, x, weight, target)
    logits = 16384 * 128256 * 2
    assert peak < (logits + x.nbytes + weight.nbytes) / 2
    # The head's kernels write the logits. Others read them once and write their gradient once.
    heads = [kernel for kernel in report.kernels if kernel.scheduler == "matmul"]
    others = [kernel for kernel in report.kernels if kernel.scheduler != "matmul"]
    assert sum(kernel.bytes_moved for kernel in others) < 2 * logits + 4 * weight.nbytes
    assert (len(heads), len(report.unfused)) == (4, 2 * 4)
    assert len({kernel.source for kernel in report.kernels}) <= 12  # the chunks share theirs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "words", "products"),
    [
        (plain, 128257, 1),
        (shifted_with_cap_and_z_loss, 128256, 1),
        (classes_in_the_middle, 128256, 1),
        (checkpointed, 128256, 1),
        (chosen_tokens, 128256, 1),
        (distillation, 128256, 2),
    ],
)
def test_chunks_are_longer_only_where_that_needs_no_more_memory(loss, words, products):
    x, weight, target = full_size(16384, words=words)
    _, peak = explain_with_peak(loss, x, weight, target, options={"chunk_losses": True})
    made_weights = weight.nbytes * (words % 8 != 0 or products > 1)  # padded, or the teacher's
    assert (
        peak < (products + 1) * 2048 * words * 2 + 2 * weight.nbytes + made_weights + 3 * x.nbytes
    )


@pytest.mark.slow
@pytest.mark.parametrize("loss", [plain, shifted_with_cap_and_z_loss, chosen_tokens])
def test_with_more_tokens_only_the_activations_gradient_grows(loss):
    few, many = full_size(16384), full_size(65536)
    _, before = explain_with_peak(loss, *few, options={"chunk_losses": True})
    _, after = explain_with_peak(loss, *many)
    assert after - before < 1.05 * (many[0].nbytes - few[0].nbytes)
    assert after < 2.5e9
