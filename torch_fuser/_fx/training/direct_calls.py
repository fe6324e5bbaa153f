"""Lets autograd call an ordinary backward directly.

AOTAutograd's wrapper around it serves subclasses, writes to inputs, results that are views and
more. For a small graph that has none of those, it takes the host longer than the kernels do.
"""

from typing import Any
from unittest import mock

import torch
from torch._functorch._aot_autograd.schemas import OutputType

from torch_fuser._library import KNOWS_AOT_AUTOGRAD

_PLAIN_TYPES = frozenset((torch.Tensor, type(None)))


def _is_ordinary(function: Any) -> bool:
    """Whether the wrapper would only put the saved tensors and the gradients in one list."""
    if (facts := getattr(function, "metadata", None)) is None or function.maybe_subclass_metadata:
        return False
    strides = (getattr(each.memory_format, "stride", None) for each in facts.subclass_tangent_meta)
    return (
        # That is our mark on a gradient whose strides InputLayouts sees to.
        all(type(each) is type(mock.ANY) for each in strides)
        and all(each.output_type is OutputType.non_alias for each in facts.output_info)
        and not (facts.num_mutated_inp_runtime_indices or facts.num_backward_tokens)
        and not (facts.is_rng_op_functionalized or facts.num_graphsafe_rng_states)
    )


def call_directly(node: Any) -> None:
    """For the later calls of the autograd function whose node is running a backward of ours."""
    function: Any = getattr(node, "_forward_cls", None)
    if not (KNOWS_AOT_AUTOGRAD and _is_ordinary(function)):
        return
    if node._tensors_no_vc_check or node.opaque_objects:
        return
    wrapper, run = function.backward, function.compiled_bw
    wanted = [at for at, each in enumerate(function.metadata.output_info) if each.requires_grad]

    def backward(ctx: Any, *gradients: Any) -> Any:
        if (
            torch.is_grad_enabled()
            or torch._C._is_any_autocast_enabled()
            or torch._C._get_deterministic_algorithms()
            or torch._C._are_functorch_transforms_active()
            or not _PLAIN_TYPES.issuperset(map(type, gradients))
        ):
            return wrapper(ctx, *gradients)
        inputs = [*ctx.symints, *ctx.saved_tensors, *map(gradients.__getitem__, wanted)]
        ctx.maybe_clear_saved_tensors()
        return tuple(run(inputs))

    torch._dynamo.eval_frame.skip_code(backward.__code__)  # it may run inside a compiled function
    function.backward = staticmethod(backward)
