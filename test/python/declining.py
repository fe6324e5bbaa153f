"""Lets a test name the calls that it expects to run op by op."""

import contextlib

import torch_fuser
from torch_fuser._library import native


@contextlib.contextmanager
def allow_declined():
    """Strict mode lets declined calls pass. The caller checks `stats()` itself."""
    native.begin_expecting_declined()
    try:
        yield
    finally:
        native.end_expecting_declined()


@contextlib.contextmanager
def expect_declined(count):
    """Exactly `count` calls of a region in the block run op by op."""
    before = torch_fuser.stats().declined
    with allow_declined():
        yield
    declined = torch_fuser.stats().declined - before
    assert declined == count, f"{declined} calls were declined, not {count}"
