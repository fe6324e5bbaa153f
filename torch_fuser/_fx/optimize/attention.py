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
from torch_fuser._fx.optimize.constants import evaluate_constant, example_of

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def _classify(mask: Node) -> str:
    """Whether the mask hides nothing ("full"), exactly the future ("causal"), or neither."""
    values = evaluate_constant(mask)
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
    calls = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    return {node: {**dict(zip(_PARAMETERS, node.args)), **node.kwargs} for node in calls}


def has_attention_dropout(module: GraphModule) -> bool:
    """Which numbers it draws depends on the kernel, and so on the mask."""
    return any(named.get("dropout_p") for named in _calls(module).values())


def simplify_masks(module: GraphModule) -> bool:
    """Returns whether it may have changed the graph."""
    graph = module.graph
    kinds: dict[Node, str] = {}
    for node, named in _calls(module).items():
        mask: Any = named.get("attn_mask")
        example, query, key = (example_of(item) for item in (mask, named["query"], named["key"]))
        if not isinstance(example, torch.Tensor) or named.get("is_causal") or example.dim() < 2:
            continue
        if mask not in kinds:
            kinds[mask] = _classify(mask)
        kind = kinds[mask] if kinds[mask] != "other" and _fits(example, query, key) else "other"
        if kind == "full":
            named["attn_mask"] = None
        elif kind == "causal" and example.shape[-2:] == (query.shape[-2], key.shape[-2]):
            named.update(attn_mask=None, is_causal=True)
        elif hint(example.stride(-1)) != 1 and not _is_alone_in_training(named):
            with graph.inserting_before(node):
                named["attn_mask"] = graph.call_function(_with_dense_rows, (mask,))
        node.args, node.kwargs = (), named
    if kinds:
        module.recompile()
    return bool(kinds)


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
    module.recompile()
