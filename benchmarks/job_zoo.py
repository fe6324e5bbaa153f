"""Everyday jobs, with random weights.

Each takes the backend's `compile` and `size(full, tiny)`, and returns a step. A step returns its
results by name, each a tensor or a list of them.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
Sizer = Callable[[Any, Any], Any]
Step = Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Compiler:
    backend: str

    def __call__(self, function: Any, **settings: Any) -> Any:
        if self.backend == "eager":
            return function
        return torch.compile(function, backend=self.backend, **settings)


def training(model: nn.Module, loss_of: Callable[[], Tensor], autocast: bool = False) -> Step:
    """Forward and backward."""
    parameters = [p for p in model.train().parameters() if p.requires_grad]

    def step() -> dict[str, Any]:
        for p in parameters:
            p.grad = None
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = loss_of()
        loss.backward()
        return {
            "loss": loss.detach(),
            "gradients": [p.grad for p in parameters if p.grad is not None],
        }

    return step


def llama(size: Sizer, **changes: Any) -> Any:
    """Four layers of Llama 3.2 1B."""
    from transformers import LlamaConfig, LlamaForCausalLM

    settings = {
        "hidden_size": size(2048, 64),
        "intermediate_size": size(8192, 128),
        "num_hidden_layers": size(4, 1),
        "num_attention_heads": size(32, 4),
        "num_key_value_heads": size(8, 2),
        "vocab_size": size(128256, 128),
        "tie_word_embeddings": True,
        "eos_token_id": None,
    }
    return LlamaForCausalLM(LlamaConfig(**settings | changes))


def decode(batch: int, compile: Compiler, size: Sizer) -> Step:
    """One token, with a static cache and CUDA graphs."""
    from transformers import StaticCache

    model = llama(size).bfloat16().eval().requires_grad_(False)
    cache, prompt = (
        StaticCache(model.config, max_cache_len=size(1024, 32)),
        torch.randint(128, (batch, size(512, 8))),
    )
    model(prompt, past_key_values=cache)
    token = prompt[:, :1].clone()
    forward = compile(
        lambda token: model(token, past_key_values=cache).logits,
        mode="reduce-overhead",
        fullgraph=True,
    )
    steps = itertools.count()

    @torch.no_grad()
    def step() -> dict[str, Any]:
        if next(steps) % size(256, 16) == 0:  # before the cache is full
            for layer in cache.layers:
                layer.cumulative_length.fill_(prompt.shape[1])
        return {"logits": forward(token), "keys": cache.layers[-1].keys}

    return step


def generate(compile: Compiler, size: Sizer) -> Step:
    """A prompt and 32 new tokens, compiled by transformers itself."""
    from transformers import CompileConfig

    model, prompt = llama(size).bfloat16().eval(), torch.randint(128, (1, size(128, 8)))
    config = CompileConfig(backend=compile.backend, mode="reduce-overhead")
    config._compile_all_devices = True
    settings = (
        {"disable_compile": True} if compile.backend == "eager" else {"compile_config": config}
    )
    settings |= {
        "max_new_tokens": size(32, 3),
        "do_sample": False,
        "cache_implementation": "static",
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    return lambda: {"logits": model.generate(prompt, **settings).logits[1]}


def updating(parameters: list[nn.Parameter], compile: Compiler) -> Step:
    """Clipping and AdamW, with a learning rate that changes. Eager gets the fused AdamW."""
    optimizer = torch.optim.AdamW(
        parameters, lr=torch.tensor(1e-4), capturable=GPU, fused=compile.backend == "eager" or None
    )
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=1000)

    @compile
    def update() -> Tensor:
        norm = nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return norm

    def step() -> dict[str, Any]:
        norm = update()
        schedule.step()
        return {"norm": norm, "moments": [optimizer.state[p]["exp_avg"] for p in parameters]}

    return step


def train_step(compile: Compiler, size: Sizer) -> Step:
    """Forward under autocast, backward, clipping and AdamW."""
    model = llama(
        size,
        hidden_size=size(1024, 64),
        intermediate_size=size(4096, 128),
        num_attention_heads=size(16, 4),
        vocab_size=size(32000, 128),
        use_cache=False,
    )
    ids, forward = torch.randint(model.config.vocab_size, size((8, 1024), (2, 8))), compile(model)
    backward, update = (
        training(model, lambda: forward(ids, labels=ids).loss, autocast=True),
        updating([*model.parameters()], compile),
    )
    return lambda: {"loss": backward()["loss"]} | update()


def adamw(compile: Compiler, size: Sizer) -> Step:
    """Clipping and AdamW alone, on the 72 tensors of six encoder layers."""
    layers = nn.Sequential(
        *(nn.TransformerEncoderLayer(size(768, 16), 4, size(3072, 32)) for _ in range(size(6, 1)))
    )
    parameters = [*layers.parameters()]
    for p in parameters:
        p.grad = torch.randn_like(p)
    update = updating(parameters, compile)
    return lambda: update() | {"parameters": parameters}


def lora(compile: Compiler, size: Sizer) -> Step:
    """Adapters on every linear layer, with gradient checkpointing."""
    import peft

    model = llama(size, use_cache=False).bfloat16()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(
        model,
        peft.LoraConfig(
            r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        ),
    )
    ids, forward = torch.randint(128, size((4, 1024), (2, 8))), compile(model)
    return training(model, lambda: forward(input_ids=ids, labels=ids).loss, autocast=True)


def moe(compile: Compiler, size: Sizer) -> Step:
    """Two layers of Qwen3-MoE, with the router's loss."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    config = Qwen3MoeConfig(
        hidden_size=size(1024, 64),
        moe_intermediate_size=size(512, 32),
        num_experts=size(32, 4),
        num_experts_per_tok=size(4, 2),
        num_hidden_layers=size(2, 1),
        num_attention_heads=size(16, 4),
        vocab_size=size(32000, 128),
        norm_topk_prob=True,
        output_router_logits=True,
        use_cache=False,
    )
    model, ids = (
        Qwen3MoeForCausalLM(config).bfloat16(),
        torch.randint(config.vocab_size, size((8, 1024), (2, 8))),
    )
    forward = compile(model)
    return training(model, lambda: forward(ids, labels=ids).loss)


