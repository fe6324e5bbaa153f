"""Keeps attention on PyTorch's fastest kernels. It runs on Dynamo's graph, before one is chosen.

While being traced, model code cannot look at a mask's values, so it builds a mask that in eager it
would have left out. With any mask, flash attention is ruled out; with one that is expanded along
its last axis, so are the other fused kernels, and the whole score matrix is stored.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule, Node

from torch_fuser._fx.graph.nodes import aten, hint
from torch_fuser._fx.optimize.bodies import Bodies, copy_with_bodies
from torch_fuser._fx.optimize.constants import evaluate_constant, example_of
from torch_fuser._fx.optimize.grouped_heads import group_heads

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _classify(mask: Node, bodies: Bodies) -> str:
    """Whether the mask hides nothing ("full"), exactly the future ("causal"), or neither."""
    values = evaluate_constant(mask, bodies)
    if values is None or values.dim() < 2:
        return "other"
    with unset_fake_temporarily():
        visible = values if values.dtype == torch.bool else values == 0
        if values.dtype != torch.bool and not (visible | (values == -torch.inf)).all():
            return "other"
        if visible.all():
            return "full"
        past = torch.ones(values.shape[-2:], dtype=torch.bool, device=values.device).tril()
        return "causal" if (visible == past).all() else "other"


def _with_dense_rows(mask: torch.Tensor) -> torch.Tensor:
    """A copy with a last stride of 1. Its other expanded axes shrink to size 1."""
    if mask.requires_grad:  # each element of an expanded tensor has a gradient of its own
        return mask.contiguous()
    kept = [slice(0, 1) if hint(step) == 0 else slice(None) for step in mask.stride()[:-1]]
    return mask[tuple(kept)].contiguous()


def _fits(mask: Any, query: Any, key: Any) -> bool:
    """Whether eager accepts the mask, so that leaving it out hides no error."""
    scores = [*query.shape[:-1], key.shape[-2]]
    sizes = zip(reversed(mask.shape), reversed(scores))
    return (
        mask.dim() <= len(scores)
        and mask.dtype in (torch.bool, torch.float32, query.dtype)
        and all(isinstance(full, int) and size in (1, full) for size, full in sizes)
    )


def _is_alone_in_training(named: dict[str, Any]) -> bool:
    """PyTorch's fused kernels keep nothing for backward if only the mask needs a gradient."""
    *operands, mask = (example_of(named[name]).requires_grad for name in _PARAMETERS[:4])
    return bool(mask and not any(operands))


def _calls(module: GraphModule) -> dict[Node, dict[str, Any]]:
    nodes = (node for each in Bodies(module).modules for node in each.graph.nodes)
    calls = [node for node in nodes if node.target is F.scaled_dot_product_attention]
    return {node: {**dict(zip(_PARAMETERS, node.args)), **node.kwargs} for node in calls}


def has_attention_dropout(module: GraphModule) -> bool:
    """Which numbers it draws depends on the kernel, and so on the mask."""
    return any(named.get("dropout_p") for named in _calls(module).values())


def _simplify_mask(named: dict[str, Any], bodies: Bodies, kinds: dict[Node, str]) -> None:
    mask: Any = named.get("attn_mask")
    example, query, key = (example_of(item) for item in (mask, named["query"], named["key"]))
    if not isinstance(example, torch.Tensor) or named.get("is_causal") or example.dim() < 2:
        return
    if (source := bodies.source(mask)) not in kinds:
        kinds[source] = _classify(source, bodies)
    kind = kinds[source] if kinds[source] != "other" and _fits(example, query, key) else "other"
    if kind == "full":
        named["attn_mask"] = None
    elif kind == "causal" and example.shape[-2:] == (query.shape[-2], key.shape[-2]):
        named.update(attn_mask=None, is_causal=True)
    elif hint(example.stride(-1)) != 1 and not _is_alone_in_training(named):
        named["attn_mask"] = mask.graph.call_function(_with_dense_rows, (mask,))


def keep_for_eager(module: GraphModule) -> GraphModule:
    """With a simpler mask, a call may get a kernel that can do less, such as no forward mode."""
    return copy_with_bodies(module) if _calls(module) else module


def simplify_masks(module: GraphModule) -> bool:
    """And then groups the heads. Returns whether it has changed the graph."""
    bodies, has_changed = Bodies(module), False
    kinds: dict[Node, str] = {}
    # Which kernel a call gets cannot be tried out if the graph itself limits the choice.
    nodes = (node for each in bodies.modules for node in each.graph.nodes)
    picks_kernels = any(getattr(n.target, "__module__", "") == "torch.nn.attention" for n in nodes)
    for node, given in _calls(module).items():
        named = dict(given)
        with node.graph.inserting_before(node):
            _simplify_mask(named, bodies, kinds)
        if not picks_kernels:
            group_heads(node, named)
        if named != given:
            node.args, node.kwargs, has_changed = (), named, True
    for each in bodies.modules if has_changed else ():
        each.recompile()
    return has_changed


def _attention_as_on_a_gpu(*args: Any, **kwargs: Any) -> torch.Tensor:
    named = {**dict(zip(_PARAMETERS, args)), **kwargs}
    query, key, value = (named[name] for name in _PARAMETERS[:3])
    mask = named.get("attn_mask")
    if any(tensor.dim() != 4 for tensor in (query, key, value)):
        return F.scaled_dot_product_attention(*args, **kwargs)
    causal, dropout = named.get("is_causal", False), named.get("dropout_p", 0.0)
    if mask is None:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal)[0]
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, mask, True, dropout, causal)[0]


def keep_attention_whole(module: GraphModule) -> None:
    """On the meta device PyTorch would spell attention out, and explain() would show that."""
    for node in _calls(module):
        if example_of(node).is_meta:
            node.target = _attention_as_on_a_gpu
    for each in Bodies(module).modules:
        each.recompile()
