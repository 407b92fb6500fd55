"""Folds the adapter into the weights, part by part and in fp32, and writes them out as safetensors."""

from __future__ import annotations

import json
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors.torch import save_file
from torch import nn

from recipes.export.lazy import LazyModel
from recipes.models.storage import update_after_rounding
from recipes.terminal.progress import report_progress

_MAX_SHARD_BYTES = 5 * 10**9
_SAMPLE_STRIDE = 97  # a prime, so that a sample meets every row and column


def write_merged(lazy: LazyModel, folder: Path, dtype: torch.dtype) -> float | None:
    """Merge the adapter into the weights, and write them and config.json to `folder`. `lazy` is unusable afterwards.

    Return the share of the adapter's update that survives rounding to `dtype`, or None if there is no update.
    """
    shards = _ShardWriter(folder, _shard_limit(lazy))
    tied_weights = _TiedWeights(lazy)
    rounding = RoundingTally(dtype)
    for number, (part, names) in enumerate(lazy.parts.items()):
        report_progress("merging", number / len(lazy.parts))
        shards.make_room(sum(lazy.weights[name].numel() for name in names) * dtype.itemsize)
        merge_dtype = torch.float32 if lazy.is_adapted(part) else dtype
        merged = merge_part(lazy, part, merge_dtype)
        for name in names:
            rounding.add(merged.samples_before[name], sample_of(merged.weights[name]))
            if isinstance(lazy.weights[name], nn.Parameter):  # a buffer keeps its own type
                merged.weights[name] = merged.weights[name].to(dtype)
            if tied_weights.is_duplicate(name, merged.weights[name]):
                del merged.weights[name]
        shards.add(lazy.stored.as_stored(merged.weights))
        del merged  # before the next part is loaded

    for name, read in lazy.stored.unused.items():
        tensor = read(dtype)
        shards.make_room(tensor.nbytes)
        shards.add({name: tensor})
    shards.close()
    _write_config(lazy.model, folder, dtype, untie=tied_weights.have_diverged)
    return rounding.share_kept


def _shard_limit(lazy: LazyModel) -> int:
    """Return the most bytes for one shard. If the source model is sharded, that is no more than its largest shard."""
    sizes = [file.stat().st_size for file in lazy.stored.files]
    if len(sizes) > 1:
        return min(_MAX_SHARD_BYTES, max(sizes))
    return _MAX_SHARD_BYTES


def _write_config(model: Any, folder: Path, dtype: torch.dtype, *, untie: bool) -> None:
    """Write config.json for an unquantized model in `dtype`. With `untie`, its head does not share the embeddings."""
    config = model.config
    vars(config).pop("quantization_config", None)
    sub_configs = [getattr(config, name) for name in config.sub_configs if getattr(config, name, None)]
    for section in (config, *sub_configs):
        section.dtype = dtype
        if untie:
            section.tie_word_embeddings = False
    config.architectures = [type(model).__name__]
    config.get_text_config().use_cache = True
    config.save_pretrained(folder)


@dataclass(frozen=True)
class MergedPart:
    """The weights of one part of a model after the merge, and a sample of each from before it, by their names."""

    samples_before: dict[str, torch.Tensor]
    weights: dict[str, torch.Tensor]


def merge_part(lazy: LazyModel, part: str, dtype: torch.dtype) -> MergedPart:
    """Load one part in `dtype`, merge its adapter into it and return the result. The part then has no adapter left."""
    names = lazy.parts[part]
    with lazy.loaded(part, dtype):
        samples_before = {name: sample_of(lazy.weights[name]) for name in names}
        _merge_module(lazy.model, part, lazy.parts)
        return MergedPart(samples_before, {name: lazy.current_weight(name) for name in names})


def _merge_module(model: nn.Module, name: str, parts: Container[str]) -> None:
    """Replace each PEFT layer in the module `name` with its merged base layer, as PEFT's `merge_and_unload` does.

    Modules inside it that are `parts` of their own are skipped, since their weights are not loaded.
    """
    module = model.get_submodule(name)
    if hasattr(module, "unload_and_optionally_merge_module"):
        model.set_submodule(name, module.unload_and_optionally_merge_module(True, False, None))
    elif isinstance(module, BaseTunerLayer):
        module.merge()
        model.set_submodule(name, module.get_base_layer())
    else:
        for child, _ in list(module.named_children()):
            child_name = f"{name}.{child}".lstrip(".")
            if child_name not in parts:
                _merge_module(model, child_name, parts)


