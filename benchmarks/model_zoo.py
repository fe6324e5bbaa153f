"""The seven models of the whole-model benchmark, in bfloat16 with random weights."""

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

    def forward(self, **inputs: Tensor) -> Tensor:
        return self.model(**inputs)[0]  # the loss if there are labels, or else the logits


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


def _qwen3(small: bool, train: bool) -> Built:
    sizes = {"hidden_size": 1024, "intermediate_size": 3072}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    return _text("Qwen3ForCausalLM", (4, 2048), small, train, num_hidden_layers=8, **sizes, **heads)


def _resnet(small: bool, train: bool) -> Built:
    from torchvision.models import resnet

    model = resnet.ResNet(resnet.Bottleneck, [1, 1, 1, 1] if small else [3, 4, 6, 3])
    images = torch.randn((2, 3, 64, 64) if small else (128, 3, 224, 224), dtype=torch.bfloat16)
    inputs = {
        "images": images.contiguous(memory_format=torch.channels_last),
        "labels": torch.randint(1000, images.shape[:1]),
    }
    return _Images(model.to(memory_format=torch.channels_last)), inputs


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