def flex(compile: Compiler, size: Sizer) -> Step:
    """flex_attention with a causal sliding window. It has a backward only on a GPU."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    length, window = size(4096, 128), size(512, 16)
    mask = create_block_mask(
        lambda b, h, q, k: (q >= k) & (q - k < window), None, None, length, length, device=DEVICE
    )
    qkv = nn.ParameterList(
        torch.randn(size(2, 1), size(8, 2), length, size(64, 16), dtype=torch.bfloat16)
        for _ in range(3)
    ).requires_grad_(GPU)
    forward = compile(
        lambda q, k, v: flex_attention(q, k, v, block_mask=mask).float().square().sum()
    )
    return training(qkv, lambda: forward(*qkv)) if GPU else lambda: {"loss": forward(*qkv)}


def top_p(compile: Compiler, size: Sizer) -> Step:
    """A repetition penalty, a temperature, the nucleus and a draw."""
    batch, words = size((64, 128256), (2, 128))
    logits, seen = 3 * torch.randn(batch, words), torch.randint(words, (batch, size(256, 4)))

    @compile
    def sample(logits: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
        repeated = logits.gather(1, seen)
        logits = (
            logits.scatter(1, seen, torch.where(repeated < 0, repeated * 1.1, repeated / 1.1)) / 0.8
        )
        chances, order = logits.softmax(-1).sort(descending=True)
        chances = chances.masked_fill(chances.cumsum(-1) - chances > 0.9, 0)
        chances = chances / chances.sum(-1, keepdim=True)
        return order.gather(1, torch.multinomial(chances, 1)), chances[:, :64]

    return lambda: {"chances": sample(logits, seen)[1]}


def recommender(compile: Compiler, size: Sizer) -> Step:
    """DLRM: bags of embeddings, their pairwise products and two MLPs."""
    tables, rows, width, batch = size((12, 100_000, 64, 16384), (3, 50, 16, 8))
    bags = nn.ModuleList(nn.EmbeddingBag(rows, width, mode="mean") for _ in range(tables))
    i, j = torch.triu_indices(tables + 1, tables + 1, 1)
    bottom = nn.Sequential(
        nn.Linear(13, 8 * width), nn.ReLU(), nn.Linear(8 * width, width), nn.ReLU()
    )
    top = nn.Sequential(
        nn.Linear(width + len(i), 8 * width),
        nn.ReLU(),
        nn.Linear(8 * width, 4 * width),
        nn.ReLU(),
        nn.Linear(4 * width, 1),
    )
    inputs = (
        torch.randn(batch, 13),
        [torch.randint(rows, (batch * 10,)) for _ in bags],
        torch.arange(batch) * 10,
        torch.rand(batch).round(),
    )

    @compile
    def loss(dense: Tensor, ids: list[Tensor], offsets: Tensor, clicks: Tensor) -> Tensor:
        x = bottom(dense)
        features = torch.stack([x, *(bag(some, offsets) for bag, some in zip(bags, ids))], 1)
        return F.binary_cross_entropy_with_logits(
            top(torch.cat([x, (features @ features.mT)[:, i, j]], 1))[:, 0], clicks
        )

    return training(nn.ModuleList([bags, bottom, top]), lambda: loss(*inputs), autocast=True)


class DiTBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.ada, self.qkv, self.out = (
            heads,
            nn.Linear(width, 6 * width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, shift2, scale2, gate2 = self.ada(F.silu(condition))[:, None].chunk(
            6, -1
        )
        q, k, v = (
            self.qkv(F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
            .unflatten(-1, (3, self.heads, -1))
            .permute(2, 0, 3, 1, 4)
        )
        x = x + gate * self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + gate2 * self.mlp(F.layer_norm(x, x.shape[-1:]) * (1 + scale2) + shift2)


def dit(compile: Compiler, size: Sizer) -> Step:
    """Four blocks of DiT-XL, under autocast."""
    batch, tokens, width, heads = size((64, 256, 1152, 16), (2, 8, 32, 2))
    blocks = nn.ModuleList(DiTBlock(width, heads) for _ in range(size(4, 1)))
    inputs = (
        torch.randn(batch, tokens, width),
        torch.randn(batch, width),
        torch.randn(batch, tokens, width),
    )

    @compile
    def loss(x: Tensor, condition: Tensor, noise: Tensor) -> Tensor:
        for block in blocks:
            x = block(x, condition)
        return F.mse_loss(x, noise)

    return training(blocks, lambda: loss(*inputs), autocast=True)


def gcn(compile: Compiler, size: Sizer) -> Step:
    """Three layers in float32, on a random graph as large as ogbn-arxiv."""
    import torch_geometric.nn

    nodes, edges, width = size((170_000, 1_200_000, 128), (20, 60, 16))
    model = torch_geometric.nn.GCN(width, width, 3, 40, add_self_loops=False)
    x, labels, forward = torch.randn(nodes, width), torch.randint(40, (nodes,)), compile(model)
    pairs = torch.cat([torch.randint(nodes, (2, edges)), torch.arange(nodes).expand(2, -1)], 1)
    return training(model, lambda: F.cross_entropy(forward(x, pairs), labels))


def scan(compile: Compiler, size: Sizer) -> Step:
    """Mamba's selective scan on a prompt, written with associative_scan."""
    from torch._higher_order_ops.associative_scan import associative_scan

    batch, length, width, states = size((4, 1024, 1536, 16), (2, 8, 16, 4))
    inputs = (
        *torch.randn(3, batch, width, length).bfloat16(),
        *torch.randn(2, batch, states, length).bfloat16(),
        -torch.rand(width, states, 1),
    )

    @compile
    def forward(x: Tensor, gate: Tensor, time: Tensor, b: Tensor, c: Tensor, a: Tensor) -> Tensor:
        time = F.softplus(time.float())[:, :, None]
        terms = (time * a).exp(), time * b[:, None] * x[:, :, None]
        _, h = associative_scan(
            lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]),
            terms,
            3,
            combine_mode="pointwise" if GPU else "generic",
        )
        return ((h * c[:, None]).sum(2) * F.silu(gate)).bfloat16()

    return lambda: {"result": forward(*inputs)}


