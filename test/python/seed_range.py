"""The command line of the fuzzers that assert: `FIRST_SEED END`."""

import os
import sys

from helpers import DEVICE


def run_seeds(check_seed, counted=""):
    """Prints each failure, and exits. `counted` says what a true result of `check_seed` means."""
    os.environ |= {"TORCH_FUSER_STRICT": "1", "TORCH_FUSER_EMULATE": str(int(DEVICE == "cpu"))}
    failures = count = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            count += bool(check_seed(seed))
        except AssertionError as failure:
            failures += 1
            print(seed, str(failure)[:900], flush=True)
    print(f"{failures} failed" + (f", and {count} {counted}" if counted else ""))
    sys.exit(failures > 0)
