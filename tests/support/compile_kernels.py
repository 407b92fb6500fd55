"""Compiles each kernel, with the arguments that its launcher gives it, for GPUs that need not be here."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from plugins.fast import kernels

TYPES = {torch.float32: "*fp32", torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float8_e4m3fn: "*fp8e4nv"}
TYPES |= {int: "i32", float: "fp32"}


def compile_for(capability):
    def launch(kernel, grid, *arguments, **options):
        values = dict(zip(kernel.arg_names, arguments, strict=True))
        # Triton makes a constant of every argument that is 1.
        constants = {
            name: value for name, value in values.items() if name.isupper() or (type(value) is int and value == 1)
        }
        types = {
            name: "constexpr" if name in constants else TYPES[getattr(value, "dtype", type(value))]
            for name, value in values.items()
        }
        if triton.compile(ASTSource(kernel, types, constants), GPUTarget("cuda", capability, 32), options).asm["cubin"]:
            print(f"{kernel.fn.__name__}@{capability}")

    return launch


for capability, dtype in ((75, torch.float16), (80, torch.bfloat16), (90, torch.bfloat16)):
    kernels._launch = compile_for(capability)
    x, is_gelu = torch.ones(8, 4096, dtype=dtype), capability == 80
    kernels.norm_back(x, x[0], *kernels.norm(x, x[0], 1e-6, 0), 1)
    kernels.rotate(x.view(1, 8, 32, 128), x, x, back=is_gelu)
    kernels.gate(x, x, is_gelu)
    kernels.gate(x, x, is_gelu, x)
    for matrix in (x, x.T) if capability == 90 else ():
        kernels.cast(matrix, torch.ones(len(matrix)), torch.float8_e4m3fn)
