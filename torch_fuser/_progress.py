"""The line that a long compile shows on a terminal, and erases when it is done.

    torch_fuser: generating code, 37 kernels so far [00:12]

A thread draws it, since one step may take long: a program can have a hundred kernels.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator

from tqdm import tqdm

from torch_fuser._stats import stats

_QUIET_SECONDS = 2.0  # before the line appears
_REDRAW_SECONDS = 0.25
_TERMINAL = threading.Lock()  # held by the one compile that has the line
_THREAD = threading.local()  # its `activities` are the blocks that this thread is in


def _kernels() -> int:
    now = stats()
    return now.compiles + now.disk_hits


def _draw(activities: list[str], kernels_before: int, done: threading.Event) -> None:
    layout = "torch_fuser: {desc}, {n} kernels so far [{elapsed}]"
    every_update = {"mininterval": 0, "miniters": 0}
    with tqdm(bar_format=layout, leave=False, delay=_QUIET_SECONDS, **every_update) as line:
        while not done.wait(_REDRAW_SECONDS):
            line.set_description_str(activities[-1], refresh=False)
            line.update(_kernels() - kernels_before - line.n)


@contextlib.contextmanager
def showing_progress(activity: str) -> Iterator[None]:
    """A block within another changes the words, and keeps the clock and the count."""
    with contextlib.ExitStack() as stack:
        activities = vars(_THREAD).setdefault("activities", [])
        activities.append(activity)
        stack.callback(activities.pop)
        is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
        if is_terminal and _TERMINAL.acquire(blocking=False):
            stack.callback(_TERMINAL.release)
            done = threading.Event()
            drawer = threading.Thread(target=_draw, args=(activities, _kernels(), done))
            drawer.start()
            stack.callback(drawer.join)
            stack.callback(done.set)
        yield
