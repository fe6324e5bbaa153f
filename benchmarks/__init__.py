"""Commands that measure torch_fuser against eager and Inductor. See benchmarks/README.md."""
