"""The worker processes of the two sweeps over PyTorch's OpInfo."""

import collections
import multiprocessing
import os
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from tqdm import tqdm


def add_flags(parser):
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seed", type=int, default=0)


def _start_worker():
    import torch

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.environ["TORCH_FUSER_STRICT"] = "1"
    os.environ["TORCH_FUSER_EMULATE"] = "0" if torch.cuda.is_available() else "1"


def sweep(list_ops, check_op, workers):
    """Runs `check_op` on each item of `list_ops()`, prints its faults, and adds up its counts.

    Both run in the workers, since OpInfo is slow to import and starts CUDA. `check_op` returns a
    Counter and a list of texts. One that raises, or whose worker dies, counts as "failed".
    """
    sys.path.insert(0, str(Path(__file__).parents[2]))
    totals = collections.Counter()
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker) as pool:
        listings = [pool.submit(list_ops) for _ in range(workers)]  # all import at once
        jobs = {pool.submit(check_op, op): op for op in listings[0].result()}
        interval = 0.1 if sys.stderr.isatty() else 5
        for job in (bar := tqdm(as_completed(jobs), total=len(jobs), mininterval=interval)):
            if error := job.exception():
                counts, faults = {"failed": 1}, [f"op {jobs[job]}: {error!r}"[:300]]
            else:
                counts, faults = job.result()
            totals.update(counts)
            bar.set_postfix_str(f"{totals['failed']} of {totals.total()} failed", refresh=False)
            for fault in faults:
                print(fault, flush=True)
    return totals
