"""torch_fuser.fuse: FX in, FX out."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node
from torch.overrides import TorchFunctionMode

from torch_fuser._containers import Containers, is_plain
from torch_fuser._fx.assumptions import assert_distinct, assert_like_examples, reads_after_writes
from torch_fuser._fx.nodes import RESHAPES, aten, base_of, is_fusible
from torch_fuser._fx.pipeline import fuse_graph, rewrite
from torch_fuser._fx.trace import (
    errors_unlogged,
    fake_like,
    new_fake_mode,
    trace,
    with_symbols_if_possible,
)
from torch_fuser._options import Options, parse_options


def _parameters(module: GraphModule) -> tuple[list[str], list[str]]:
    """The names of all the module's parameters, and of those that it was exported with by name."""
    if info := getattr(module.graph._codegen, "pytree_info", None):
        match pytree.tree_unflatten([None] * info.in_spec.num_leaves, info.in_spec):
            case (tuple() as rest, dict() as named) if info.orig_args[len(rest) :] == list(named):
                return list(info.orig_args), list(named)
    return [str(node.target).lstrip("*") for node in module.graph.find_nodes(op="placeholder")], []


def _add_inputs(graph: Graph, names: list[str], inputs: Sequence[Any]) -> list[Node]:
    """A parameter for each input, and a node for each leaf of them."""
    if len(names) != len(inputs):
        names = [f"input_{index}" for index in range(len(inputs))]
    placeholders = [graph.placeholder(name) for name in names]
    leaves = []
    for placeholder, item in zip(placeholders, inputs):
        for path, _ in pytree.tree_flatten_with_path(item)[0]:
            node = placeholder
            for step in path:
                is_attribute = isinstance(step, pytree.GetAttrKey)
                (field,) = dataclasses.fields(step)  # type: ignore[arg-type]
                node = graph.call_function(
                    getattr if is_attribute else operator.getitem, (node, getattr(step, field.name))
                )
            leaves.append(node)
    return leaves


@contextlib.contextmanager
def _detaching_no_grad_blocks(module: GraphModule) -> Iterator[None]:
    """A trace does not record the grad mode, so gradients would flow through these blocks."""

    def detach(_block: Any, _args: Any, results: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, results)

    with contextlib.ExitStack() as hooks:
        for part in module.modules():
            for node in part.graph.nodes if isinstance(part, GraphModule) else ():
                if node.op == "call_function" and "wrap_with_set_grad_enabled" in str(node.target):
                    is_enabled, block = node.args[:2]
                    if not is_enabled:
                        hook = part.get_submodule(block.target).register_forward_hook(detach)
                        hooks.enter_context(hook)
        yield


class _LstmStates(TorchFunctionMode):
    """PyTorch's decomposition of an LSTM gives the last states an extra axis."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.lstm, aten.lstm.input):
            return result
        output, *states = result
        return output, *(state.squeeze(1) if state.dim() == 4 else state for state in states)


def _allow_backward(graph: Graph) -> None:
    """Traced without gradients, attention would not compute the statistic that backward reads."""
    for node in graph.nodes:
        parameters = node.target._schema.arguments if isinstance(node.target, OpOverload) else ()
        for position, parameter in enumerate(parameters):
            if parameter.name == "compute_log_sumexp":
                node.update_arg(position, True)


def _accept_any_strides(graph: Graph, options: Options) -> None:
    """A reshape was traced as a view, which it need not be for an input with other strides."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {write.args[0] for write in writes}
    for node in graph.nodes:
        if node.target in RESHAPES:
            base = base_of(node)
            if base not in written and not is_fusible(base, options):
                node.target = aten.reshape.default


def _fuse(
    module: GraphModule, inputs: Sequence[Any], options: Options, symbolic: bool
) -> GraphModule:
    names, keywords = _parameters(module)
    state: dict[str, Any] = dict([*module.named_parameters(), *module.named_buffers()])
    leaves, input_layout = pytree.tree_flatten(tuple(inputs))
    mode = new_fake_mode()
    fake_state = [fake_like(mode, tensor, name, False) for name, tensor in state.items()]
    fakes = [
        fake_like(mode, leaf, f"input{index}", symbolic) if isinstance(leaf, torch.Tensor) else leaf
        for index, leaf in enumerate(leaves)
    ]
    output_layouts = []

    def flat(*values: Any) -> list[Any]:
        arguments = pytree.tree_unflatten(values[len(state) :], input_layout)
        count = len(arguments) - len(keywords)
        named = dict(zip(keywords, arguments[count:]))
        tensors = dict(zip(state, values))
        with _LstmStates():
            result = torch.func.functional_call(module, tensors, arguments[:count], named)
        results, layout = pytree.tree_flatten(result)
        output_layouts.append(layout)
        return results

    with _detaching_no_grad_blocks(module):
        traced = trace(flat, [*fake_state, *fakes], mode)
    hazards = reads_after_writes(traced.graph)
    rewrite(traced, options)
    _allow_backward(traced.graph)
    _accept_any_strides(traced.graph, options)
    fused = fuse_graph(traced, options).graph

    graph = Graph()
    leaf_nodes = _add_inputs(graph, names, inputs)
    assert_like_examples(graph, leaf_nodes, fakes, mode.shape_env)
    sources = [*(graph.create_node("get_attr", name) for name in state), *leaf_nodes]
    for written, other in hazards:
        if min(written, other) >= len(state):
            assert_distinct(graph, sources[written], sources[other])
    results: Any = graph.graph_copy(fused, dict(zip(fused.find_nodes(op="placeholder"), sources)))
    if is_plain(output_layouts[0]):
        graph.output(pytree.tree_unflatten(results, output_layouts[0]))
    else:
        state["_containers"] = Containers(output_layouts[0])
        graph.output(graph.create_node("call_module", "_containers", (results,)))
    for node in graph.nodes:
        node.meta.clear()  # fake tensors cannot be saved
        if node.op == "get_attr" and node.target not in state:
            state[node.target] = operator.attrgetter(node.target)(traced)
    return GraphModule(state, graph)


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
    names, keywords = _parameters(module)
    if keywords and len(inputs) != len(names):
        raise TypeError(
            f"example_inputs has {len(inputs)} items, but the exported program takes "
            f"{', '.join(names)}. Give its keyword arguments after the others."
        )
    with errors_unlogged():
        return with_symbols_if_possible(functools.partial(_fuse, module, inputs, settings))
