"""What the ops return for fake tensors, so that graphs that call them can be traced."""

from typing import Any

import torch
from torch import Tensor


@torch.library.register_fake("fuser::run")
def _run(program: str, tensors: list[Tensor], scalars: list[Any]) -> Any:
    return torch.ops.fuser._interpret(program, [], tensors, scalars)


@torch.library.register_fake("fuser::run_")
def _run_(program: str, written: list[Tensor], tensors: list[Tensor], scalars: list[Any]) -> Any:
    return torch.ops.fuser._interpret(program, written, tensors, scalars)


@torch.library.register_fake("fuser::uniform")
def _uniform(seed: Tensor, size: list[int], stream: int = 0) -> Tensor:
    return seed.new_empty(size, dtype=torch.float32)
