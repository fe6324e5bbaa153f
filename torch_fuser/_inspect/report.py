"""What explain() returns."""

import html
import json
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Kernel:
    """One launch of a generated kernel."""

    name: str
    phase: str
    """Either "forward" or "backward"."""
    scheduler: str
    ops: list[str]
    """The ATen ops that it computes, such as "aten.rsqrt", views aside."""
    lines: list[str]
    """For each op, the line of the user's code that it comes from, or ""."""
    cuts: list[str]
    """Why it was not merged with the kernels that feed it."""
    bytes_moved: int
    registers: int
    spill_bytes: int
    source: str = field(repr=False)


@dataclass(frozen=True)
class Unfused:
    """An op that is left to PyTorch."""

    op: str
    reason: str
    phase: str
    line: str


@dataclass(frozen=True)
class Vertex:
    """An op in the drawing. `kernel` and `inputs` are positions in the report's lists."""

    label: str
    kernel: int | None
    inputs: list[int]


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} GB"


def _summary(kernel: Kernel) -> str:
    spills = f", {kernel.spill_bytes} bytes spilled" if kernel.spill_bytes else ""
    return f"{kernel.scheduler}, {_size(kernel.bytes_moved)}, {kernel.registers} registers{spills}"


def _ops_by_line(kernel: Kernel) -> list[str]:
    groups: dict[str, dict[str, None]] = {}
    for op, line in zip(kernel.ops, kernel.lines):
        groups.setdefault(line, {})[op.partition(".")[2]] = None
    names = [", ".join(ops) for ops in groups.values()]
    width = max(map(len, names), default=0)
    return [f"{name:<{width}}   {line}".rstrip() for name, line in zip(names, groups)]


@dataclass(frozen=True, repr=False)
class Report:
    """The kernels that a call would launch on `device`, in order, and the ops left to PyTorch."""

    device: str
    kernels: list[Kernel]
    unfused: list[Unfused]
    _vertices: list[Vertex]

    def _headline(self) -> str:
        moved = _size(sum(kernel.bytes_moved for kernel in self.kernels))
        kernels = f"{len(self.kernels)} fused kernel{'' if len(self.kernels) == 1 else 's'}"
        return f"{kernels} for {self.device}, moving {moved}; {len(self.unfused)} left to PyTorch"

    def _unfused_lines(self) -> list[str]:
        counts = Counter((item.op, item.reason) for item in self.unfused)
        return [f"{count} x {op}: {reason}" for (op, reason), count in counts.items()]

    def __repr__(self) -> str:
        lines = [self._headline()]
        for number, kernel in enumerate(self.kernels, 1):
            lines += ["", f"{number}. {kernel.phase}: {_summary(kernel)}"]
            lines += [f"     {line}" for line in _ops_by_line(kernel)]
            lines += [f"     cut: {reason}" for reason in kernel.cuts]
        if self.unfused:
            lines += ["", "Left to PyTorch:", *(f"     {line}" for line in self._unfused_lines())]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        def block(lines: list[str]) -> str:
            return "<pre>" + html.escape("\n".join(lines)) + "</pre>"

        parts = [f"<p><b>{html.escape(self._headline())}</b></p>"]
        for number, kernel in enumerate(self.kernels, 1):
            parts += [
                f"<details open><summary>{number}. {kernel.phase}: {_summary(kernel)}</summary>",
                block([*_ops_by_line(kernel), *(f"cut: {reason}" for reason in kernel.cuts)]),
                f"<details><summary>CUDA</summary>{block([kernel.source])}</details></details>",
            ]
        if self.unfused:
            parts += ["<p>Left to PyTorch:</p>", block(self._unfused_lines())]
        return "".join(parts)

    def to_dot(self) -> str:
        """The graph in Graphviz's language, with a box around the ops of each kernel."""
        lines = ["digraph {", "  node [shape=box, style=filled, fillcolor=lightgray]"]
        members: dict[int | None, list[str]] = {}
        for index, vertex in enumerate(self._vertices):
            members.setdefault(vertex.kernel, []).append(
                f"n{index} [label={json.dumps(vertex.label)}]"
            )
        for number, nodes in members.items():
            if number is not None:
                label = json.dumps(f"{number + 1}. {_summary(self.kernels[number])}")
                style = f"label={label}; style=filled; color=lightblue; node [fillcolor=white]"
                nodes = [f"subgraph cluster{number} {{ {style}; {'; '.join(nodes)} }}"]
            lines += [f"  {node}" for node in nodes]
        for index, vertex in enumerate(self._vertices):
            lines += [f"  n{source} -> n{index}" for source in vertex.inputs]
        return "\n".join([*lines, "}\n"])

    def draw(self, path: str | Path) -> None:
        """Writes the graph as .dot, or through Graphviz as .svg, .png or .pdf."""
        path = Path(path)
        if path.suffix == ".dot":
            path.write_text(self.to_dot())
        elif path.suffix not in (".svg", ".png", ".pdf"):
            raise ValueError(f"cannot draw to {path.name}: use .dot, .svg, .png or .pdf")
        elif (dot := shutil.which("dot")) is None:
            raise RuntimeError(
                f"{path.suffix} needs Graphviz's `dot`. Install it, or draw to .dot."
            )
        else:
            command, text = [dot, f"-T{path.suffix[1:]}"], self.to_dot().encode()
            path.write_bytes(
                subprocess.run(command, input=text, check=True, stdout=subprocess.PIPE).stdout
            )
