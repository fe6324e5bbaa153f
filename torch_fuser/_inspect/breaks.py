"""Where Dynamo ended a graph, and why, from the messages that it keeps."""

import re
from collections.abc import Sequence
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import torch

from torch_fuser._inspect.report import Finding

_OURS_AND_PYTORCHS = tuple(
    f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parent)
)
_IN_PLAIN_WORDS = {
    "generic_jump": ("Data-dependent branching", "Python branches on the value of a tensor."),
    "step_unsupported": (
        "Code that cannot be traced",
        "Dynamo cannot trace something that this line calls. TORCH_LOGS=graph_breaks says what.",
    ),
}


def user_line(frames: Sequence[tuple[str, object, str | None]]) -> str:
    """Of files, line numbers and code, the innermost that is the user's."""
    frames = [frame for frame in frames if not frame[0].startswith(_OURS_AND_PYTORCHS)] or frames
    return f"{Path(frames[-1][0]).name}:{frames[-1][1]}: {frames[-1][2] or ''}" if frames else ""


def _describe(message: str, stack: Sequence[FrameSummary], stored: int) -> Finding:
    title = message.strip().partition("\n")[0]
    title, reason = _IN_PLAIN_WORDS.get(title.partition(" ")[0], (title, title))
    explanation = re.search(r"Explanation: (.*)", message)
    hint = re.search(r"Hint: (.*)", message)
    return Finding(
        kind="graph break",
        subject=title,
        line=user_line([(frame.filename, frame.lineno, frame.line) for frame in stack]),
        reason=explanation[1] if explanation else reason,
        remedy=hint[1] if hint else "",
        bytes=stored,
    )


def describe_breaks(first: Any, records: Sequence[tuple[Any, int]]) -> list[Finding]:
    """From the error that `fullgraph` raised, and Dynamo's record of each break with its bytes.

    Only the error tells of a break in a loop, for which Dynamo gives up the whole function. And a
    record may name just a line on the way to the break, and not its cause.
    """
    stack = first.real_stack or []
    on_the_way = {(frame.filename, frame.lineno) for frame in stack}
    findings = [_describe(first.msg, stack, 0)]
    for record, stored in records:
        is_first = any(
            (each.filename, each.lineno) in on_the_way for each in record.user_stack[-1:]
        )
        message, frames = (first.msg, stack) if is_first else (record.reason, record.user_stack)
        findings.append(_describe(message, frames, stored))
    return findings
