"""The `mode` and `options` of torch.compile, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

# Whether each replays CUDA graphs. Nothing is autotuned in any.
MODES = {
    "default": False,
    "reduce-overhead": True,
    "max-autotune": True,
    "max-autotune-no-cudagraphs": False,
}
_SWITCHES = ("check", "chunk_losses", "cuda_graphs", "eager_rounding", "large_matmuls")


@dataclass(frozen=True)
class Options:
    eager_rounding: bool = False
    cuda_graphs: bool = False
    check: bool = False
    chunk_losses: bool | None = None  # None leaves it to their sizes
    large_matmuls: bool = True
    exclude: frozenset[str] = frozenset()
    # For explain(): the GPU to plan for wherever the tensors are, such as "sm_90".
    offline: str = ""
    # False where sizes are symbolic only so that the graph is right for any.
    expect_new_sizes: bool = True
    # For fuse(): autograd will differentiate the finished graph.
    keeps_autograd: bool = False
    # No backward pass will follow the graph.
    is_inference: bool = False


def parse_options(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
    if mode is not None and mode not in MODES:
        raise ValueError(f"torch_fuser: unknown mode {mode!r}. Valid modes: {', '.join(MODES)}")
    settings: dict[str, Any] = {"cuda_graphs": MODES[mode or "default"]}
    for name, value in (options or {}).items():
        if name == "exclude":
            settings[name] = _parse_op_names(value)
        elif name not in _SWITCHES:
            valid = ", ".join(sorted([*_SWITCHES, "exclude"]))
            raise ValueError(f"torch_fuser: unknown option {name!r}. Valid options: {valid}")
        elif not isinstance(value, bool):
            raise TypeError(f"torch_fuser: option {name!r} takes True or False, not {value!r}")
        else:
            settings[name] = value
    return Options(**settings)


def short_name(op: object) -> str:
    """The name by which users know an op: "aten._softmax.default" is "softmax"."""
    parts = str(op).replace("::", ".").split(".")
    name = parts[1] if parts[0] in ("aten", "prims", "fuser") and len(parts) > 1 else parts[0]
    return name.lstrip("_").removeprefix("native_")


def _parse_op_names(value: Any) -> frozenset[str]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise TypeError(f"torch_fuser: option 'exclude' takes a list of op names, not {value!r}")
    names = frozenset(map(short_name, value))
    for name in names:
        if not any(hasattr(torch.ops.aten, start + name) for start in ("", "_", "native_")):
            raise ValueError(f"torch_fuser: option 'exclude' names {name!r}, which is no ATen op")
    return names
