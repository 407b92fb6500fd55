"""A model's files, read tensor by tensor under the names that the model has in memory."""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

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


class _Source(NamedTuple):
    """A stored tensor that goes into one of the model's weights."""

    key: str  # its name in the files
    pattern: str | None  # which selects the converter that it goes through, or None if it is loaded as it is
    read: Read


class StoredWeights:
    """Reads a model's weights one by one, renamed and with a mixture's experts stacked, as transformers loads them."""

    def __init__(self, files: list[Path], model: PreTrainedModel) -> None:
        """Match each stored tensor to the weight of `model` that it goes into. No tensor is read yet."""
        self._model = model
        self.files = files
        transforms = get_model_conversion_mapping(model)
        model_weights = model.state_dict()
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._converter_by_pattern = {}
        for converter in converters:
            self._converter_by_pattern.update(dict.fromkeys(converter.source_patterns, converter))

        self._weight_files = WeightFiles(files)
        self._sources: dict[str, list[_Source]] = defaultdict(list)
        self.unused: dict[str, Read] = {}  # tensors that transformers does not load, such as multi-token prediction's
        reads = self._weight_files.reads
        for key in sorted(reads, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, model_weights)
            if name in model_weights:
                self._sources[name].append(_Source(key, pattern, reads[key]))
            elif key in model_weights:
                self._sources[key].append(_Source(key, None, reads[key]))
            else:
                self.unused[key] = reads[key]

        # transformers undoes these when it saves.
        model._weight_conversions = [transform for transform in transforms if transform.was_used()]

    def as_stored(self, weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return the model's weights under the names, and in the shapes, that its files have."""
        return revert_weight_conversion(self._model, weights)

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def unquantized(self, layers: Iterable[str]) -> list[str]:
        """Return those of the named linear layers whose weights a checkpoint of bitsandbytes left unquantized."""
        unquantized = []
        for layer in dict.fromkeys(layers):
            name = f"{layer}.weight"
            if name in self and not self._weight_files.is_quantized(self._sources[name][0].key):
                unquantized.append(layer)
        return unquantized

    def is_4_bit_layer(self, name: str) -> bool:
        """Return whether this weight is stored in 4 bits that a quantized model takes over unchanged."""
        return name in self and self._weight_files.is_4_bit_layer(self._sources[name][0].key)

    def read(self, name: str, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the name and value of this weight, and of any others that are cut from the same stored tensor."""
        sources = self._sources[name]
        first = sources[0]
        if first.pattern is None:
            yield name, first.read(dtype)
            return

        converter = copy.deepcopy(self._converter_by_pattern[first.pattern])
        for source in sources:
            converter.add_tensor(name, source.key, source.pattern, functools.partial(source.read, dtype))
        for target, value in converter.convert(name, model=self._model, config=self._model.config).items():
            if isinstance(value, list):
                value = value[0]
            yield target, value