def sample_of(weight: torch.Tensor) -> torch.Tensor:
    """Return a copy in fp32 of evenly spaced values of the weight, about one in a hundred."""
    return weight.data.flatten()[::_SAMPLE_STRIDE].to(torch.float32, copy=True)


class RoundingTally:
    """Adds up, over many weights, how much of the run's update survives when they are rounded to one type."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._kept = 0.0
        self._total = 0.0

    def add(self, before: torch.Tensor, after: torch.Tensor) -> None:
        """Count the update of one weight, given its exact values before and after training."""
        kept, total = update_after_rounding(before, after, self._dtype)
        self._kept += kept
        self._total += total

    @property
    def share_kept(self) -> float | None:
        """The share of the update that survives rounding, at most 1. None if no weight changed."""
        if not self._total:
            return None
        return min(1.0, self._kept / self._total)


class _TiedWeights:
    """Tracks whether weights that the base model ties are still equal after the merge.

    An adapter on the embeddings alone, or on the head alone, makes the two differ. Both must then be written.
    """

    def __init__(self, lazy: LazyModel) -> None:
        self._first_name: dict[str, str] = {}  # for each name, the first name of the same tensor
        first_name_by_id: dict[int, str] = {}
        for name, weight in lazy.weights.items():
            self._first_name[name] = first_name_by_id.setdefault(id(weight), name)
        self._tied = {first for name, first in self._first_name.items() if name != first}
        self._digests: dict[str, str] = {}
        self.have_diverged = False

    def is_duplicate(self, name: str, value: torch.Tensor) -> bool:
        """Return whether this merged weight equals an earlier one that it is tied to, and so need not be written.

        If the two differ, set `have_diverged`.
        """
        first = self._first_name[name]
        if first not in self._tied:
            return False
        digest = xxhash.xxh3_128_hexdigest(value.contiguous().view(torch.uint8).numpy())
        first_digest = self._digests.setdefault(first, digest)
        if digest != first_digest:
            self.have_diverged = True
            return False
        return name != first


class _ShardWriter:
    """Collects tensors and writes them as safetensors files of limited size, named as transformers names them."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._pending: dict[str, torch.Tensor] = {}
        self._written: list[dict[str, int]] = []  # for each shard, the bytes of each tensor in it

    def make_room(self, new_bytes: int) -> None:
        """Write the pending tensors as a shard if `new_bytes` more would make that shard too large."""
        pending_bytes = sum(tensor.nbytes for tensor in self._pending.values())
        if self._pending and pending_bytes + new_bytes > self._max_bytes:
            self._write_shard()

    def add(self, tensors: dict[str, torch.Tensor]) -> None:
        """Queue the tensors for the next shard."""
        for name, tensor in tensors.items():
            is_view = tensor.untyped_storage().nbytes() != tensor.nbytes
            if is_view:  # safetensors refuses a view into a stack of experts
                self._pending[name] = tensor.clone(memory_format=torch.contiguous_format)
            else:
                self._pending[name] = tensor.contiguous()

    def close(self) -> None:
        """Write the last shard, give all shards their final names, which include their count, and write the index."""
        if self._pending:
            self._write_shard()
        count = len(self._written)
        if count == 1:
            (self._folder / "1.shard").rename(self._folder / "model.safetensors")
            return

        weight_map: dict[str, str] = {}
        total_size = 0
        for number, sizes in enumerate(self._written, 1):
            file_name = f"model-{number:05}-of-{count:05}.safetensors"
            (self._folder / f"{number}.shard").rename(self._folder / file_name)
            weight_map |= dict.fromkeys(sizes, file_name)
            total_size += sum(sizes.values())
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")

    def _write_shard(self) -> None:
        """Write the pending tensors to a file with a temporary name, and let go of them."""
        self._written.append({name: tensor.nbytes for name, tensor in self._pending.items()})
        save_file(self._pending, self._folder / f"{len(self._written)}.shard", metadata={"format": "pt"})
        self._pending = {}
