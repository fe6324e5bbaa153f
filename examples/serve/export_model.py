"""Saves the small TorchScript model that serve.cpp runs: `python export_model.py model.pt`."""

import sys

import torch
from torch import nn
from torch.jit._trace import trace  # PyTorch 2.16 no longer exports it from torch.jit

model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 10))
trace(model.eval(), torch.randn(8, 64)).save(sys.argv[1])
