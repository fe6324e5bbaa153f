"""Checks a random share of all the OpInfo samples of the table's ops, in several processes.

    python test/python/opinfo_sweep.py --share 0.05 --workers 16

It prints the counts, and the first failure of each op. `pytest --slow` checks every sample instead.
"""

import argparse
import functools
import random
import sys

import sweep_pool


def load_suite():
    import test_opinfo

    return test_opinfo


def list_ops():
    return range(len(load_suite().OPS))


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
    sweep_pool.add_flags(parser)
    options = parser.parse_args()
    check = functools.partial(check_op, share=options.share, seed=options.seed)
    counts = sweep_pool.sweep(list_ops, check, options.workers)
    for outcome, count in counts.most_common():
        print(f"{count:7} {count / counts.total():7.2%} {outcome}")
    return counts["failed"] > 0 or counts["fused"] == 0


if __name__ == "__main__":
    sys.exit(main())
