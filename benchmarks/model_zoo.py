"""The models of the whole-model benchmark, in bfloat16 with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Built = tuple[nn.Module, dict[str, Tensor]]
"""A module that returns one tensor, which for training is the loss, and its arguments."""


class _Text(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.settings: dict[str, int] = {}

    def forward(self, **inputs: Tensor) -> Tensor:
        """The loss if there are labels, or else the logits."""
        return self.model(**inputs, **self.settings)[0]


class _Images(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(self.model(images).float(), labels)


_SMALL = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "vocab_size": 101,
}


def _text(name: str, batch: tuple[int, int], small: bool, train: bool, **settings: Any) -> Built:
    import transformers

    if small:
        batch, settings = (2, 8), settings | _SMALL
        settings |= {"num_key_value_heads": 1} if "num_key_value_heads" in settings else {}
    kind = getattr(transformers, name)
    config = kind.config_class(use_cache=False, **settings)
    tokens = torch.randint(config.vocab_size, batch)
    return _Text(kind(config)), {"input_ids": tokens} | (
        {"labels": tokens.clone()} if train else {}
    )


def _llama(batch: tuple[int, int], small: bool, train: bool) -> Built:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    return _text("LlamaForCausalLM", batch, small, train, num_hidden_layers=8, **sizes, **heads)


def _last_logits(built: Built) -> Built:
    built[0].settings["logits_to_keep"] = 1
    return built


def _qwen3(small: bool, train: bool) -> Built:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    return _text("Qwen3ForCausalLM", (4, 2048), small, train, num_hidden_layers=8, **sizes, **heads)


def _images(model: nn.Module, batch: int, side: int, layout: torch.memory_format) -> Built:
    images = torch.randn(batch, 3, side, side, dtype=torch.bfloat16)
    inputs = {
        "images": images.contiguous(memory_format=layout),
        "labels": torch.randint(1000, (batch,)),
    }
    return _Images(model.to(memory_format=layout)), inputs


def _resnet(small: bool, train: bool) -> Built:
    from torchvision.models import resnet

    model = resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1] if small else [3, 4, 6, 3])
    return _images(model, *((2, 64) if small else (128, 224)), torch.channels_last)


class _Diffusion(nn.Module):
    """The residual blocks of a diffusion model, at two resolutions."""

    def __init__(self, width: int = 256) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(3, width, 4, 4), nn.Linear(width, 1000)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(32, n), nn.SiLU(), nn.Conv2d(n, width, 3, padding=1))
            for n in (width, width, width, 2 * width)
        )

    def forward(self, images: Tensor) -> Tensor:
        x = self.first(images)
        x = x + self.blocks[1](self.blocks[0](x) + x.mean((2, 3), keepdim=True))
        coarse = F.interpolate(self.blocks[2](F.avg_pool2d(x, 2)), scale_factor=2.0)
        return self.last(self.blocks[3](torch.cat((x, coarse), 1)).mean((2, 3)))


def _vision(name: str, batch: int, layout: torch.memory_format) -> "Model":
    def make(small: bool, train: bool) -> Built:
        from torchvision import models

        stages = [models.convnext.CNBlockConfig(n, min(2 * n, 768), 2) for n in (96, 192, 384)]
        makers: dict[str, Callable[[], nn.Module]] = {
            "vit": lambda: models.VisionTransformer(224, 16, 4, 12, 768, 3072),
            "convnext": lambda: models.ConvNeXt(stages),
            "swin": lambda: models.SwinTransformer([4, 4], 96, [2, 2, 2], [3, 6, 12], [7, 7]),
            "densenet": lambda: models.DenseNet(block_config=(4, 6)),
            "diffusion": _Diffusion,
        }
        model = makers[name]() if name in makers else models.get_model(name)
        return _images(model, 2 if small else batch, 224, layout)

    return Model(True, make)


def _language(name: str, batch: tuple[int, int], **settings: Any) -> "Model":
    return Model(True, lambda *how: _text(name, batch, *how, **settings))


@dataclass(frozen=True)
class Model:
    train: bool
    make: Callable[[bool, bool], Built]

    def build(self, device: torch.device, small: bool) -> Built:
        """The same weights and inputs in every process."""
        torch.manual_seed(0)
        with device:
            module, inputs = self.make(small, self.train)
        return module.to(torch.bfloat16).train(self.train), inputs


MODELS = {
    "llama.train": Model(True, lambda *how: _llama((4, 2048), *how)),
    "qwen3.train": Model(True, _qwen3),
    "gpt2.train": Model(True, lambda *how: _text("GPT2LMHeadModel", (16, 1024), *how)),
    "bert.train": Model(True, lambda *how: _text("BertForMaskedLM", (32, 512), *how)),
    "resnet50.train": Model(True, _resnet),
    "bert": Model(False, lambda *how: _text("BertForMaskedLM", (1, 128), *how)),
    "llama": Model(False, lambda *how: _llama((1, 16), *how)),
}

PREFILLS = {
    "llama.prefill": Model(False, lambda *how: _last_logits(_llama((4, 2048), *how))),
    "gpt2.prefill": Model(
        False, lambda *how: _last_logits(_text("GPT2LMHeadModel", (16, 1024), *how))
    ),
    "bert.prefill": Model(False, lambda *how: _text("BertModel", (32, 512), *how)),
}

_SHALLOW = {"num_hidden_layers": 4, "hidden_size": 768, "vocab_size": 32000}
# Other architectures, some with fewer layers than they have, to test that rules carry over.
FURTHER_MODELS = {
    "vit.train": _vision("vit", 128, torch.contiguous_format),
    "convnext.train": _vision("convnext", 64, torch.contiguous_format),
    "swin.train": _vision("swin", 64, torch.contiguous_format),
    "densenet.train": _vision("densenet", 64, torch.contiguous_format),
    "mobilenet.train": _vision("mobilenet_v3_small", 512, torch.channels_last),
    "resnet34.train": _vision("resnet34", 128, torch.contiguous_format),
    "regnet.train": _vision("regnet_y_400mf", 256, torch.contiguous_format),
    "diffusion.train": _vision("diffusion", 64, torch.channels_last),
    "t5.train": _language(
        "T5ForConditionalGeneration", (16, 512), num_layers=2, decoder_start_token_id=0
    ),
    "gemma2.train": _language(
        "Gemma2ForCausalLM",
        (4, 1024),
        attn_implementation="eager",
        num_key_value_heads=4,
        **_SHALLOW,
    ),
    "deberta.train": _language(
        "DebertaV2ForMaskedLM",
        (16, 512),
        num_attention_heads=12,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["c2p", "p2c"],
        **_SHALLOW,
    ),
    "bloom.train": _language("BloomForCausalLM", (8, 1024), **_SHALLOW),
}