def equivariant(compile: Compiler, size: Sizer) -> Step:
    """One e3nn convolution: harmonics, a tensor product on each edge, and a sum at each atom."""
    import e3nn
    from e3nn import o3

    e3nn.set_optimization_defaults(jit_script_fx=False)
    atoms, edges, n = size((5000, 200_000, 32), (6, 20, 2))
    with torch.device("cpu"):
        paths = [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0), (1, 2, 1)]
        product = o3.TensorProduct(
            f"{n}x0e+{n}x1o",
            "0e+1o+2e",
            f"{n}x0e+{n}x1o",
            [(*path, "uvu", True) for path in paths],
            shared_weights=False,
        )
        radial = nn.Sequential(nn.Linear(1, 64), nn.SiLU(), nn.Linear(64, product.weight_numel))
        model = nn.ModuleList(
            [o3.SphericalHarmonics([0, 1, 2], True), product, radial, nn.Embedding(atoms, 4 * n)]
        ).to(DEVICE)
    inputs = (
        torch.randn(atoms, 3),
        torch.randint(atoms // 2, (edges,)),
        torch.randint(atoms // 2, atoms, (edges,)),
    )

    @compile
    def loss(places: Tensor, source: Tensor, target: Tensor) -> Tensor:
        arrows, features = places[source] - places[target], model[3].weight
        messages = product(
            features[source], model[0](arrows), radial(arrows.norm(dim=1, keepdim=True))
        )
        return torch.zeros_like(features).index_add(0, target, messages).square().mean()

    return training(model, lambda: loss(*inputs))


JOBS: dict[str, Callable[[Compiler, Sizer], Step]] = {
    **{f"decode_{batch}": functools.partial(decode, batch) for batch in (1, 8)},
    **{job.__name__: job for job in (generate, train_step, adamw, lora, moe, flex, top_p)},
    **{job.__name__: job for job in (recommender, dit, gcn, scan, equivariant)},
}
