"""Passes that make the extern kernels cheaper: attention, matmuls and convolutions."""
