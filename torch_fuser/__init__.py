"""A GPU kernel fuser for PyTorch: `torch.compile(model, backend="fuser")`."""

from torch_fuser import _artifacts as _artifacts
from torch_fuser import _backend, ops
from torch_fuser import _exporting as _exporting
from torch_fuser import _fake as _fake
from torch_fuser import _overlaps as _overlaps
from torch_fuser._fuse.api import fuse
from torch_fuser._fusion.fusion import Fusion
from torch_fuser._inspect.api import explain
from torch_fuser._inspect.compare import Comparison, compare
from torch_fuser._inspect.report import Report
from torch_fuser._op.op import op
from torch_fuser._script import cmake_prefix_path, disable, enable, enabled
from torch_fuser._stats import Stats, stats

__version__ = "0.1.0"
__all__ = [
    "Comparison",
    "Fusion",
    "Report",
    "Stats",
    "cmake_prefix_path",
    "compare",
    "disable",
    "enable",
    "enabled",
    "explain",
    "fuse",
    "op",
    "ops",
    "stats",
]

_backend.register()
