"""torch_fuser.fuse: FX in, FX out."""

import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils._pytree as pytree
from torch.fx import Graph, GraphModule, Node

from torch_fuser._containers import Containers, is_plain
from torch_fuser._fuse.assumptions import assert_like_examples
from torch_fuser._fuse.overlaps import assert_apart, timeline
from torch_fuser._fuse.trace_repairs import (
    LstmStates,
    accept_any_strides,
    allow_backward,
    detaching_no_grad_blocks,
)
from torch_fuser._fused_module import Mode, autocast_state, load
from torch_fuser._fx.pipeline import fuse_graph, rewrite
from torch_fuser._fx.trace import (
    errors_unlogged,
    fake_like,
    new_fake_mode,
    trace,
    with_symbols_if_possible,
)
from torch_fuser._options import Options, parse_options
from torch_fuser._progress import showing_progress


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


def _fuse(
    module: GraphModule, inputs: Sequence[Any], options: Options, suffix: str, symbolic: bool
) -> GraphModule:
    """The names of the graph's constants end with `suffix`."""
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
        with LstmStates():
            result = torch.func.functional_call(module, tensors, arguments[:count], named)
        results, layout = pytree.tree_flatten(result)
        output_layouts.append(layout)
        return results

    with detaching_no_grad_blocks(module):
        traced = trace(flat, [*fake_state, *fakes], mode)
    original_times = timeline(traced.graph, is_functional=True)
    rewrite(traced, options)
    allow_backward(traced.graph)
    accept_any_strides(traced.graph, options)
    fused = fuse_graph(traced, options).graph

    graph = Graph()
    leaf_nodes = _add_inputs(graph, names, inputs)
    assert_like_examples(graph, leaf_nodes, fakes, mode.shape_env)
    sources = [*(graph.create_node("get_attr", name) for name in state), *leaf_nodes]
    timelines = original_times, timeline(fused, is_functional=False)
    assert_apart(graph, leaf_nodes, [times[len(state) :] for times in timelines])
    results: Any = graph.graph_copy(fused, dict(zip(fused.find_nodes(op="placeholder"), sources)))
    if is_plain(output_layouts[0]):
        graph.output(pytree.tree_unflatten(results, output_layouts[0]))
    else:
        state["_containers"] = Containers(output_layouts[0])
        graph.output(graph.create_node("call_module", "_containers", (results,)))
    for node in graph.nodes:
        node.meta.clear()  # fake tensors cannot be saved
        if node.op == "get_attr" and node.target not in state:
            constant = operator.attrgetter(node.target)(traced)
            node.target += suffix
            state[node.target] = constant
    return GraphModule(state, graph)


@contextlib.contextmanager
def _in_mode(module: GraphModule, mode: Mode, flags: dict[Any, bool]) -> Iterator[None]:
    """`flags` has the training mode of submodules that are not to follow `mode`."""
    with contextlib.ExitStack() as stack:
        for part in module.modules():
            stack.callback(setattr, part, "training", part.training)
            part.training = flags.get(part, mode[0])
        for kind in ("cpu", "cuda"):
            stack.enter_context(
                torch.autocast(kind, dict(mode[1]).get(kind), kind in dict(mode[1]), False)
            )
        yield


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
    if settings.check or settings.cuda_graphs or settings.chunk_losses:
        raise ValueError("torch_fuser.fuse has only the options eager_rounding and exclude")
    settings = dataclasses.replace(settings, expect_new_sizes=False, keeps_autograd=True)
    names, keywords = _parameters(module)
    if keywords and len(inputs) != len(names):
        raise TypeError(
            f"example_inputs has {len(inputs)} items, but the exported program takes "
            f"{', '.join(names)}. Give its keyword arguments after the others."
        )
    fakes = new_fake_mode()  # so that the result keeps no example alive
    examples = pytree.tree_map_only(torch.Tensor, lambda x: fake_like(fakes, x, "", False), inputs)
    first: Mode = module.training, autocast_state()
    numbers = itertools.count(1)

    def fuse_for(mode: Mode, suffix: str | None = None) -> GraphModule:
        suffix = f"_{next(numbers)}" if suffix is None else suffix
        attempt = functools.partial(_fuse, module, examples, settings, suffix)
        kept = flags if mode[0] == first[0] else {}
        with showing_progress("fusing a graph"), errors_unlogged(), _in_mode(module, mode, kept):
            return with_symbols_if_possible(attempt)

    flags = {part: part.training for part in module.modules()}
    plain = fuse_for(first, "")
    state = dict(
        [
            *module.named_parameters(remove_duplicate=False),
            *module.named_buffers(remove_duplicate=False),
        ]
    )
    state = dict(plain.named_buffers()) | state
    hidden = list(state.keys() - module.state_dict().keys())
    # Only a submodule that the graph calls can look at its mode. The graph's own code is fixed.
    follows_training = any(
        not isinstance(module.get_submodule(node.target), GraphModule)
        and node.target != "_guards_fn"
        for node in module.graph.find_nodes(op="call_module")
    )
    fused = load(plain, state, hidden, first, module.training, follows_training, {})
    fused._fuse_for = fuse_for
    return fused
