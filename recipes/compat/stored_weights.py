"""A model's files, read tensor by tensor under the names that the model has in memory."""

from __future__ import annotations

import copy
import functools
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

Read = Callable[[torch.dtype], torch.Tensor]
_BLOCK = 1 << 22  # numbers


class StoredWeights:
    """transformers renames some families' weights as it loads them, and stacks a mixture's experts. So does this."""

    def __init__(self, files: list[Path], model: PreTrainedModel) -> None:
        self._model, self.files = model, files
        transforms, names = get_model_conversion_mapping(model), model.state_dict()
        renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, WeightConverter)]
        self._converters = {pattern: one for one in converters for pattern in one.source_patterns}
        self._sources: dict[str, list[tuple[str, Any, Read]]] = defaultdict(list)
        self.unused: dict[str, Read] = {}  # which transformers does not load, such as multi-token prediction's
        reads = {key: functools.partial(_read, file, key) for file in self.files for key in _keys(file)}
        for key in sorted(reads, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, names)
            if name not in names and key in names:
                name, pattern = key, None
            if name in names:
                self._sources[name].append((key, pattern, reads[key]))
            else:
                self.unused[key] = reads[key]
        model._weight_conversions = [one for one in transforms if one.was_used()]  # which saving undoes

    def as_stored(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Under the names, and in the shapes, that the files have."""
        return revert_weight_conversion(self._model, weights)

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def read(self, name: str, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """That weight, and any that are cut from the same stored tensor."""
        _, pattern, read = self._sources[name][0]
        if pattern is None:
            yield name, read(dtype)
            return
        converter = copy.deepcopy(self._converters[pattern])
        for key, pattern, read in self._sources[name]:
            converter.add_tensor(name, key, pattern, functools.partial(read, dtype))
        for target, value in converter.convert(name, model=self._model, config=self._model.config).items():
            yield target, value[0] if isinstance(value, list) else value


def _keys(file: Path) -> list[str]:
    if file.suffix != ".safetensors":
        return list(_unpickled(file))
    with safe_open(file, "pt") as tensors:
        return tensors.keys()


def _read(file: Path, key: str, dtype: torch.dtype) -> torch.Tensor:
    """Block by block from a file that is mapped anew for each, so that the pages which were read do not pile up."""
    stored = _mapped(file, key)
    copied = torch.empty(stored.shape, dtype=dtype if stored.is_floating_point() else stored.dtype)
    if file.suffix != ".safetensors":
        return copied.copy_(stored)
    for start in range(0, copied.numel(), _BLOCK):
        copied.view(-1)[start : start + _BLOCK] = _mapped(file, key).view(-1)[start : start + _BLOCK]
    return copied


def _mapped(file: Path, key: str) -> torch.Tensor:
    if file.suffix != ".safetensors":
        return _unpickled(file)[key]
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(key)


def _unpickled(file: Path) -> dict[str, torch.Tensor]:
    return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
