"""A model's files, read tensor by tensor under the names that the model has in memory."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from recipes.compat.weight_files import Read, WeightFiles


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
        self._files = WeightFiles(files)
        reads = self._files.reads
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

    def unquantized(self, layers: Iterable[str]) -> list[str]:
        """Those of these linear layers that a checkpoint of bitsandbytes has as they were."""
        keys = {layer: self._sources[name][0][0] for layer in layers if (name := f"{layer}.weight") in self}
        return [layer for layer, key in keys.items() if not self._files.is_quantized(key)]

    def is_4_bit_layer(self, name: str) -> bool:
        return name in self and self._files.is_4_bit_layer(self._sources[name][0][0])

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
