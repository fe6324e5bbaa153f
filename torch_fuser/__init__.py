"""A GPU kernel fuser for PyTorch: `torch.compile(model, backend="fuser")`."""

from torch_fuser._stats import Stats, stats

__version__ = "0.1.0"
__all__ = ["Stats", "stats"]
