"""Language models for decoding, with random weights, and linear layers that hold fewer bits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _sizes(width: int, inner: int, layers: int, heads: int, shared: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": shared,
    }


_LLAMA = {"vocab_size": 128256}
# Each with its type in transformers, and the settings of a published model.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama_1b": ("llama", _sizes(2048, 8192, 16, 32, 8) | _LLAMA | {"tie_word_embeddings": True}),
    "llama_8b": ("llama", _sizes(4096, 14336, 32, 32, 8) | _LLAMA),
    "qwen3": ("qwen3", _sizes(1024, 3072, 28, 16, 8) | {"head_dim": 128}),
    "gemma": ("gemma", _sizes(2048, 16384, 18, 8, 1) | {"head_dim": 256}),
    "gpt2": ("gpt2", {}),
}
SMALL = _sizes(128, 256, 2, 4, 2) | {"head_dim": 32, "vocab_size": 96}


class Int8Linear(nn.Module):
    """With a scale for each row."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.scale = nn.Buffer(weight.abs().amax(1) / 127)
        self.codes = nn.Buffer(
            (weight / self.scale[:, None]).round().clamp(-127, 127).to(torch.int8)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.codes.to(x.dtype)) * self.scale


class Int4Linear(nn.Module):
    """Two weights a byte, with a scale for each 128."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        groups = weight.unflatten(1, (-1, 128))
        self.scales = nn.Buffer(groups.abs().amax(2, keepdim=True) / 7)
        codes = ((groups / self.scales).round() + 8).to(torch.uint8).flatten(1)
        self.codes = nn.Buffer(codes[:, ::2] | codes[:, 1::2] << 4)

    def forward(self, x: Tensor) -> Tensor:
        codes = torch.stack((self.codes & 15, self.codes >> 4), -1).view(len(self.codes), -1, 128)
        return F.linear(x, ((codes.to(x.dtype) - 8) * self.scales).flatten(1))


FORMATS: dict[str, Callable[[Tensor], nn.Module]] = {"int8": Int8Linear, "int4": Int4Linear}


def build_model(kind: str, settings: dict[str, Any], dtype: torch.dtype, weights: str = "") -> Any:
    """`weights` names a format for its linear layers."""
    from transformers import AutoConfig, AutoModelForCausalLM

    unset = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = AutoConfig.for_model(kind, **settings, **unset)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for name, layer in list(model.named_modules()) if weights else ():
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, FORMATS[weights](layer.weight))
    return model


def weight_bytes(model: Any) -> int:
    """What a step reads: of a table of embeddings next to nothing, unless the head shares it."""
    read = {
        id(tensor): tensor.nbytes
        for layer in model.modules()
        if not isinstance(layer, nn.Embedding)
        for tensor in (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
    }
    return sum(read.values())
