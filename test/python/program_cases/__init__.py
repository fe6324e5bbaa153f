"""Programs in the spirit of public bug reports about compiling PyTorch models.

Each case runs a program in eager and compiled, and raises if the two differ. Its source names the
report or document that gave the kind of fault. The programs are our own.
"""

from program_cases import memory, rewrites, training
from program_cases.common import CASES

__all__ = ["CASES", "memory", "rewrites", "training"]
