"""Helpers for the tests of the TorchScript pass."""

import pytest
import torch
from torch.jit._script import script
from torch.jit._trace import trace

import torch_fuser

IGNORED_WARNINGS = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


@pytest.fixture
def fusing():
    with torch_fuser.enabled():
        yield


def convert(how, fn, inputs):
    if how == "trace":
        return trace(fn, inputs, check_trace=False)
    if isinstance(fn, torch.nn.Module):
        return script(fn)
    # `script` keeps one graph for each function, which another test may have optimized.
    return torch._C._create_function_from_graph("fresh", script(fn).graph.copy())


def optimize(fn, *inputs):
    """PyTorch profiles a call or two before it runs the passes."""
    for _ in range(2):
        fn(*inputs)
    return fn


def last_kinds():
    """The ops of the graph that ran last."""

    def kinds(block):
        for node in block.nodes():
            yield node.kind()
            for inner in node.blocks():
                yield from kinds(inner)

    graph = torch.jit.last_executed_optimized_graph()
    return [kind for kind in kinds(graph) if not kind.startswith("prim::")]
