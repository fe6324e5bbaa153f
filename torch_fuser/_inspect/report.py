"""What explain() returns."""

import json
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from torch_fuser._inspect.notebook import bar, block, table, text

_MOST_SHOWN = 5  # findings, besides the graph breaks
# For each kind of finding, its title and what its bytes are.
_KINDS = {
    "graph break": ("Graph break: {}", "{} stored across it"),
    "logits": ("The logits of {} exist whole", "{} of memory"),
    "unfused": ("{} is not fused", "moves {}"),
    "cut": ("Kernels are cut before {}", "{} more traffic"),
}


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
class Finding:
    """Something that costs time or memory, and that other code might avoid."""

    kind: str
    """One of "graph break", "logits", "unfused" or "cut"."""
    subject: str
    """The op, or for a graph break what Dynamo calls it."""
    line: str
    reason: str
    remedy: str = ""
    bytes: int = 0
    """For all `count` places together."""
    count: int = 1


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


def _details(kernel: Kernel) -> list[str]:
    return [*_ops_by_line(kernel), *(f"cut: {reason}" for reason in kernel.cuts)]


def _times(count: int) -> str:
    return f" ({count} times)" if count > 1 else ""


def _title(finding: Finding) -> str:
    return _KINDS[finding.kind][0].format(finding.subject) + _times(finding.count)


def _cost(finding: Finding) -> str:
    return ", " + _KINDS[finding.kind][1].format(_size(finding.bytes)) if finding.bytes else ""


@dataclass(frozen=True, repr=False)
class Report:
    """The kernels that a call would launch on `device`, in order, and the ops left to PyTorch."""

    device: str
    kernels: list[Kernel]
    unfused: list[Unfused]
    _vertices: list[Vertex]
    findings: list[Finding] = field(default_factory=list)
    """Graph breaks, and then the costliest first."""

    def _headline(self) -> str:
        moved = _size(sum(kernel.bytes_moved for kernel in self.kernels))
        kernels = f"{len(self.kernels)} fused kernel{'' if len(self.kernels) == 1 else 's'}"
        return f"{kernels} for {self.device}, moving {moved}; {len(self.unfused)} left to PyTorch"

    def _unfused_lines(self) -> list[str]:
        counts = Counter((item.op, item.reason) for item in self.unfused)
        return [f"{count} x {op}: {reason}" for (op, reason), count in counts.items()]

    def _distinct_kernels(self) -> list[tuple[int, Kernel, int]]:
        """Each with the number of its first launch, and how often the layers repeat it."""
        found: dict[str, tuple[int, Kernel, int]] = {}
        for number, kernel in enumerate(self.kernels, 1):
            key = repr(kernel)
            first, _, count = found.get(key, (number, kernel, 0))
            found[key] = first, kernel, count + 1
        return list(found.values())

    def _shown_findings(self) -> list[Finding]:
        breaks = sum(finding.kind == "graph break" for finding in self.findings)
        return self.findings[: breaks + _MOST_SHOWN]

    def _advice(self) -> list[str]:
        if not self.findings:
            return ["Nothing to change: no graph break, and no costly unfused op or cut."]
        lines, shown = ["What to change:"], self._shown_findings()
        for finding in shown:
            lines.append(f"  * {_title(finding)}{_cost(finding)}")
            details = {"at": finding.line, "why": finding.reason, "try": finding.remedy}
            lines += [f"      {label + ':':<5}{said}" for label, said in details.items() if said]
        rest = len(self.findings) - len(shown)
        return lines + [f"  and {rest} more in `findings`"] * bool(rest)

    def __repr__(self) -> str:
        lines = [self._headline(), "", *self._advice()]
        for number, kernel, count in self._distinct_kernels():
            lines += ["", f"{number}. {kernel.phase}: {_summary(kernel)}{_times(count)}"]
            lines += [f"     {line}" for line in _details(kernel)]
        if self.unfused:
            lines += ["", "Left to PyTorch:", *(f"     {line}" for line in self._unfused_lines())]
        return "\n".join(lines)

    def _findings_table(self) -> str:
        largest = max(finding.bytes for finding in self.findings)
        rows = [
            [
                text(_title(finding)),
                bar(finding.bytes, largest, _cost(finding).removeprefix(", ")),
                f"<code>{text(finding.line)}</code>",
                *map(text, (finding.reason, finding.remedy)),
            ]
            for finding in self._shown_findings()
        ]
        return table(["What to change", "Cost", "At", "Why", "Try"], rows)

    def _kernels_table(self) -> str:
        kernels = self._distinct_kernels()
        largest = max(kernel.bytes_moved * count for _, kernel, count in kernels)
        rows = [
            [
                text(f"{number}. {kernel.phase}: {_summary(kernel)}{_times(count)}"),
                bar(kernel.bytes_moved * count, largest, _size(kernel.bytes_moved * count)),
                block(_details(kernel))
                + f"<details><summary>CUDA</summary>{block([kernel.source])}</details>",
            ]
            for number, kernel, count in kernels
        ]
        return table(["Kernel", "Moves in all", "Ops"], rows)

    def _repr_html_(self) -> str:
        parts = [f"<p><b>{text(self._headline())}</b></p>"]
        parts += [self._findings_table() if self.findings else f"<p>{self._advice()[0]}</p>"]
        parts += [self._kernels_table()] if self.kernels else []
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
