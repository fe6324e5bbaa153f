"""torch_fuser.explain: compiles a call as torch.compile would, and reports instead of running."""

import contextlib
import dataclasses
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_fuser._fx.autograd import Compilation
from torch_fuser._fx.execute.inductor_ops import is_inductors
from torch_fuser._fx.execute.plans import plan_calls
from torch_fuser._fx.execute.regions import RUN, RUN_IN_PLACE, FusedGraph
from torch_fuser._fx.execute.runner import boxed
from torch_fuser._fx.graph.buffers import written_operands
from torch_fuser._fx.graph.fusibility import KEPT_PRODUCT
from torch_fuser._fx.graph.nodes import base_of, byte_size, hint, is_view, numel, tensors_of
from torch_fuser._fx.optimize.attention import keep_attention_whole, simplify_masks
from torch_fuser._inspect.advice import rank
from torch_fuser._inspect.breaks import describe_breaks, user_line
from torch_fuser._inspect.report import Finding, Kernel, Report, Unfused, Vertex
from torch_fuser._library import native
from torch_fuser._options import Options, parse_options

_FRAME = re.compile(r'File "([^"]+)", line (\d+), in .*\n\s*(.*)')
_LIBRARY_CALL = re.compile(r"aten\.(\w*mm_?|convolution\w*|_scaled_dot_product\w*)")


def _user_line(node: Node) -> str:
    return user_line(_FRAME.findall(node.meta.get("stack_trace") or ""))


def _traffic(call: Node) -> int:
    """Its operands and results, once each."""
    return byte_size(call) + sum(
        min(byte_size(source), byte_size(base_of(source))) for source in call.all_input_nodes
    )


def _name(target: Any) -> str:
    if isinstance(target, torch._ops.OpOverload):
        return str(target.overloadpacket)
    return str(getattr(target, "__name__", target))


def _does_work(node: Node) -> bool:
    return bool(tensors_of(node)) and not is_view(node) and node.target is not operator.getitem


def _share_out(sources: list[Node], kernels: list[dict[str, Any]]) -> list[list[Node]]:
    """The nodes of each kernel. One that the compiler folded away goes with its first reader."""
    kernels_of: dict[Node, list[int]] = {}
    for number, kernel in enumerate(kernels):
        for index in kernel["statements"]:
            if _does_work(sources[index]):
                kernels_of.setdefault(sources[index], []).append(number)
    claimed = {number for numbers in kernels_of.values() for number in numbers}
    copying = [number for number in range(len(kernels)) if number not in claimed]
    for node in reversed(sources):
        if node not in kernels_of:
            of_readers = sorted(
                number for user in node.users for number in kernels_of.get(user, ())
            )
            kernels_of[node] = (of_readers or copying or [len(kernels) - 1])[:1]
    ordered = list(dict.fromkeys(sources))
    return [
        [node for node in ordered if number in kernels_of[node]] for number in range(len(kernels))
    ]


