"""Each recipe of docs/recipes.md, against the same run in eager. They need the extra `recipes`."""

import contextlib
import copy
import os
from unittest import mock

import pytest
import torch
import transformers as hf
from helpers import DEVICE, assert_fused
from torch import nn

pytestmark = pytest.mark.slow

VOCABULARY = 67
LANGUAGE_OPS = ["matmul", "attention"]
IMAGE_OPS = ["matmul", "attention", "convolution"]


@pytest.fixture
def accelerate():
    """It keeps its settings for the whole process, in classes and in the environment."""
    library = pytest.importorskip("accelerate")
    with mock.patch.dict(os.environ):
        yield library
    library.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(vocab_size=VOCABULARY, eos_token_id=None, **sizes, **heads)
    return hf.LlamaForCausalLM(config).to(DEVICE)


def classifier():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 5))


def batches():
    examples = torch.utils.data.TensorDataset(torch.randn(16, 8), torch.randint(5, (16,)))
    return torch.utils.data.DataLoader(examples, batch_size=4)


def assert_trained_alike(fused, eager, initial, tolerance=1e-3):
    """Compares what training changed, which is small beside the weights themselves."""
    ours, theirs, start = (
        nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        for model in (fused, eager, initial)
    )
    assert (ours - theirs).norm() < tolerance * (theirs - start).norm()


def language_is_fused():
    return assert_fused(unfused=LANGUAGE_OPS)


def run_trainer(model, folder, watch=contextlib.nullcontext, **settings):
    """Trains and saves, and then evaluates, each within `watch`. Returns the losses."""
    tokens = torch.randint(VOCABULARY, (8, 10), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(10) < torch.arange(3, 11)[:, None]).long()
    labels = tokens.masked_fill(mask == 0, -100)
    rows = [
        {"input_ids": x, "attention_mask": m, "labels": y} for x, m, y in zip(tokens, mask, labels)
    ]
    arguments = hf.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=2,
        optim="sgd",
        learning_rate=0.5,
        logging_steps=1,
        use_cpu=DEVICE == "cpu",
        disable_tqdm=True,
        **settings,
    )
    trainer = hf.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4])
    with watch():
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    with watch():
        return [*losses, trainer.evaluate()["eval_loss"]]


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [({}, 1e-3), ({"bf16": True, "gradient_checkpointing": True}, 3e-2)],
    ids=["float32", "bfloat16 with checkpoints"],
)
def test_trainer(accelerate, tmp_path, settings, tolerance):
    initial = llama()
    model, eager = copy.deepcopy(initial), copy.deepcopy(initial)
    expected = run_trainer(eager, tmp_path / "eager", **settings)
    model.compile(backend="fuser")
    losses = run_trainer(model, tmp_path / "fused", language_is_fused, **settings)
    assert losses == pytest.approx(expected, rel=tolerance)
    saved = hf.LlamaForCausalLM.from_pretrained(tmp_path / "fused" / "checkpoint-2")
    assert_trained_alike(saved, eager, initial, tolerance)


def test_generate():
    model, prompt = llama().eval(), torch.randint(VOCABULARY, (2, 5), device=DEVICE)
    settings = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **settings)
    config = hf.CompileConfig(backend="fuser")
    config._compile_all_devices = True  # or Transformers would not compile for the emulator
    with assert_fused(unfused=LANGUAGE_OPS):
        result = model.generate(
            prompt, cache_implementation="static", compile_config=config, **settings
        )
    assert torch.equal(result.sequences, expected.sequences)
    torch.testing.assert_close(result.logits, expected.logits)


def test_peft(accelerate, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "up_proj"])
    initial = peft.get_peft_model(llama(), config)
    model, eager = copy.deepcopy(initial), copy.deepcopy(initial)
    expected = run_trainer(eager, tmp_path / "eager")
    model.compile(backend="fuser")
    losses = run_trainer(model, tmp_path / "fused", language_is_fused)
    assert losses == pytest.approx(expected, rel=1e-3)
    assert_trained_alike(model, eager, initial)


@pytest.mark.parametrize(("precision", "tolerance"), [("no", 1e-3), ("bf16", 3e-2)])
def test_accelerate(accelerate, precision, tolerance):
    accelerator = accelerate.Accelerator(mixed_precision=precision, gradient_accumulation_steps=2)
    initial, data = classifier(), batches()

    def train(backend):
        model = copy.deepcopy(initial)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, data)
        if backend:
            model = torch.compile(model, backend=backend)
        for x, labels in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(x), labels))
                optimizer.step()
                optimizer.zero_grad()
        return model

    with assert_fused(unfused=["matmul"]):
        fused = train("fuser")
    assert_trained_alike(fused, train(None), initial, tolerance)


def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = classifier()

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(module):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator=DEVICE, devices=1, max_epochs=1, **quiet)
        trainer.fit(module, data)
        return trainer.callback_metrics["loss"]

    initial, data = Classifier(), batches()
    module, eager = copy.deepcopy(initial), copy.deepcopy(initial)
    with assert_fused(unfused=["matmul"]):
        loss = fit(torch.compile(module, backend="fuser"))
    torch.testing.assert_close(loss, fit(eager))
    assert_trained_alike(module, eager, initial)


def test_diffusers_unet():
    diffusers = pytest.importorskip("diffusers")
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 8),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
    )
    pipe = diffusers.DDIMPipeline(unet.eval(), diffusers.DDIMScheduler()).to(DEVICE)

    def draw():
        generator = torch.Generator().manual_seed(0)
        return pipe(generator=generator, num_inference_steps=3, output_type="np").images

    expected = draw()
    pipe.unet.compile(backend="fuser")
    with assert_fused(unfused=IMAGE_OPS):
        torch.testing.assert_close(draw(), expected, atol=1e-4, rtol=0)


def test_diffusers_repeated_blocks():
    diffusers = pytest.importorskip("diffusers")
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.FluxPipeline(scheduler, None, None, None, None, None, transformer.eval())
    pipe.to(DEVICE)
    prompt = {
        "prompt_embeds": torch.randn(1, 5, 8, device=DEVICE),
        "pooled_prompt_embeds": torch.randn(1, 8, device=DEVICE),
    }

    def draw():
        settings = {"height": 48, "width": 48, "num_inference_steps": 2, "output_type": "latent"}
        return pipe(**prompt, **settings, generator=torch.Generator().manual_seed(0)).images

    expected = draw()
    pipe.transformer.compile_repeated_blocks(backend="fuser")
    with assert_fused(unfused=LANGUAGE_OPS):
        torch.testing.assert_close(draw(), expected, atol=1e-4, rtol=0)
