"""Checks random OpInfo samples of every op, in several processes, until the time is up.

    python test/python/opinfo_sweep.py --seconds 60 --workers 16

It prints the counts, and the first failure of each op. `pytest --slow` checks every sample instead.
"""

import argparse
import collections
import itertools
import multiprocessing
import os
import random
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def random_calls(suite, op, rng):
    """Up to four samples of each dtype and kind, in a random order."""
    dtypes = [dtype for dtype in suite.DTYPES if dtype in op.supported_dtypes(suite.DEVICE)]
    groups = list(itertools.product(dtypes, ["plain", "strided", "reference"]))
    for dtype, kind in rng.sample(groups, len(groups)):
        samples = list(itertools.islice(suite.samples_of(op, dtype, kind), 60))
        for sample in rng.sample(samples, min(len(samples), 4)):
            yield from {str(call): call for call in suite.calls_of(op, sample)}.values()


def work(worker, workers, seed, deadline):
    warnings.simplefilter("ignore")
    import test_opinfo as suite  # slow, and it starts CUDA, so only workers import it
    import torch

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    rng, failures = random.Random(seed), {}
    turns = collections.deque(
        (op, random_calls(suite, op, rng)) for op in suite.OPS[worker::workers]
    )
    while turns and time.time() < deadline:
        op, calls = turns.popleft()
        try:
            call = next(calls, None)
        except RuntimeError as error:
            suite.counts["eager raised"] += 1
            print(f"eager raised in {op.full_name}: {str(error)[:200]}", file=sys.stderr)
            continue
        if call is None:
            continue
        turns.append((op, calls))
        try:
            suite.verify(call, dynamic=rng.random() < 0.3)
        except Exception as error:
            suite.counts["failed"] += 1
            cause = " ".join(repr(error.__cause__ or error).split())
            failures.setdefault(call.name, f"{str(call)[:400]}\n    {cause[:400]}")
    return suite.counts, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["TORCH_FUSER_STRICT"] = os.environ["TORCH_FUSER_EMULATE"] = "1"
    sys.path.insert(0, str(Path(__file__).parents[2]))

    deadline, counts = time.time() + options.seconds, collections.Counter()
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(work, worker, options.workers, options.seed, deadline)
            for worker in range(options.workers)
        ]
        for job in jobs:
            found, failures = job.result()
            counts += found
            for failure in failures.values():
                print(failure, flush=True)
    print(f"OpInfo calls: {dict(counts)}")
    return counts["failed"] > 0 or counts["fused"] == 0


if __name__ == "__main__":
    sys.exit(main())
