"""Builds shim.cpp, once for each build of torch, and calls it."""

import ctypes
import functools
import hashlib
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock

_SOURCE = Path(__file__).with_suffix(".cpp")


@functools.cache
def library():
    root, digest = Path(torch.__file__).parent, hashlib.sha256(_SOURCE.read_bytes() + torch.__version__.encode())
    built = _SOURCE.with_name("__pycache__") / f"shim-{sys.implementation.cache_tag}-{digest.hexdigest()[:12]}.so"
    built.parent.mkdir(exist_ok=True)
    with FileLock(f"{built}.lock"):
        if not built.exists():
            links = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", _SOURCE, "-o", built, *links], check=True)
    return ctypes.PyDLL(str(built))


def relabel(tensors, device):
    """Or storages."""
    for one in tensors:
        function = library().relabel_tensor if isinstance(one, torch.Tensor) else library().relabel_storage
        function(ctypes.c_void_p(one._cdata), (device.index or 0) if device.type == "cuda" else -1)


@contextmanager
def as_host_tensors(tensors):
    labels = [(tensor, tensor.device) for tensor in tensors if tensor.is_cuda]
    relabel([tensor for tensor, _ in labels], torch.device("cpu"))
    try:
        yield
    finally:
        for tensor, device in labels:
            relabel([tensor], device)
