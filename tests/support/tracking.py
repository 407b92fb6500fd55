"""Which tensors a computation leaves alive."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Tracking(TorchDispatchMode):
    """The bytes of the tensors that were made inside it and are still alive."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **named or {})
        made, given = (
            {x.untyped_storage() for x in tree_leaves(tree) if torch.is_tensor(x)} for tree in (result, arguments)
        )
        self.storages.update(made - given)
        return result
