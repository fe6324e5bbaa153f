"""Times one step of decoding, with CUDA graphs, against the floor of its weights and its cache.

python -m benchmarks.decode
python -m benchmarks.decode batches --plot decode.png
python -m benchmarks.decode llama_1b --check 10000 --variant TORCH_FUSER_DISABLE=dependent_launch

A name is a model, then perhaps a format, a batch and the cached positions: llama_1b.int8.b4.p512.
"""

import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

import torch_fuser
from benchmarks import common
from benchmarks.decode_zoo import FORMATS, MODELS, SMALL, build_model, weight_bytes
from benchmarks.job_zoo import Compiler
from benchmarks.workers import Job, Result, run_in_groups
from torch_fuser._inspect import measure

_STEPS = 16  # that are timed at once; the cache then goes back to its length
_PREFILLED = 4096  # tokens at once


@dataclass(frozen=True)
class Case:
    family: str
    model: str = "llama_1b"
    weights: str = ""
    batch: int = 1
    positions: int = 512

    @property
    def name(self) -> str:
        batch = f"b{self.batch}" * (self.batch != 1)
        positions = f"p{self.positions}" * (self.positions != 512)
        return ".".join(filter(None, (self.model, self.weights, batch, positions)))


CASES = [
    *(Case("batches", batch=2**power) for power in range(8)),
    *(Case("formats", weights=name) for name in FORMATS),
    *(Case("models", name) for name in list(MODELS)[1:]),
    *(Case("lengths", positions=length) for length in (16, 128, 2048, 8192, 32768)),
]


