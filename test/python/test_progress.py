"""The line that a long compile shows."""

import io
import threading
import time

import pytest
import torch
from compiling import compiled
from helpers import assert_fused

from torch_fuser import _progress
from torch_fuser._library import native


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0.001)
    monkeypatch.setattr(_progress, "_REDRAW_SECONDS", 0.005)


def run_fused(function, device):
    x = torch.randn(7, device=device)
    with assert_fused(1):
        torch.testing.assert_close(compiled(function)(x), function(x))


def test_a_terminal_sees_kernels_counted_within_one_program(impatient, monkeypatch, device):
    terminal, plan_call = Terminal(), native.plan_call
    expected = "torch_fuser: generating code, 1 kernels so far [00:"

    def plan_until_shown(*operands):
        kernels, deadline = plan_call(*operands), time.monotonic() + 10
        while expected not in terminal.getvalue() and time.monotonic() < deadline:
            time.sleep(0.005)
        return kernels

    monkeypatch.setattr(native, "plan_call", plan_until_shown)
    monkeypatch.setattr("sys.stderr", terminal)
    run_fused(lambda x: x.sin() * 0.8125 + x.cosh(), device)  # no other test has loaded this kernel
    shown = terminal.getvalue()
    assert "torch_fuser: compiling a graph, 0 kernels so far" in shown and expected in shown
    assert "\n" not in shown and not shown.rstrip("\r").rpartition("\r")[2].strip()


def test_a_log_gets_nothing(impatient, capfd, device):
    run_fused(lambda x: x + 1, device)
    assert capfd.readouterr() == ("", "")


def test_a_short_compile_shows_nothing_and_a_failure_frees_the_line(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr("sys.stderr", terminal)
    with pytest.raises(KeyboardInterrupt), _progress.showing_progress("compiling"):
        raise KeyboardInterrupt
    assert not terminal.getvalue() and not _progress._TERMINAL.locked()
    assert not [thread for thread in threading.enumerate() if "_draw" in thread.name]
