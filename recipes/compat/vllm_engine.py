"""What TRL has no setting for when it starts vLLM beside a rank and samples there. Checked against vLLM 0.30."""

from __future__ import annotations

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
import xxhash
from transformers import Trainer, set_seed

from recipes.compat.models import causal_model
from recipes.compat.patching import replaced

# TRL sets these for vLLM. If they stayed, a later run or a child process would take itself for a launcher's rank.
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@contextmanager
def starting_vllm(model: torch.nn.Module, folder: Path, device: torch.device) -> Iterator[None]:
    """Have a trainer that is made in this block start vLLM from the files in `folder`, with no use of the network.

    TRL gives vLLM only the model's name, for which vLLM would fetch the hub's newest commit and not the run's.
    """
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    _ensure_process_group(device)
    unset_variables = [name for name in _LAUNCHER_VARIABLES if name not in os.environ]
    try:
        with replaced(causal_model(model), "name_or_path", str(folder)), _keeping_random_state(device):
            yield
    finally:
        for name in unset_variables:
            os.environ.pop(name, None)


def sample_in_vllm(trainer: Trainer, step: int | None, prompts: list[list[int]]) -> list[list[int]]:
    """Send the current weights to the trainer's vLLM engine, and return one sampled reply to each prompt.

    vLLM draws from the process's generators, which TRL seeds with the rank alone. Here the run's seed and the step
    count too. vLLM's own `seed` would not do, since all replies to one prompt would then be the same.
    """
    engine_number = trainer.accelerator.process_index // trainer.args.vllm_tensor_parallel_size
    seed = xxhash.xxh32_intdigest(f"{trainer.args.seed} {step} {engine_number}".encode())

    trainer.vllm_generation.sync_weights()
    with _keeping_random_state(trainer.args.device):
        set_seed(seed)
        _, replies, *_ = trainer.vllm_generation.generate(prompts=prompts, images=None, num_generations=1)
    return [list(reply) for reply in replies]


def _ensure_process_group(device: torch.device) -> None:
    """Give a lone rank a process group. vLLM would otherwise make one, whose store listens on every interface."""
    if dist.is_initialized():
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # vLLM runs only on Linux
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


@contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    """Restore the generators of Python, numpy and torch after the block, so that dropout follows the run's seed."""
    python_state = random.getstate()
    numpy_state = numpy.random.get_state()
    gpus = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
