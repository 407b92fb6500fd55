"""Compiles each kernel, specialised for the arguments that its launcher gives it, for GPUs that need not be here."""

import re
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from plugins.fast import kernels


def compile_for(capability):
    """Prints each kernel with the most bits that one of its instructions stores."""
    target = GPUTarget("cuda", capability, 32)
    answers = {"get_current_device": capability, "get_current_stream": 0, "get_current_target": target}
    driver.set_active(SimpleNamespace(**{name: lambda *_, answer=answer: answer for name, answer in answers.items()}))

    def launch(kernel, grid, *arguments, **options):
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        stores = re.findall(r"st\.global\S*?(?:\.v(\d))?\.b(\d+)", compiled.asm["ptx"])
        assert compiled.asm["cubin"]
        print(f"{kernel.fn.__name__}@{capability}:{max(int(count or 1) * int(bits) for count, bits in stores)}")

    return launch


def packed_weight(nested):
    second = SimpleNamespace(code=torch.ones(256), absmax=torch.ones(32), blocksize=256)
    absmax = torch.ones(8192, dtype=torch.uint8 if nested else torch.float32)
    state = {"code": torch.ones(16), "absmax": absmax, "offset": torch.ones(()), "shape": (128, 4096), "blocksize": 64}
    return torch.ones(1 << 18, dtype=torch.uint8), SimpleNamespace(nested=nested, state2=second, **state)


for capability, dtype in ((75, torch.float16), (90, torch.bfloat16)):
    kernels._launch = compile_for(capability)
    x, is_new = torch.ones(128, 4096, dtype=dtype), capability == 90
    other = x if is_new else None
    total, _, inverse = kernels.norm(x, other, x[0], 1e-6, 0)
    kernels.norm_back(total, x[0], x, other, inverse, 1)
    kernels.rotate(x.view(1, 128, 32, 128), x, x, back=is_new)
    kernels.gate(x, x, is_new, x, [x, x] if is_new else None)
    wide = torch.ones(128, 4160, dtype=dtype)[:, :4144]
    kernels.unpack(*packed_weight(is_new), wide, b=x[:, :16].contiguous(), b_start=16)
    if is_new:
        fp8 = torch.float8_e4m3fn
        for out, scales in ((x.to(fp8), torch.ones(128, 1)), (x.T.contiguous().to(fp8).T, torch.ones(1, 4096))):
            kernels.cast(x, scales, out)
            kernels.unpack(*packed_weight(True), out, scales=scales)