@dataclass
class DecodingJob(Job):
    case: Case
    backend: str
    small: bool
    checked_steps: int

    @torch.no_grad()
    def prepare(self) -> Result:
        from transformers import StaticCache

        torch.manual_seed(0)
        kind, settings = MODELS[self.case.model]
        batch = self.case.batch
        self._filled = min(self.case.positions, 8) if self.small else self.case.positions
        with common.find_device():
            model = build_model(
                kind,
                settings | SMALL if self.small else settings,
                torch.bfloat16,
                self.case.weights,
            )
            prompt = torch.randint(model.config.vocab_size, (batch, self._filled))
        cache = StaticCache(model.config, max_cache_len=self._filled + max(self._filled, _STEPS))
        for part in prompt.split(max(_PREFILLED // batch, 1), 1):
            model(part, past_key_values=cache, logits_to_keep=1)
        self._model, self._cache, self._token = model, cache, prompt[:, :1].clone()
        forward = Compiler(self.backend)(
            lambda token: model(token, past_key_values=cache).logits,
            mode="reduce-overhead",
            fullgraph=True,
        )
        self._step = torch.no_grad()(lambda: forward(self._token))
        start = time.perf_counter()
        logits = self._step().float()
        measure.synchronize(common.find_device())
        result: Result = {"first_step_s": time.perf_counter() - start}
        self._rewind()
        eager = model(self._token, past_key_values=cache).logits.float()
        result["distance"] = float((logits - eager).norm() / eager.norm())
        cached = sum(
            x[:, :, : self._filled].nbytes for c in cache.layers for x in (c.keys, c.values)
        )
        self._bytes = weight_bytes(model) + cached
        if self.backend == "fuser":
            stats = torch_fuser.stats()
            result["faults"] = ["it fell back"] * bool(stats.fallbacks + stats.declined)
        return result

    def _rewind(self) -> None:
        for layer in self._cache.layers:
            layer.cumulative_length.fill_(self._filled)

    def _round(self, steps: int) -> float:
        """Microseconds a step, once the host is a step ahead, as it is in a long run."""
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._rewind()
        self._step()
        start.record()
        for _ in range(steps - 1):
            self._step()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / (steps - 1) * 1e3

    def run(self) -> Result:
        if self.small:
            start = time.perf_counter()
            self._rewind()
            self._step()
            return {"us": (time.perf_counter() - start) * 1e6}
        result: Result = {"us": statistics.median(self._round(_STEPS) for _ in range(12))}
        torch.cuda.reset_peak_memory_stats()
        self._round(2)
        result["peak_gib"] = torch.cuda.max_memory_allocated() / 2**30
        result["floor_us"] = self._bytes / measure.copy_bandwidth() * 1e6
        return result

    @torch.no_grad()
    def check(self) -> Result:
        """A digest of many steps' logits, while a weight changes and another stream is busy."""
        device = common.find_device()
        weight, noise = list(self._model.parameters())[-2], torch.ones(1 << 22, device=device)
        other = torch.get_device_module(device).Stream()
        total = torch.zeros((), dtype=torch.int64, device=device)
        for step in range(self.checked_steps):
            if step % _STEPS == 0:
                self._rewind()
            with torch.get_device_module(device).stream(other):
                noise.sin_()
            weight.neg_()
            logits = self._step()
            total = total * 31 + logits.view(torch.int16).sum()
            self._token.copy_(logits.argmax(-1))
        return {"digest": f"{int(total) % 2**32:08x}"} if self.checked_steps else {}

    def profile(self) -> Result:
        self._rewind()
        kernels = measure.kernel_times(self._step) if torch.cuda.is_available() else []
        return {"profile": sorted(kernels, key=lambda kernel: -kernel[2])}


def _plot(results: dict[str, dict[str, Result]], path: Path) -> None:
    from matplotlib import pyplot, ticker

    cases = [case for case in CASES if case.family == "batches" and case.name in results]
    _, axes = pyplot.subplots(figsize=(6.4, 3.2), layout="constrained")
    for label in results[cases[0].name]:
        timed = [case for case in cases if "us" in results[case.name][label]]
        speeds = [case.batch / results[case.name][label]["us"] * 1e6 for case in timed]
        axes.loglog([case.batch for case in timed], speeds, "o-", label=label)
    axes.set(xlabel="Batch size", ylabel="Tokens a second", xticks=[case.batch for case in cases])
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter("{x:,.0f}")
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.minorticks_off()
    axes.legend()
    pyplot.savefig(path)


def main() -> None:
    parser = common.new_parser(__doc__, workers=4)
    parser.set_defaults(backends=["inductor", "fuser"])
    parser.add_argument("--profile", type=int, nargs="?", const=10, default=0, help="list kernels")
    parser.add_argument(
        "--check",
        type=int,
        default=0,
        metavar="STEPS",
        help="compare the fuser's variants bit for bit",
    )
    parser.add_argument("--plot", type=Path, help="draw tokens a second against batch size")
    flags = common.parse(parser)
    cases = common.select(flags.names, CASES, lambda case: [case.name, case.family])
    if flags.plot and not any(case.family == "batches" for case in cases):
        parser.error("--plot needs a case of the family 'batches'")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as caches:
        jobs = [
            DecodingJob(
                case.name,
                each.label,
                each.environment | common.own_caches(f"{caches}/{case.name}-{number}"),
                case,
                each.backend,
                flags.small,
                flags.check if each.backend == "fuser" else 0,
            )
            for case in cases
            for number, each in enumerate(common.contenders(flags, **common.UNVERIFIED))
        ]
        record = common.Record(jobs, flags.json, small=flags.small, workers=flags.workers)
        phases = ["run", *["profile"] * bool(flags.profile), *["check"] * bool(flags.check)]
        run_in_groups(jobs, phases, flags.workers, flags.timeout, record.save)

    rows = []
    formats = {"us": ".0f", "fraction": ".2f", "speedup": ".2f", "peak_gib": ".2f"}
    formats |= {"first_step_s": ".1f", "distance": ".1e", "digest": "s"}
    for name, results in record.results.items():
        digests = {result["digest"] for result in results.values() if "digest" in result}
        for label, result in results.items():
            if "floor_us" in result:
                result["fraction"] = result["floor_us"] / result["us"]
            if "us" in result and "us" in results.get("inductor", {}):
                result["speedup"] = results["inductor"]["us"] / result["us"]
            if len(digests) > 1 and "digest" in result:
                result.setdefault("faults", []).append("the variants' logits differ")
            figures = {key: format(result[key], it) for key, it in formats.items() if key in result}
            rows.append({"case": name, "backend": label} | figures)
            common.print_profile(f"{name} [{label}]", result.get("profile", []), flags.profile)
    print(f"\nOn {record.facts['device']}. A distance is from eager's logits.\n")
    print(measure.format_table(rows))
    if flags.plot:
        _plot(record.results, flags.plot)
    record.finish()


if __name__ == "__main__":
    main()
