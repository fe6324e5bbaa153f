"""A fuzzer of whole programs: a seed gives a module and its caller, run compiled and in eager.

The fuzzer in `fuzzing` tests kernels. This one tests the graph rewrites and what surrounds them.
"""
