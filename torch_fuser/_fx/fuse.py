"""torch_fuser.fuse: FX in, FX out."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from torch_fuser._fx.pipeline import fuse_graph, rewrite
from torch_fuser._fx.trace import fake_like, new_fake_mode, trace
from torch_fuser._options import parse_options

_ADVICE = "Call torch_fuser.fuse again with inputs like these."


def _add_inputs(graph: Graph, module: GraphModule, inputs: tuple[Any, ...]) -> list[Node]:
    """The module's own parameters, and a node for each leaf of them."""
    names = [str(node.target).lstrip("*") for node in module.graph.find_nodes(op="placeholder")]
    if len(names) != len(inputs):
        names = [f"input_{index}" for index in range(len(inputs))]
    placeholders = [graph.placeholder(name) for name in names]
    leaves = []
    for placeholder, item in zip(placeholders, inputs):
        for path, _ in pytree.tree_flatten_with_path(item)[0]:
            node = placeholder
            for step in path:
                (key,) = vars(step).values()
                is_attribute = isinstance(step, pytree.GetAttrKey)
                node = graph.call_function(
                    getattr if is_attribute else operator.getitem, (node, key)
                )
            leaves.append(node)
    return leaves


def _add_checks(graph: Graph, leaves: list[Node], fakes: list[Any], shapes: Any) -> None:
    """Asserts what tracing assumed, so that other inputs raise instead of giving a wrong result."""
    tracer = GraphAppendingTracer(graph)

    def require(condition: Any, what: str) -> None:
        message = f"This fused module needs {what}. {_ADVICE}"
        graph.call_function(torch._assert, (condition.node, message))

    symbols: dict[Any, Proxy] = {}
    sizes = []
    for node, fake in zip(leaves, fakes):
        given = Proxy(node, tracer)
        if not isinstance(fake, torch.Tensor):
            require(given == fake, f"{node.name} to be {fake!r}")
            continue
        require(given.dtype == fake.dtype, f"{node.name} to be {fake.dtype}")
        require(given.dim() == fake.dim(), f"{node.name} to have {fake.dim()} axes")
        for axis, size in enumerate(fake.shape):
            formula = shapes.replace(size.node.expr) if isinstance(size, torch.SymInt) else size
            if getattr(formula, "is_Symbol", False) and formula not in symbols:
                symbols[formula] = given.size(axis)
            else:
                sizes.append((given.size(axis), formula, f"size {axis} of {node.name}"))

    def evaluate(formula: Any) -> Any:
        if isinstance(formula, int) or formula.is_Integer:
            return int(formula)
        return sympy_interp(PythonReferenceAnalysis, symbols, formula)

    for size, formula, name in sizes:
        described = (
            "what it was, or in step with the others" if not str(formula).isdigit() else formula
        )
        require(size == evaluate(formula), f"{name} to be {described}")
    for condition in dict.fromkeys(shapes.replace(guard.expr) for guard in shapes.guards):
        if condition.free_symbols and condition.free_symbols <= symbols.keys():
            require(evaluate(condition), f"sizes for which {condition}")


def fuse(module: Any, inputs: Sequence[Any], options: Mapping[str, Any] | None) -> GraphModule:
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    if not isinstance(module, GraphModule):
        raise TypeError(
            f"torch_fuser.fuse takes a GraphModule or an ExportedProgram, not "
            f"{type(module).__name__}. Trace it first, with symbolic_trace, make_fx or export."
        )
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"example_inputs must be a list or tuple, not {type(inputs).__name__}")
    settings = parse_options(None, options)
    if settings.check or settings.cuda_graphs:
        raise ValueError("torch_fuser.fuse has only the options eager_rounding and exclude")
    settings = dataclasses.replace(settings, expect_new_sizes=False)

    state: dict[str, Any] = dict([*module.named_parameters(), *module.named_buffers()])
    leaves, input_layout = pytree.tree_flatten(tuple(inputs))
    mode = new_fake_mode()
    fake_state = [fake_like(mode, tensor, name, False) for name, tensor in state.items()]
    fakes = [
        fake_like(mode, leaf, f"input{index}", True) if isinstance(leaf, torch.Tensor) else leaf
        for index, leaf in enumerate(leaves)
    ]
    output_layouts = []

    def flat(*values: Any) -> list[Any]:
        arguments = pytree.tree_unflatten(values[len(state) :], input_layout)
        result = torch.func.functional_call(module, dict(zip(state, values)), arguments)
        results, layout = pytree.tree_flatten(result)
        output_layouts.append(layout)
        return results

    traced = trace(flat, [*fake_state, *fakes], mode)
    rewrite(traced, settings)
    fused = fuse_graph(traced, settings).graph

    graph = Graph()
    leaf_nodes = _add_inputs(graph, module, tuple(inputs))
    _add_checks(graph, leaf_nodes, fakes, mode.shape_env)
    sources = [*(graph.create_node("get_attr", name) for name in state), *leaf_nodes]
    results: Any = graph.graph_copy(fused, dict(zip(fused.find_nodes(op="placeholder"), sources)))
    graph.output(pytree.tree_unflatten(results, output_layouts[0]))
    for node in graph.nodes:
        node.meta.clear()  # fake tensors cannot be saved
        if node.op == "get_attr" and node.target not in state:
            state[node.target] = operator.attrgetter(node.target)(traced)
    return GraphModule(state, graph)
