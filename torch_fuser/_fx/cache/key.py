"""All that decides what one of Dynamo's graphs compiles to, as text.

Whatever is not known to be covered raises `Uncacheable`. In particular, the graph names a custom op
but holds neither its fake function nor its backward, and either may have changed since.
"""

import dataclasses
import functools
import hashlib
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_node_safe
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, extract_tensor_metadata
from torch.fx import GraphModule, Node
from torch.fx.experimental import _config as shapes_config
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols
from torch.fx.node import _get_qualified_name, map_aggregate

from torch_fuser._fx.graph.nodes import SYMBOLIC, hint
from torch_fuser._fx.optimize.constants import example_of
from torch_fuser._library import LIBRARY, PACKAGE_DIR, native
from torch_fuser._options import Options

_LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
# Their bodies are graphs of Dynamo's, which AOTAutograd inlines.
_WITH_BODIES = ("autograd_function_apply", "tag_activation_checkpoint")
_PACKAGES = ("torch", "torch_fuser", "_operator", "operator", "math", "builtins")
_IDLE_VARIABLES = ("CACHE_DIR", "CACHE_MB", "DEBUG", "NVRTC")  # they change no graph


class Uncacheable(Exception):
    """Its text says why."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Uncacheable(reason)


def _describe_target(node: Node) -> str:
    target: Any = node.target
    if node.op != "call_function":
        require(node.op != "call_module", "it calls a module")
        return str(target)
    if isinstance(target, OpOverload | OpOverloadPacket):
        require(str(target).startswith(("aten.", "prims.")), f"it calls the custom op {target}")
        return str(target)
    if isinstance(target, HigherOrderOperator):
        require(target.name() in _WITH_BODIES, f"it calls {target.name()}")
        return str(target.name())
    require(hasattr(target, "__module__"), f"it calls {target}")
    name = _get_qualified_name(target)
    package = name.partition(".")[0]
    require(package in _PACKAGES or target is getattr, f"it calls {name}")
    if package != "torch_fuser":
        try:
            check_node_safe(node)
        except BypassAOTAutogradCache:
            raise Uncacheable(f"it calls {name}") from None
    return name


def _check_operand(item: Any) -> Any:
    require(type(item) in (Node, *_LITERALS), f"an operand is a {type(item).__name__}")
    return item


def _describe_graph(module: GraphModule, state: dict[str, int]) -> Iterator[str]:
    require("_checkpoint_context_fn" not in module.meta, "a function chooses what it checkpoints")
    numbers = {node: number for number, node in enumerate(module.graph.nodes)}

    def spell(item: Any) -> Any:
        # No literal is bytes, and the names of a user's variables do not matter.
        return b"%d" % numbers[item] if isinstance(item, Node) else _check_operand(item)

    for node in module.graph.nodes:
        require(not node.meta.get("unbacked_bindings"), "a size in it depends on data")
        require(not node.meta.get("custom"), "a node in it is annotated")
        if node.op == "get_attr" and node.target in state:
            yield f"state {state[node.target]}"
        elif node.op == "get_attr":
            body: Any = getattr(module, node.target, None)
            require(isinstance(body, GraphModule), "it holds a constant")
            yield repr(list(_describe_graph(body, {})))
        else:
            target = "" if node.op == "placeholder" else _describe_target(node)
            operands = map_aggregate((node.args, node.kwargs), spell)
            yield f"{node.op} {target} {operands!r} {getattr(example_of(node), 'dtype', '')}"


def describe_graph(module: GraphModule) -> str:
    """The module's own tensors, such as an optimizer's state, become AOTAutograd's first inputs."""
    named = (
        module.named_parameters(remove_duplicate=False),
        module.named_buffers(remove_duplicate=False),
    )
    state = {name: index for index, (name, _) in enumerate(itertools.chain(*named))}
    return "\n".join(_describe_graph(module, state))


