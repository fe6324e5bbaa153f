"""Saves the small TorchScript model that serve.cpp runs: `python export_model.py model.pt`."""

import sys

import torch
from torch import nn

model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 10))
torch.jit.trace(model.eval(), torch.randn(8, 64)).save(sys.argv[1])
