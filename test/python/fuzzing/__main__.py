"""Runs a range of seeds, and writes a small script for each failure."""

import argparse
import faulthandler
import os
import sys
import time
from pathlib import Path

import torch
from tqdm import tqdm

import torch_fuser
from fuzzing.checker import find_failure, shrink
from fuzzing.conversions import generate_conversions
from fuzzing.generator import generate
from fuzzing.integers import generate_integers
from fuzzing.layers import generate_layer

parser = argparse.ArgumentParser(prog="python -m fuzzing", description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("end", type=int)
kind = parser.add_mutually_exclusive_group()
for flag, draw, what in [
    ("--layers", generate_layer, "programs shaped like layers"),
    ("--integers", generate_integers, "integer arithmetic on extreme values"),
    ("--conversions", generate_conversions, "float8, bit casts and special functions too"),
]:
    kind.add_argument(flag, dest="draw", action="store_const", const=draw, help=f"draw {what}")
parser.add_argument("--elements", type=int, default=1 << 14, help="the size of the largest input")
parser.add_argument(
    "--scripts", type=Path, default=Path("fuzz_failures"), help="the folder for them"
)
parser.add_argument("--most-failures", type=int, default=10, help="stop after this many")
parser.add_argument(
    "--timeout", type=float, default=300, help="give up if a program takes this long"
)
flags = parser.parse_args()

os.environ["TORCH_FUSER_STRICT"] = os.environ["TORCH_FUSER_EMULATE"] = "1"
torch.set_num_threads(1)
faulthandler.enable()
ran = failures = 0
seeds = tqdm(
    range(flags.first, flags.end), mininterval=0.1 if sys.stderr.isatty() else 60, miniters=1
)
for seed in seeds:
    seeds.set_postfix_str(f"seed {seed}", refresh=False)
    faulthandler.dump_traceback_later(flags.timeout, exit=True)
    start = time.process_time()
    case, ran = (flags.draw or generate)(seed, flags.elements), ran + 1
    failure = find_failure(case)
    faulthandler.cancel_dump_traceback_later()
    if (seconds := time.process_time() - start) > 5:
        print(f"seed {seed} took {seconds:.0f} s", flush=True)
    if failure:
        print(f"seed {seed} fails, and is being shrunk", flush=True)
        case, failures = shrink(case), failures + 1
        flags.scripts.mkdir(exist_ok=True)
        (flags.scripts / f"seed_{seed}.py").write_text(case.script())
        print(
            f"seed {seed}: {find_failure(case) or failure}\n{case.script(with_imports=False)}",
            flush=True,
        )
        if failures == flags.most_failures:
            break
print(f"{ran} programs, {failures} failures; {torch_fuser.stats()}")
sys.exit(failures > 0)
