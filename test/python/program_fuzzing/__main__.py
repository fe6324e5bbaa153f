"""Runs a range of seeds, and prints each failing program."""

import argparse
import faulthandler
import gc
import os
import sys

import torch
from tqdm import tqdm

import torch_fuser
from program_fuzzing.checker import InvalidError, find_failure, shrink
from program_fuzzing.program import generate

parser = argparse.ArgumentParser(prog="python -m program_fuzzing", description=__doc__)
parser.add_argument("first", type=int)
parser.add_argument("end", type=int)
parser.add_argument("--backend", default="fuser", help="aot_eager shows PyTorch's own faults")
parser.add_argument("--no-shrink", action="store_true", help="print programs as they were drawn")
flags = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["TORCH_FUSER_STRICT"] = "1"
os.environ["TORCH_FUSER_EMULATE"] = str(int(device == "cpu"))
torch.set_num_threads(1)
# Dynamo times each graph's guards for its logs, which takes a twentieth of a run.
torch._C._dynamo.guards.profile_guard_manager = lambda *_: 0.0
faulthandler.enable()
ran = failures = 0
for seed in tqdm(range(flags.first, flags.end), mininterval=0.1 if sys.stderr.isatty() else 60):
    program = generate(seed)
    try:
        failure = find_failure(program, device, flags.backend)
    except InvalidError:
        continue
    ran += 1
    if ran == 1:
        gc.freeze()  # or each collection would walk all of PyTorch's modules
    if failure:
        failures += 1
        if not flags.no_shrink:
            program = shrink(program, device, flags.backend)
            failure = find_failure(program, device, flags.backend) or failure
        print(f"seed {seed}: {failure}\n{program}\n", flush=True)
print(f"{ran} programs that eager accepts, {failures} failures; {torch_fuser.stats()}")
sys.exit(failures > 0)
