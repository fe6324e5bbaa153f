"""Whole models against eager: the loss and every gradient, with no fallback."""

import copy

import pytest
import torch
import transformers as hf
from compiling import compiled
from helpers import assert_fused

VOCABULARY = 131
DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "use_cache": False,
}
ENCODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def text():
    tokens = torch.randint(VOCABULARY, (2, 12))
    return {"input_ids": tokens, "labels": tokens.clone()}


def padded_text():
    return {**text(), "attention_mask": (torch.arange(12) < torch.tensor([[12], [9]])).long()}


def images():
    return {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}


def speech():
    return {"input_features": torch.randn(2, 8, 20), "labels": text()["labels"]}


def gpt2():
    sizes = {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 16}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **no_dropout, use_cache=False))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    rest = {"dropout_rate": 0.0, "decoder_start_token_id": 0, "use_cache": False}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=VOCABULARY, **sizes, **rest))


def whisper():
    sides = {"layers": 1, "attention_heads": 4, "ffn_dim": 48}
    sizes = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    lengths = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16}
    config = hf.WhisperConfig(
        vocab_size=VOCABULARY, d_model=32, use_cache=False, **sizes, **tokens, **lengths
    )
    return hf.WhisperForConditionalGeneration(config)


def swin():
    sizes = {"image_size": 32, "embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 4}
    return hf.SwinForImageClassification(hf.SwinConfig(**sizes, drop_path_rate=0.0))


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])
    return hf.ResNetForImageClassification(config)


def convnext():
    config = hf.ConvNextConfig(
        num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=0.5
    )
    return hf.ConvNextForImageClassification(config)


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **ENCODER))


def mixtral():
    config = hf.MixtralConfig(**{**DECODER, "num_hidden_layers": 1}, num_local_experts=4)
    config._experts_implementation = "batched_mm"  # the grouped product takes only bfloat16
    return hf.MixtralForCausalLM(config)


MODELS = {
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), text),
    "qwen3": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER)), padded_text),
    "gemma": (lambda: hf.GemmaForCausalLM(hf.GemmaConfig(**DECODER)), text),
    "mixtral": (mixtral, text),
    "gpt2": (gpt2, text),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **ENCODER)), text),
    "t5": (t5, padded_text),
    "vit": (vit, images),
    "whisper": (whisper, speech),
    "convnext": (convnext, images),
    "swin": (swin, images),
    "resnet": (resnet, images),
}
EXTERN = ["attention", "convolution", "matmul"]
UNFUSED = {}
QUICK = ("llama", "bert", "resnet")


def step(model, run, batch):
    loss = run(**batch).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return loss, gradients, dict(model.named_buffers())


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in MODELS]
)
def test_training_step(name, device):
    make_model, make_batch = MODELS[name]
    model = make_model().to(device).train()
    eager = copy.deepcopy(model)
    batch = {key: tensor.to(device) for key, tensor in make_batch().items()}
    with assert_fused(unfused=[*EXTERN, *UNFUSED.get(name, ())]):
        actual = step(model, torch.compile(model, backend="fuser"), batch)
    torch.testing.assert_close(actual, step(eager, eager, batch), rtol=1e-3, atol=2e-5)


@pytest.mark.gpu
def test_training_follows_eagers_loss_curve():
    model = MODELS["llama"][0]().cuda()
    batches = [{key: tensor.cuda() for key, tensor in text().items()} for _ in range(8)]

    def losses(model, wrap):
        run, optimizer = wrap(model), torch.optim.AdamW(model.parameters(), 1e-3)
        curve = []
        for index in range(200):
            curve.append(step(model, run, batches[index % len(batches)])[0].item())
            optimizer.step()
            optimizer.zero_grad()
        return torch.tensor(curve)

    expected = losses(copy.deepcopy(model), lambda model: model)
    with assert_fused(unfused=["attention", "matmul"]):
        actual = losses(model, compiled)
    assert expected[-1] < expected[0] / 2
    torch.testing.assert_close(actual, expected, rtol=0.01, atol=0.01)


@pytest.fixture
def distilgpt2(device):
    try:
        return hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).eval()
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


PROMPT = torch.tensor([[464, 3139, 286, 4881, 318]])  # "The capital of France is"


@torch.no_grad()
def test_pretrained_logits(distilgpt2, device):
    with assert_fused(unfused=EXTERN):
        logits = compiled(distilgpt2)(PROMPT.to(device), use_cache=False).logits
    expected = distilgpt2(PROMPT.to(device), use_cache=False).logits
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.slow
def test_pretrained_generation(distilgpt2, device):
    settings = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 50256}
    expected = distilgpt2.generate(PROMPT.to(device), **settings)
    distilgpt2.forward = torch.compile(distilgpt2.forward, backend="fuser")
    with assert_fused(unfused=EXTERN):
        assert torch.equal(distilgpt2.generate(PROMPT.to(device), **settings), expected)
