"""Makes this process believe that it has GPUs, for good."""

import functools
import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from transformers.utils import import_utils
from triton.runtime.interpreter import InterpretedFunction
from trl.kernels import chunked_logprob

from recipes import preflight
from tests.support.standin import shim
from tests.support.standin.gpu import Gpu

# TRL's kernels call a library that Triton's interpreter lacks, and have twins in torch.
_TWINS = {"_forward_kernel": chunked_logprob._forward_tile, "_backward_kernel": chunked_logprob._backward_tile}


@contextmanager
def pretending(machine, *, has_values):
    card, count = machine.gpus[0], len(machine.gpus)
    gpu = Gpu(card.capability, has_values=has_values)
    shim.library().install(count)
    preflight.inspect_machine, preflight.torch_problem = lambda: machine, lambda _: None
    _answer_for_cuda(card, count)
    _run_triton_on(gpu)
    for function in vars(import_utils).values():  # it has noted that there is no GPU
        getattr(function, "cache_clear", lambda: None)()
    # A dispatch mode belongs to one thread. DeepSpeed, which accelerate imports, would look for nvcc.
    os.environ.update(HF_DEACTIVATE_ASYNC_LOAD="1", DS_ACCELERATOR="cpu")
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor(..., device=)` would pass the mode by
    with gpu, torch.autograd.set_multithreading_enabled(False):
        yield gpu


def _answer_for_cuda(card, count):
    stream = SimpleNamespace(wait_stream=lambda _: None)
    properties = SimpleNamespace(
        name=card.name, major=card.capability[0], minor=card.capability[1], total_memory=card.total_bytes
    )
    answers = {
        "is_available": True,
        "device_count": count,
        "current_device": 0,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
        "is_bf16_supported": card.capability >= (8, 0),
        "mem_get_info": (card.total_bytes, card.total_bytes),
        "get_per_process_memory_fraction": 1.0,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "is_current_stream_capturing": False,
        "current_stream": stream,
        **dict.fromkeys(("device_of", "stream"), nullcontext()),
        **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"), 0),
        **dict.fromkeys(("_lazy_init", "set_device", "set_rng_state", "manual_seed_all", "empty_cache", "synchronize")),
    }
    for name, answer in answers.items():
        for module in (torch.cuda, torch.cuda.random):
            setattr(module, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.Stream = lambda device: SimpleNamespace(device=device, **vars(stream))
    torch.UntypedStorage.to = _moved_storage  # for `torch.load`
    torch.accelerator.current_device_index = lambda: 0


def _moved_storage(storage, *, device, **_):
    return torch.empty(0, dtype=torch.uint8).set_(storage).to(device).untyped_storage()


def _run_triton_on(gpu):
    interpret = InterpretedFunction.run

    def run(kernel, *args, grid, warmup, **kwargs):
        name = kernel.fn.__name__
        kwargs.pop("enable_fp_fusion", None)
        function = _TWINS.get(name) or functools.partial(interpret, kernel, grid=grid, warmup=warmup)
        gpu.launch(name, function, *args, **kwargs)

    InterpretedFunction.run = run
