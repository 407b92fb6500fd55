"""Makes this process believe that it has GPUs, for good."""

import functools
import os
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from transformers.utils import import_utils
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction
from trl.kernels import chunked_logprob

from recipes.distributed import group
from recipes.inference import loading
from recipes.pipeline import checks
from tests.support.standin import shim
from tests.support.standin.gpu import Gpu

# TRL's kernels call a library that Triton's interpreter lacks, and have twins in torch.
_TWINS = {"_forward_kernel": chunked_logprob._forward_tile, "_backward_kernel": chunked_logprob._backward_tile}
_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}


@contextmanager
def pretending(machine, *, has_values):
    card, count = machine.gpus[0], len(machine.gpus)
    gpu = Gpu(card.capability, has_values=has_values)
    shim.library().install(count)
    for module in (checks, loading):
        module.inspect_machine, module.torch_problem = lambda: machine, lambda *_: None
    _answer_for_cuda(card, count)
    _answer_for_memory(card, gpu.allocations)
    _run_triton_on(gpu)
    for function in vars(import_utils).values():  # it has noted that there is no GPU
        getattr(function, "cache_clear", lambda: None)()
    _let_ranks_talk(gpu)
    # A dispatch mode belongs to one thread. DeepSpeed, which accelerate imports, would look for nvcc.
    os.environ.update(HF_DEACTIVATE_ASYNC_LOAD="1", DS_ACCELERATOR="cpu")
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor(..., device=)` would pass the mode by
    with gpu, torch.autograd.set_multithreading_enabled(False):
        yield gpu


def _answer_for_cuda(card, count):
    current = [0]
    properties = SimpleNamespace(
        name=card.name, major=card.capability[0], minor=card.capability[1], total_memory=card.total_bytes
    )
    properties.memory_clock_rate, properties.memory_bus_width = 10**7, 384
    answers = {
        "is_available": True,
        "is_initialized": True,
        "device_count": count,
        "get_device_name": card.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
        "is_bf16_supported": card.capability >= (8, 0),
        "get_per_process_memory_fraction": 1.0,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "is_current_stream_capturing": False,
        "current_stream": _Stream(),
        **dict.fromkeys(("device_of", "stream"), nullcontext()),
        **dict.fromkeys(("_lazy_init", "set_rng_state", "manual_seed_all", "empty_cache", "synchronize")),
    }
    for name, answer in answers.items():
        for module in (torch.cuda, torch.cuda.random):
            setattr(module, name, lambda *_, answer=answer, **__: answer)
    torch.Tensor.tolist = _read_back
    torch.cuda.Stream = torch.cuda.Event = _Stream
    torch.UntypedStorage.to = _moved_storage  # for `torch.load`
    torch.Tensor.__deepcopy__ = _deep_copy
    torch.UntypedStorage.resize_ = _resize_storage  # for FSDP
    torch.cuda.set_device = lambda device: current.append(torch.cuda._utils._get_device_index(device, optional=True))
    torch.cuda.current_device = torch.accelerator.current_device_index = lambda: current[-1]


def _answer_for_memory(card, allocations):
    """As if one GPU held all, and without the allocator's fragments."""
    torch.cuda.memory_allocated = torch.cuda.memory_reserved = lambda *_, **__: allocations.now
    torch.cuda.max_memory_allocated = torch.cuda.max_memory_reserved = lambda *_, **__: allocations.most
    torch.cuda.mem_get_info = lambda *_, **__: (card.total_bytes - allocations.now, card.total_bytes)


class _Stream:
    """Or an event. There is never anything to wait for."""

    def __init__(self, device=None, **_):
        self.device = device

    def record_event(self, *_):
        return self

    wait_stream = wait_event = record = wait = synchronize = record_event


def _let_ranks_talk(mode):
    """Through gloo. Their first all-reduce is made in a thread, and DDP has no timer for CUDA here."""
    torch.distributed.Logger.set_runtime_stats_and_log = lambda _: None
    usual = group._all_reduce

    def entered(*arguments):
        with mode:
            usual(*arguments)

    group._all_reduce = entered


def _deep_copy(tensor, memo, real=torch.Tensor.__deepcopy__):
    """torch would make a new storage on the GPU, which its CPU build cannot."""
    return tensor.clone() if tensor.is_cuda else real(tensor, memo)


def _read_back(tensor, tolist=torch.Tensor.tolist):
    """`tolist` would copy a GPU's tensor to the host without telling a dispatch mode."""
    return tolist(tensor.cpu() if tensor.is_cuda else tensor)


def _moved_storage(storage, *, device, **_):
    return torch.empty(0, dtype=torch.uint8).set_(storage).to(device).untyped_storage()


def _resize_storage(storage, size):
    with shim.as_host_tensors([storage]):
        return torch._C.StorageBase.resize_(storage, size)


def _run_triton_on(gpu):
    interpret = InterpretedFunction.run

    def run(kernel, *args, grid, warmup, **kwargs):
        name = kernel.fn.__name__
        kwargs.pop("enable_fp_fusion", None)
        function = _TWINS.get(name) or functools.partial(interpret, kernel, grid=grid, warmup=warmup)
        gpu.launch(name, function, *args, **kwargs)

    InterpretedFunction.run, interpreter._convert_float = run, _converted


def _converted(bits, source, target, _rounding):
    """As a GPU rounds. The interpreter would cut bits off."""
    values = torch.frombuffer(bytearray(bits.tobytes()), dtype=_DTYPES[source.name]).to(_DTYPES[target.name])
    return values.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(bits.shape)
