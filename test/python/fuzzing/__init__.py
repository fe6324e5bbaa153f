"""A seeded differential fuzzer: random programs as kernels, against PyTorch.

cd test/python && PYTHONPATH=../.. python -m fuzzing 0 20000
"""
