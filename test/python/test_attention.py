"""Attention reads grouped heads, and loses a causal mask inside a checkpoint too."""

import re

import pytest
import torch
import torch.nn.functional as F
from compiling import assert_like_eager, compiled, random
from helpers import assert_fused
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_fuser
from torch_fuser._fx.execute.recipe import Recipe
from torch_fuser._fx.graph.nodes import value

UNFUSED = ["attention", "matmul"]


@pytest.fixture
def calls(monkeypatch):
    """For each forward of a fused attention: its keys' heads, and whether it is causal."""
    found, compile_graph = [], Recipe.of_graph

    def record(graph, *rest):
        for node in graph.nodes:
            call = [node.target, *node.args]  # a checkpoint wraps the op, to repeat its dropout
            for index, op in enumerate(call):
                if isinstance(op, OpOverload) and re.search("dot_product(?!.*backward)", str(op)):
                    named = dict(
                        zip((each.name for each in op._schema.arguments), call[index + 1 :])
                    )
                    found.append((value(named["key"]).shape[1], named.get("is_causal", False)))
        return compile_graph(graph, *rest)

    monkeypatch.setattr(Recipe, "of_graph", record)
    return found


def inputs(device):
    return [random(2, heads, 6, 8, device=device, dtype=torch.bfloat16) for heads in (4, 2, 2)]


def by_expanding(x):
    return x[:, :, None, :, :].expand(2, 2, 2, -1, 8).reshape(2, 4, -1, 8)


def by_interleaving(x):
    return torch.repeat_interleave(x, 2, dim=-3)


def before_the_transpose(x):
    x = x.transpose(1, 2).unsqueeze(3).expand(-1, -1, -1, 2, -1)
    return x.flatten(2, 3).transpose(1, 2).contiguous()


def in_another_order(x):
    return x[:, None].expand(2, 2, 2, 6, 8).reshape(2, 4, 6, 8)


def causal_mask(x):
    positions = torch.arange(x.shape[2], device=x.device)
    return (positions[:, None] >= positions)[None, None]


@pytest.mark.parametrize(
    ("repeat", "heads"),
    [(by_expanding, 2), (by_interleaving, 2), (before_the_transpose, 2), (in_another_order, 4)],
)
def test_repeated_heads(repeat, heads, calls, device):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q * 2, repeat(k), repeat(v), causal_mask(q))

    assert_like_eager(attend, inputs(device), unfused=UNFUSED)
    assert calls == [(heads, True)]


def test_keys_that_change_after_their_repeat_are_copied(calls, device):
    def attend(q, k, v):
        k = k * 2
        keys, values = by_expanding(k), by_expanding(v)
        k.add_(v)
        return F.scaled_dot_product_attention(q, keys, values), k

    assert_like_eager(attend, [x.detach() for x in inputs(device)], unfused=UNFUSED)
    assert calls == [(4, False)]


def test_heads_stay_repeated_if_the_kernel_would_change(calls, device, monkeypatch):
    """As on a GPU, whose kernel for float32 or for a mask may not take grouped heads."""

    class Choosy:
        @staticmethod
        def scaled_dot_product_attention(**named):
            with sdpa_kernel([SDPBackend.MATH] if named.get("enable_gqa") else every):
                return F.scaled_dot_product_attention(**named)

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, by_expanding(k), by_expanding(v))

    every = torch.nn.attention._cur_sdpa_kernel_backends()
    monkeypatch.setattr("torch_fuser._fx.optimize.grouped_heads.F", Choosy)
    assert_like_eager(attend, [x.detach() for x in inputs(device)], unfused=UNFUSED)
    assert calls == [(4, False)]


@pytest.mark.parametrize("edit", [None, "before", "inside"])
def test_a_mask_that_is_passed_into_checkpoints(edit, calls, device):
    def layer(q, k, v, mask):
        if edit == "inside":
            mask = mask.clone()
            mask[..., 1] = True
        return F.scaled_dot_product_attention(
            q * 2, by_expanding(k), by_expanding(v), mask[..., :6]
        )

    def model(q, k, v):
        mask = causal_mask(q)
        if edit == "before":
            mask[..., 1] = True
        for _ in range(2):
            q = checkpoint(layer, q, k, v, mask, use_reentrant=False)
        return q

    assert_like_eager(model, inputs(device), unfused=UNFUSED)
    assert [is_causal for _, is_causal in calls] == [edit is None] * 4


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", [False, True])
def test_llama(checkpoints, calls, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "vocab_size": 50, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config).to(device)
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    tokens = torch.randint(50, (2, 8), device=device)

    def step(function):
        loss = function(tokens, labels=tokens, use_cache=False).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    with assert_fused(unfused=UNFUSED):
        actual = step(compiled(model))
    torch.testing.assert_close(actual, step(model))
    assert set(calls) == {(2 if device == "cpu" else 4, True)}  # float32 has no flash on a GPU


@pytest.mark.slow
def test_gpt2_copies_no_logits_around_its_padded_head():
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1)).bfloat16()
        tokens = torch.zeros(16, 1024, dtype=torch.int64)
    model.loss_type = "ForCausalLM"  # or a warning breaks the graph between the head and the loss
    report = torch_fuser.explain(lambda: model(tokens, labels=tokens, use_cache=False).loss)
    logits = tokens.numel() * 50257 * 2
    # Forward reads them, and backward reads them and writes their gradient.
    assert sum(kernel.bytes_moved // logits for kernel in report.kernels) == 3