class _Phase:
    """The findings for one graph."""

    def __init__(self, fused: FusedGraph, phase: str, device: str) -> None:
        self.phase = phase
        self.kernels: list[Kernel] = []
        self.unfused: list[Unfused] = []
        self.findings: list[Finding] = []
        self.kernel_of: dict[Node, int | None] = {}
        for node, reason in fused.unfused:
            if node.target not in (RUN, RUN_IN_PLACE):
                self._leave(node, reason)
        for call, plan in plan_calls(fused.graph, device).items():
            if not isinstance(plan, Exception):
                self._add_plan(call, plan)
            elif isinstance(plan, native.Unsupported):
                for node in filter(_does_work, call.meta["sources"]):
                    self._leave(node, str(plan))
            else:
                raise plan

    def _add_plan(self, call: Node, plan: list[dict[str, Any]]) -> None:
        # What the cuts cost is shared among the kernels that follow one.
        excess = max(sum(found["bytes_moved"] for found in plan) - _traffic(call), 0)
        cut = [found for found in plan if found["cuts"]]
        after_cuts = sum(found["bytes_moved"] for found in cut) or 1
        for found, nodes in zip(plan, _share_out(call.meta["sources"], plan)):
            if found in cut:
                self._note_cuts(found["cuts"], nodes, excess * found["bytes_moved"] // after_cuts)
            self._add_kernel(found, nodes)
        for node in dict.fromkeys(call.meta["sources"]):
            self._note_logits(node)

    def _note_logits(self, node: Node) -> None:
        if (why := node.meta.get("whole_because")) and self.phase == "forward":
            name, line = _name(node.target), _user_line(node)
            self.findings.append(Finding("logits", name, line, why, bytes=byte_size(node)))

    def _leave(self, node: Node, reason: str) -> None:
        if not (_does_work(node) or written_operands(node)):
            return
        name, line = _name(node.target), _user_line(node)
        if _LIBRARY_CALL.fullmatch(name):
            usual = "PyTorch's libraries run matrix products, convolutions and attention"
            reason = node.meta.get(KEPT_PRODUCT, usual)
        elif is_inductors(node):
            reason = "Inductor compiles it"
        elif name.startswith(("aten.", "prims.")) and "empty" not in name:  # not the user's kernels
            self.findings.append(Finding("unfused", name, line, reason, bytes=_traffic(node)))
        self._note_logits(node)
        self.unfused.append(Unfused(name, reason, self.phase, line))
        self.kernel_of[node] = None

    def _note_cuts(self, cuts: list[str], nodes: list[Node], cost: int) -> None:
        if working := list(filter(_does_work, nodes)):
            first = next((node for node in working if node not in self.kernel_of), working[-1])
            name = _name(first.meta.get("origin", (None, first.target))[1])
            self.findings.append(
                Finding("cut", name, _user_line(first), "; ".join(cuts), bytes=cost)
            )

    def _add_kernel(self, found: dict[str, Any], nodes: list[Node]) -> None:
        nodes = list(filter(_does_work, nodes))
        origins = {n.meta.get("origin", (n.name, n.target)): _user_line(n) for n in nodes}
        for node in nodes:
            self.kernel_of.setdefault(node, len(self.kernels))
        facts = {key: item for key, item in found.items() if key != "statements"}
        ops = [_name(target) for _, target in origins]
        self.kernels.append(Kernel(phase=self.phase, ops=ops, lines=[*origins.values()], **facts))

    def vertices(self, first_vertex: int, first_kernel: int) -> list[Vertex]:
        vertices: list[Vertex] = []
        behind: dict[Node, list[int]] = {}  # the vertices that a node's value comes from
        for node in next(iter(self.kernel_of)).graph.nodes if self.kernel_of else ():
            inputs = sorted({index for n in node.all_input_nodes for index in behind[n]})
            behind[node] = inputs if tensors_of(node) else []
            if node in self.kernel_of:
                kernel = self.kernel_of[node]
                kernel = None if kernel is None else first_kernel + kernel
                behind[node] = [first_vertex + len(vertices)]
                vertices.append(Vertex(_name(node.target).removeprefix("aten."), kernel, inputs))
        return vertices


@contextlib.contextmanager
def _gradients_on_meta() -> Iterator[None]:
    """Traced on the meta device, composites with a Python meta kernel (nll_loss) lose gradients."""
    keys = torch._C.DispatchKey
    composites = [
        op
        for op in torch._decomp.decomposition_table
        if isinstance(op, torch._ops.OpOverload)
        and keys.Meta in op.py_kernels
        and keys.AutogradMeta not in op.py_kernels
        and op.has_kernel_for_dispatch_key(keys.CompositeImplicitAutograd)
        and not op.has_kernel_for_dispatch_key(keys.Autograd)
    ]
    for op in composites:
        op.py_impl(keys.AutogradMeta)(op.decompose)
    try:
        yield
    finally:
        for op in composites:
            del op.py_kernels[keys.AutogradMeta]
            op._dispatch_cache.clear()


class _CompiledError(Exception):
    """Ends the call once its one graph is compiled."""


def _blank(example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        return hint(example)
    zeros = torch.zeros([*map(hint, example.shape)], dtype=example.dtype, device=example.device)
    # Not a leaf, so that the code after a graph break may write to it.
    return zeros.requires_grad_(example.requires_grad).clone()


def _collect(
    function: Any, args: Any, kwargs: Any, options: Options, device: str, whole: bool
) -> tuple[list[_Phase], list[tuple[Any, int]]]:
    """The graphs, and Dynamo's record of each break with the bytes that cross it."""
    phases: list[_Phase] = []
    stored: dict[int, int] = {}  # the bytes that a graph hands on, by the reason why it ended

    def finish(fused: FusedGraph, _: GraphModule, kind: str) -> Any:
        phases.append(_Phase(fused, "backward" if kind == "backward" else "forward", device))
        return boxed(list)

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        results: Any = module.graph.output_node().args[0]
        examples = [n.meta["example_value"] if isinstance(n, Node) else n for n in results]
        tensors = [example for example in examples if isinstance(example, torch.Tensor)]
        size = sum(numel(tensor) * tensor.element_size() for tensor in tensors)
        stored[id(module.compile_subgraph_reason)] = size
        simplify_masks(module)
        keep_attention_whole(module)
        Compilation(inputs, options, finish).run(module)

        def run_nothing(*_: Any) -> Any:
            if whole:
                raise _CompiledError
            return [_blank(example) for example in examples]

        return run_nothing

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # Dynamo keeps its results on the code object, and counts them against a limit.
    call.__code__ = call.__code__.replace()
    config: Any = torch._dynamo.config
    reasons = torch._dynamo.utils.graph_break_reasons
    earlier = len(reasons)
    try:
        with config.patch(recompile_limit=config.accumulated_recompile_limit), _gradients_on_meta():
            torch.compile(call, backend=backend, fullgraph=whole, dynamic=False)(*args, **kwargs)
    except _CompiledError:
        pass
    return phases, [(each, stored.get(id(each), 0)) for each in reasons[earlier:]]


def explain(
    function: Any, args: Any, kwargs: Any, options: Mapping[str, Any] | None, device: str | None
) -> Report:
    if device is None:
        capability = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
        device = "sm_{}{}".format(*capability)
    settings = dataclasses.replace(parse_options(None, options), offline=device)
    function = getattr(function, "_orig_mod", function)
    function = getattr(function, "_torchdynamo_orig_callable", function)
    try:
        phases, _ = _collect(function, args, kwargs, settings, device, whole=True)
        breaks = []
    except torch._dynamo.exc.Unsupported as error:  # a graph break
        phases, records = _collect(function, args, kwargs, settings, device, whole=False)
        breaks = describe_breaks(error, records)
    ordered = [phase for phase in phases if phase.phase == "forward"]
    ordered += [phase for phase in reversed(phases) if phase.phase == "backward"]
    report = Report(device, [], [], [])
    for phase in ordered:
        report._vertices.extend(phase.vertices(len(report._vertices), len(report.kernels)))
        report.kernels.extend(phase.kernels)
        report.unfused.extend(phase.unfused)
    findings = [each for phase in ordered for each in phase.findings]
    traffic = sum(kernel.bytes_moved for kernel in report.kernels)
    traffic += sum(each.bytes for each in findings if each.kind == "unfused")
    report.findings.extend(rank(breaks + findings, traffic))
    return report
