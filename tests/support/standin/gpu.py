"""A dispatch mode that does on the host what is asked of a GPU, after the checks that CUDA would make."""

import functools
import math

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.build import compile_module_from_src

from tests.support.standin.cuda_only import EMULATED, refusals
from tests.support.standin.ledger import Allocations, Ledger
from tests.support.standin.shim import as_host_tensors, relabel

_HOST, _META = torch.device("cpu"), torch.device("meta")
_COPIES = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SIZED_BY_VALUES = {"nonzero", "masked_select", "masked_scatter_backward", "_unique2", "bincount"}
_READ_BACK = {"_local_scalar_dense", "equal", "allclose"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "is_pinned", "set_"}
_NO_KERNEL |= {"_unsafe_view"}
_ONLY_THE_SHAPE_OF_THE_FIRST = {"copy_", "_foreach_copy_", "fill_", "zero_", "new_zeros", "zeros_like", "ones_like"}


class Gpu(TorchDispatchMode):
    """Without `has_values`, no float is computed or even touched, so a model of any size fits. Each reads as 1."""

    def __init__(self, capability, *, has_values):
        super().__init__()
        self._capability, self._has_values, self.ledger = capability, has_values, Ledger()
        self.allocations = Allocations()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if torch._guards.active_fake_mode():  # in which sharded tensors work out their shapes
            return op(*args, **kwargs or {})
        if {DTensor, AsyncCollectiveTensor} & {*types}:  # they come back with the plain tensors that they hold
            return NotImplemented
        kwargs, name = dict(kwargs or {}), op.overloadpacket.__name__
        tensors = _tensors(args, kwargs)
        on_gpu, asked = [tensor for tensor in tensors if tensor.is_cuda], kwargs.get("device")
        if kwargs.get("pin_memory") and name == "empty":
            self.ledger.pin(math.prod(args[0]) * kwargs["dtype"].itemsize)
        if not on_gpu and getattr(asked, "type", None) != "cuda":
            return op(*args, **kwargs)
        device = asked or (args[0] if name == "copy_" else on_gpu[0]).device
        if device == torch.device("cuda"):
            device = torch.device("cuda", torch.cuda.current_device())
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
        self._check_devices(name, given, tensors, device)
        if asked and asked.type == "cuda":
            kwargs["device"] = _HOST
        with as_host_tensors([*tensors, *(one for one in args if isinstance(one, torch.UntypedStorage))]):
            if refused := next(refusals(name, given, self._capability), None):
                raise RuntimeError(f"{name}: {refused}")
            result = self._compute(op, name, args, kwargs, given, device)
            _wait_if_collective(op, result)
        if device.type == "cuda":
            relabel([one for one in _tensors(result) if not any(one is other for other in tensors)], device)
            self.allocations.note(one for one in _tensors(result) if one.is_cuda)
        if not (op.is_view or torch.Tag.inplace_view in op.tags or name in _NO_KERNEL | _READ_BACK):
            written = _tensors(args[0] if name == "_foreach_copy_" else result)
            if any(tensor.numel() for tensor in written or tensors):
                self.ledger.launch(name, _tensors(args[name in _ONLY_THE_SHAPE_OF_THE_FIRST :]), written)
        return result

    def launch(self, name, kernel, *args, **kwargs):
        """For a Triton kernel. One that works in place is counted as if it only read."""
        tensors = _tensors(args, kwargs)
        if len({tensor.device for tensor in tensors}) > 1 or not tensors[0].is_cuda:
            raise ValueError(f"{name} got pointers that are not all on one GPU")
        self.ledger.launch(f"triton {name}", tensors)
        _build_launcher()
        if self._has_values:
            with as_host_tensors(tensors), _disable_current_modes(), torch.no_grad():
                kernel(*args, **kwargs)

    def _check_devices(self, name, given, tensors, device):
        if name in _COPIES:
            source = given.get("src", given["self"])
            if source.device.type != device.type and not given.get("non_blocking"):
                self.ledger.wait(f"a copy from {source.device.type} to {device.type}")
            if source.device != device:
                self.ledger.arrivals[str(device)] += source.nbytes
            return
        if name in _INDEXING:
            for index in _tensors(given["indices"]):
                if index.is_cpu or index.dtype == torch.bool:
                    self.ledger.wait(f"indexing by {'a tensor on the host' if index.is_cpu else 'a mask'}")
            tensors = [given["self"], *(tensor for tensor in tensors if tensor.is_cuda)]
        elif name in _READ_BACK | _SIZED_BY_VALUES:
            self.ledger.wait("reading a value" if name in _READ_BACK else name)
        devices = {str(tensor.device) for tensor in tensors if tensor.is_cuda or tensor.dim()}
        if len(devices) > 1 and not name.startswith("_foreach"):  # which take each device's tensors by themselves
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found {sorted(devices)}")

    def _compute(self, op, name, args, kwargs, given, device):
        tensors = _tensors(args, kwargs)
        has_floats = any(tensor.is_floating_point() for tensor in tensors) or not tensors
        needs_values = name in _SIZED_BY_VALUES | _INDEXING or op.is_view or torch.Tag.inplace_view in op.tags
        if self._has_values or needs_values or name in _NO_KERNEL or not has_floats:
            return EMULATED[op.name()](**given) if op.name() in EMULATED else op(*args, **kwargs)
        if name in _READ_BACK:
            return 1.0 if name == "_local_scalar_dense" else True
        if op._schema.is_mutable:
            return kwargs.get("out", args[0]) if op._schema.returns else None
        if name == "_efficient_attention_backward":  # whose twin on the meta device takes other arguments
            return *(torch.empty_like(given[states]) for states in ("query", "key", "value")), None
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, _without_values, (args, kwargs))
        shaped = op(*meta_args, **meta_kwargs | ({"device": _META} if "device" in kwargs else {}))
        if not tensors and not shaped.is_floating_point():
            return op(*args, **kwargs)
        return tree_map_only(torch.Tensor, lambda one: _untouched(one, is_read=device.type == "cpu"), shaped)


@functools.cache
def _build_launcher():
    """On a GPU, Triton first builds a module of C. So this fails as that does, where the compiler is missing."""
    source = """#include <Python.h>
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "launcher"};
    PyMODINIT_FUNC PyInit_launcher(void) { return PyModule_Create(&module); }"""
    compile_module_from_src(source, "launcher")


def _without_values(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _untouched(shaped, *, is_read):
    tensor = torch.empty_strided(shaped.shape, shaped.stride(), dtype=shaped.dtype)
    return tensor.fill_(1) if is_read or tensor.dtype in (torch.bool, torch.int64) else tensor


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _wait_if_collective(op, result):
    """gloo works in a thread of its own."""
    if op.namespace == "c10d":
        torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    elif op.namespace == "_c10d_functional":
        torch.ops._c10d_functional.wait_tensor(result)
