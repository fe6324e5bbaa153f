"""Checks a random share of all the OpInfo samples of the table's ops, in several processes.

    python test/python/opinfo_sweep.py --share 0.05 --workers 16

It prints the counts, and the first failure of each op. `pytest --slow` checks every sample instead.
"""

import argparse
import collections
import multiprocessing
import os
import random
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from tqdm import tqdm


def load_suite():
    """It is slow to import, and starts CUDA, so only workers do."""
    warnings.simplefilter("ignore")
    import test_opinfo
    import torch

    torch.set_num_threads(1)
    return test_opinfo


def count_ops():
    return len(load_suite().OPS)


def check_op(position, share, seed):
    suite, failures = load_suite(), {}
    op, chooser = suite.OPS[position], random.Random(f"{seed} {position}")
    suite.counts.clear()

    def chooses():  # a group, and then a sample of it: making them all would take too long
        return chooser.random() < share**0.5

    for sample, dynamic in suite.every_sample(op, chooses):
        for call in suite.distinct_calls(op, sample) if chooses() else ():
            try:
                suite.verify(call, dynamic)
            except Exception as error:
                suite.counts["failed"] += 1
                cause = " ".join(repr(error.__cause__ or error).split())
                failures.setdefault(call.name, f"{str(call)[:400]}\n    {cause[:400]}")
    return suite.counts, list(failures.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--share", type=float, default=0.01)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["TORCH_FUSER_STRICT"] = os.environ["TORCH_FUSER_EMULATE"] = "1"
    sys.path.insert(0, str(Path(__file__).parents[2]))

    counts = collections.Counter()
    with ProcessPoolExecutor(options.workers, multiprocessing.get_context("spawn")) as pool:
        ops = max(job.result() for job in [pool.submit(count_ops) for _ in range(options.workers)])
        jobs = [pool.submit(check_op, op, options.share, options.seed) for op in range(ops)]
        interval = 0.1 if sys.stderr.isatty() else 5
        for job in (bar := tqdm(as_completed(jobs), total=ops, mininterval=interval)):
            found, failures = job.result()
            counts += found
            bar.set_postfix_str(f"{counts['fused']} of {counts.total()} fused", refresh=False)
            for failure in failures:
                print(failure, flush=True)
    for outcome, count in counts.most_common():
        print(f"{count:7} {count / counts.total():7.2%} {outcome}")
    return counts["failed"] > 0 or counts["fused"] == 0


if __name__ == "__main__":
    sys.exit(main())