def describe_inputs(inputs: Sequence[Any]) -> str:
    """Of AOTAutograd's fake inputs. Passes choose by the present sizes, so those count too."""
    lines, storages = [], dict[int, int]()
    symbols = free_symbols([item for item in inputs if isinstance(item, torch.SymInt)])
    for index, item in enumerate(inputs):
        if isinstance(item, SYMBOLIC):
            require(not has_free_unbacked_symbols(item), "the size of an input depends on data")
            lines.append(f"{item} is {hint(item)}")
            continue
        require(type(item) is FakeTensor, f"an input is a {type(item).__name__}")
        require(item.layout == torch.strided and not item.is_nested, "an input is not strided")
        require(free_symbols(item) <= symbols, "the size of an input is no input itself")
        facts = dataclasses.replace(extract_tensor_metadata(item), storage_bytes=None)
        first_alias = storages.setdefault(item.untyped_storage()._cdata, index)
        is_parameter = isinstance(item, torch.nn.Parameter)
        lines.append(f"{facts} {first_alias} {is_parameter} {item.is_leaf} {item._is_view()}")
    return "\n".join(lines)


@functools.cache
def describe_build() -> str:
    digest = hashlib.sha256()
    for path in (*sorted(PACKAGE_DIR.rglob("*.py")), LIBRARY, Path(native.__file__)):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    versions = torch.__version__, torch.version.git_version, sys.version_info[:3]
    return f"{digest.hexdigest()} {versions}"


def describe_devices(module: GraphModule) -> str:
    examples = map(example_of, module.graph.nodes)
    gpus = {x.device.index for x in examples if isinstance(x, torch.Tensor) and x.is_cuda}
    lines = [torch.backends.cpu.get_cpu_capability()]
    for gpu in sorted(gpus):
        about = torch.cuda.get_device_properties(gpu)
        facts = about.name, about.major, about.minor, about.multi_processor_count
        current, cudnn = torch.cuda.current_device(), torch.backends.cudnn.version()
        lines.append(f"{gpu} {facts} {current} {cudnn} {native.gpu_refusal(gpu)}")
    return "\n".join(lines)


def _describe_backends() -> list[Any]:
    """What PyTorch's composite ops ask when they choose a kernel or a formula."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return [
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        *(cuda.cudnn_sdp_enabled(), cuda.fp16_bf16_reduction_math_sdp_allowed()),
        *(torch._C._get_overrideable_sdp_enabled(), torch._C._get_sdp_priority_order()),
        *(cudnn.enabled, cudnn.deterministic, cudnn.benchmark, torch.backends.mkldnn.enabled),
        *(cuda.matmul.fp32_precision, cudnn.conv.fp32_precision),  # type: ignore[attr-defined]
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        *(torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy),
    ]


def _require_plain_modes() -> None:
    context: Any = TracingContext.try_get()
    require(context and context.fake_mode and context.fake_mode.shape_env, "Dynamo is not tracing")
    require(not (context.ddp_optimizer_ctx or context.fakify_first_call), "DDP has split it")
    require(
        not torch._C._autograd._top_saved_tensors_default_hooks(True), "saved-tensor hooks are on"
    )
    require(not torch._C._are_functorch_transforms_active(), "a torch.func transform is on")
    require(not torch._dynamo.compiled_autograd.in_compiled_autograd_region, "it is a backward")
    require(not torch._dynamo.config.caching_precompile, "Dynamo stores its own entries")
    config: Any = torch._functorch.config
    require(
        not any(callable(getattr(config, n)) for n in config._save_config_ignore),
        "a setting is a function",
    )


def describe_settings(options: Options) -> str:
    require(not options.check, "the option 'check' is on")
    require(not (options.cuda_graphs and torch.cuda.is_available()), "it is a CUDA graph")
    _require_plain_modes()
    config: Any = torch._functorch.config
    compiler_config: Any = torch.compiler.config
    variables = [
        (name, text)
        for name, text in sorted(os.environ.items())
        if name.startswith("TORCH_FUSER_")
        and name.removeprefix("TORCH_FUSER_") not in _IDLE_VARIABLES
    ]
    settings = [
        dataclasses.asdict(options) | {"exclude": sorted(options.exclude)},
        variables,
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        [(torch.is_autocast_enabled(on), torch.get_autocast_dtype(on)) for on in ("cpu", "cuda")],
        (torch.is_autocast_cache_enabled(), torch.get_default_dtype(), torch.get_default_device()),
        torch.get_deterministic_debug_mode(),
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        _describe_backends(),
        config.get_config_copy(),
        shapes_config.get_config_copy(),  # type: ignore[attr-defined]
        (torch._inductor.config.fallback_random, compiler_config.cache_key_tag),
    ]
    return "\n".join(map(repr, settings))
