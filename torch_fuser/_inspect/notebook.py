"""Tables for a notebook, in plain HTML that needs no script and no plotting library."""

import html
from collections.abc import Sequence

_CELL = 'style="text-align:left;vertical-align:top"'
_BAR_WIDTH = 80


def text(content: str) -> str:
    return html.escape(content)


def block(lines: Sequence[str]) -> str:
    return "<pre>" + text("\n".join(lines)) + "</pre>"


def bar(amount: float, largest: float, label: str) -> str:
    """A figure, with a bar for its share of the largest in its column."""
    width = round(_BAR_WIDTH * amount / largest) if 0 < amount <= largest < float("inf") else 0
    picture = f'<rect width="{width}" height="10" fill="steelblue"/>'
    return f'<svg width="{_BAR_WIDTH}" height="10">{picture}</svg> {text(label)}'


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The cells are HTML already."""
    lines = ["".join(f"<th {_CELL}>{text(title)}</th>" for title in titles)]
    lines += ["".join(f"<td {_CELL}>{cell}</td>" for cell in row) for row in rows]
    return "<table>" + "".join(f"<tr>{line}</tr>" for line in lines) + "</table>"
