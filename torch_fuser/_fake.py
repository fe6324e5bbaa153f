"""What the ops return for fake tensors, so that graphs that call them can be traced."""

from typing import Any

import torch
from torch import Tensor


def interpret(program: str, *operands: Any, items: int = 0, stacked: Any = ()) -> list[Tensor]:
    """What any of the ops that run a program gives, op by op."""
    lists: tuple[Any, ...] = ([], *operands)[-3:]
    if not items:
        return list(torch.ops.fuser._interpret(program, *lists))
    rows = (
        interpret(program, *(x[i * len(x) // items : (i + 1) * len(x) // items] for x in lists))
        for i in range(items)
    )
    columns = zip(zip(*rows), stacked)
    return [x for column, is_one in columns for x in ([torch.stack(column)] if is_one else column)]


for _name in ("fuser::run", "fuser::run_", "fuser::_run_each"):
    torch.library.register_fake(_name, interpret)


@torch.library.register_fake("fuser::uniform")
def _uniform(seed: Tensor, size: list[int], stream: int = 0) -> Tensor:
    return seed.new_empty(size, dtype=torch.float32)
