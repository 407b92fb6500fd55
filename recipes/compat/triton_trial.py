"""The smallest Triton kernel. It has a module of its own, since Triton may be absent."""

import triton
import triton.language as tl


@triton.jit
def write_one(cell):
    """Write 1.0 to the tensor `cell`."""
    tl.store(cell, 1.0)
