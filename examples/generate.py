"""Continues a prompt with any causal model of Hugging Face, and prints tokens a second.

python examples/generate.py distilbert/distilgpt2 "The capital of France is"

Without a GPU, set TORCH_FUSER_EMULATE=1.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

import torch_fuser  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="a name on the hub, or a folder")
parser.add_argument("prompt")
parser.add_argument("--tokens", type=int, default=128)
parser.add_argument("--temperature", type=float, default=0.8)
parser.add_argument("--top-k", type=int, default=50, help="1 always takes the likeliest token")
flags = parser.parse_args()
if min(flags.tokens, flags.top_k, flags.temperature) <= 0:
    parser.error("--tokens, --top-k and --temperature must be above 0")

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(flags.model)
model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=dtype).to(device).eval()
prompt = tokenizer(flags.prompt, return_tensors="pt").input_ids.to(device)
cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + flags.tokens)


def next_token(tokens: torch.Tensor) -> torch.Tensor:
    logits = model(tokens, past_key_values=cache).logits[:, -1].float()
    best, candidates = (logits / flags.temperature).topk(flags.top_k)
    # With Gumbel noise, the largest is a sample of the softmax.
    noisy = best - (-torch.rand_like(best).log()).log()
    return candidates.gather(-1, noisy.argmax(-1, keepdim=True))


step = torch.compile(next_token, backend="fuser", mode="reduce-overhead")
times = []
with torch.no_grad():
    made = [next_token(prompt)]
    while len(made) < flags.tokens and made[-1].item() != tokenizer.eos_token_id:
        times.append(time.perf_counter())
        made.append(step(made[-1]).clone())
print(tokenizer.decode(torch.cat([prompt, *made], 1)[0]))
warm = times[3:]  # the first steps compile, and record the CUDA graph
if len(warm) > 1:
    print(f"{(len(warm) - 1) / (warm[-1] - warm[0]):.1f} tokens a second")
