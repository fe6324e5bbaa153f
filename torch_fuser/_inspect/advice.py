"""What a user can do about each thing that explain() finds, and the order in which to say it."""

import dataclasses
import re
from collections.abc import Iterable

from torch_fuser._fx.chunks.losses import NEEDS_FOURTH_PRODUCT, RETURNED
from torch_fuser._inspect.report import Finding

_LEAST_SHARE = 0.01  # of the call's traffic
_USE_A_MASK = "Keep the shape fixed, and use a mask with torch.where."
# For each kind, patterns of "<op>: <reason>". The first that matches gives the remedy.
_REMEDIES = {
    "graph break": {
        r"logg(er|ing)|\bprint\b|warn": "Log outside the compiled function, or remove the cause of "
        "the message.",
        r"(?i)data.dependent (branch|jump)": "Choose with torch.where or torch.cond.",
        r"item\(\)|tolist|\.item\b": "Keep the value in a tensor, and read it after the call.",
        r"(?i)dynamic shape|data.dependent": _USE_A_MASK,
        r"graph_break\(\)|compiler\.disable": "Remove that call or decorator if it is not needed.",
        r"\bbackward\b": "Call backward outside the compiled function.",
    },
    "logits": {
        re.escape(RETURNED): "Return only the loss from the compiled function.",
        re.escape(NEEDS_FOURTH_PRODUCT): 'options={"chunk_losses": True} saves the memory, for a '
        "fourth matmul beside the layer's three.",
        r"index(_put)? does not": "Pick each row's token with gather instead of indexing.",
        "row by row": "Make each row's loss depend on that row alone, and combine rows afterwards.",
    },
    "unfused": {
        "option 'exclude'": "Take it out of the option.",
        "complex.* is not supported": "Compute on the real and imaginary parts.",
        "is not supported": "Use a dtype that the table of ops lists.",
        "only move and convert float8": "Convert to bfloat16 or float32 first.",
        "depends on (the )?data": _USE_A_MASK,
        "between devices|on the .* device": "Make the tensor on the GPU, outside the hot path.",
        "use_deterministic_algorithms": "Turn that off, unless runs must repeat bit for bit.",
        "so long a sort": "If only the first few are needed, use topk with k up to 256.",
        "elements of up to 32 bits": "Sort 32-bit values.",
        "gaps in memory": "Call contiguous() on its operand.",
        "only plain strided": "Use a dense tensor.",
        "not in the table": "If it can be written with the ops in the table, write it so.",
    },
    "cut": {
        "another row|different axes|column sums": "If the formula allows, reduce along one axis.",
        "mixes axes|do not line up": "Reshape or transpose before or after these ops, not between.",
        "in two orders": "Keep these tensors in one memory layout.",
        "cat of many": "Keep the parts in one tensor from the start.",
    },
}


def remedy_for(kind: str, subject: str, reason: str) -> str:
    matching = (
        remedy
        for pattern, remedy in _REMEDIES[kind].items()
        if re.search(pattern, f"{subject}: {reason}")
    )
    return next(matching, "")


def rank(findings: Iterable[Finding], traffic: int) -> list[Finding]:
    """Graph breaks, and then the costliest of the rest. What each layer repeats is said once."""
    merged: dict[Finding, Finding] = {}
    for each in findings:
        key = dataclasses.replace(each, bytes=0)
        before = merged.get(key, dataclasses.replace(key, count=0))
        # Dynamo meets one break again in each function that is on the stack.
        count = 1 if each.kind == "graph break" else before.count + 1
        merged[key] = dataclasses.replace(key, count=count, bytes=before.bytes + each.bytes)
    kept = [
        dataclasses.replace(
            each, remedy=remedy_for(each.kind, each.subject, each.reason) or each.remedy
        )
        for each in merged.values()
        if each.kind == "graph break" or each.bytes >= max(_LEAST_SHARE * traffic, 1)
    ]
    return sorted(kept, key=lambda each: (each.kind != "graph break", -each.bytes))
