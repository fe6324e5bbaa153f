"""While we trace, a @torch_fuser.op is just its function, so that it fuses with its neighbours."""

import contextlib
import contextvars
from collections.abc import Iterator

_inlining = contextvars.ContextVar("inlining", default=False)
is_inlining = _inlining.get


@contextlib.contextmanager
def inlining_ops() -> Iterator[None]:
    token = _inlining.set(True)
    try:
        yield
    finally:
        _inlining.reset(token)
