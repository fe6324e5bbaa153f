"""@torch_fuser.op: a Python function as a fused operator."""
