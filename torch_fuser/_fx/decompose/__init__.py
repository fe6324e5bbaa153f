"""Passes that spell ops out in those that kernels can compute."""
